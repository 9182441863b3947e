"""Whether new rows are distributed as the training rows were: the population stability index."""

import math
import threading
from typing import TYPE_CHECKING, Self

import numpy as np

from fl_app.config.fields import Frozen
from fl_app.data.columns import column_key
from fl_app.log import log
from fl_app.targets.class_scores import ClassScores
from fl_app.targets.metrics import Scores
from fl_app.tasks.encoders.column import columns_of
from fl_app.tasks.encoders.column_cells import CELL, stacked
from fl_app.tasks.task import Rows

if TYPE_CHECKING:
    from fl_app.inference.saved_model import ModelSpec

SCORES = "(scores)"  # stands among the columns' names for the model's output
MOVED = 0.2  # the usual limit of the index
_FEWEST_ROWS = 50
_RECENT_ROWS = 2000  # a row counts for 1/e after so many later ones
TRAINING_ROWS = 5000  # enough to tell how a model scores the rows that it was trained on
_ROWS_AT_ONCE = 200
_DEVIATIONS = 4  # of the index under pure chance, which are not taken for drift


class UsualScores(Frozen):
    """How the scores of a model's test rows were distributed, and those of its training rows."""

    cuts: tuple[float, ...]  # deciles of a row's single score; none if the classes are counted
    shares: tuple[float, ...]
    rows: float
    training_shares: tuple[float, ...] = ()

    @classmethod
    def of(cls, test: Scores, training: Scores | None = None) -> Self | None:
        """None if there are too few test rows."""
        if test.rows < _FEWEST_ROWS or not test.weight:
            return None
        cuts = np.empty(0)
        if distribution := test.distribution():
            counts, edges = distribution
            reached = np.cumsum(counts)
            if not reached[-1]:  # noised scores of a quantity hold none
                return None
            lasts = np.unique(reached.searchsorted(reached[-1] * np.arange(1, 10) / 10))
            cuts = edges[lasts + 1]
        return cls(
            cuts=tuple(cuts.tolist()),
            shares=_shares(test, cuts),
            rows=test.rows,
            training_shares=_shares(training, cuts) if training and training.weight else (),
        )

    def expected(self, found: np.ndarray) -> np.ndarray:
        """The usual rows in each group, to compare with those `found` there.

        A model is surer of the rows that it was trained on, and any part of the rows may be those.
        So this is the mixture of test and training rows that comes closest.
        """
        mixtures = self.rows * np.linspace(self.shares, self.training_shares or self.shares, 21)
        return min(mixtures, key=lambda mixture: stability_index(mixture, found))

    def group(self, logits: np.ndarray) -> np.ndarray:
        """(N,): the place in `shares` of logits (N, classes)."""
        if logits.shape[1] > 2:
            return logits.argmax(axis=1)
        scores = logits[:, -1].astype(np.float64)
        if logits.shape[1] == 2:
            scores -= logits[:, 0]
        return np.searchsorted(self.cuts, scores, side="right")


class Drift:
    """Counts rows in the groups whose training shares the model holds. Format 1 holds none."""

    def __init__(self, spec: "ModelSpec") -> None:
        named = zip(spec.agreed.columns, columns_of(spec.agreed).items(), strict=False)
        # Not the computed columns: a weekday or a month's count moves with the calendar alone.
        given = set(map(column_key, (*spec.roles.columns, *spec.roles.attributes)))
        given -= set(map(column_key, spec.roles.lacks))
        profiled = [(name, key, c) for name, (key, c) in named if c.shares and key in given]
        self._keys = [key for _, key, _ in profiled]
        self._columns = {name: column for name, _, column in profiled}
        self._scores = spec.usual_scores
        self._floor = spec.agreed.floor
        self._counts = {name: np.zeros(len(c.shares)) for name, c in self._columns.items()}
        if self._scores:
            self._counts[SCORES] = np.zeros(len(self._scores.shares))
        self.rows = 0.0

    def cells_of(self, rows: Rows) -> np.ndarray:
        """(columns, N): what `add` needs of these rows."""
        if not (self._keys and len(rows)):
            return np.empty((len(self._keys), len(rows)), CELL)
        return stacked([rows[key] for key in self._keys])

    def add(self, cells: np.ndarray, logits: np.ndarray) -> None:
        """Count N rows, from `cells_of` and their logits (N, classes)."""
        groups = {
            name: column.group(column.bins(own))
            for (name, column), own in zip(self._columns.items(), cells, strict=True)
        }
        if self._scores:
            groups[SCORES] = self._scores.group(logits)
        for name, found in groups.items():
            self._counts[name] += np.bincount(found, minlength=len(self._counts[name]))
        self.rows += len(logits)

    def fade(self, factor: float) -> None:
        """Let the rows so far count for less."""
        self.rows *= factor
        for counts in self._counts.values():
            counts *= factor

    def indices(self) -> dict[str, float]:
        """Each column's index, and that of the scores. Empty while there are too few rows."""
        if self.rows < _FEWEST_ROWS:
            return {}
        return {name: stability_index(*self._compared(name)) for name in self._counts}

    def moved(self) -> dict[str, float]:
        """The indices that exceed the limit by more than chance would, the largest first."""
        moved = {}
        for name, index in self.indices().items():
            expected, found = self._compared(name)
            freedom = max(1, int(np.count_nonzero(expected + found)) - 1)
            # Between two samples of one distribution the index is a scaled chi-square.
            chi_square = freedom + _DEVIATIONS * math.sqrt(2 * freedom)
            if index > MOVED + chi_square * (1 / expected.sum() + 1 / found.sum()):
                moved[name] = index
        return dict(sorted(moved.items(), key=lambda item: -item[1]))

    def _compared(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The rows in each group in training, and now."""
        found = self._counts[name]
        if name not in self._columns and self._scores:
            return self._scores.expected(found), found
        column = self._columns[name]
        expected = np.array(column.shares) * column.rows
        # Noise hides a column's rare values. They are taken to lie where new rows are in excess.
        rows = max(other.rows for other in self._columns.values())
        excess = (found / self.rows * rows - expected).clip(0)
        expected += (rows - column.rows) * excess / max(excess.sum(), 1.0)
        # It may also have added or hidden any one count of about the floor's size.
        expected += (found / self.rows * rows - expected).clip(-self._floor, self._floor)
        return expected, found


class RecentDrift:
    """The drift of the last few thousand rows of a stream. Threads can share it."""

    def __init__(self, spec: "ModelSpec") -> None:
        self._drift = Drift(spec)
        self._lock = threading.Lock()
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []
        self._waiting_rows = 0
        self._reported: set[str] = set()

    def add(self, rows: Rows, logits: np.ndarray) -> None:
        """Rows are counted many at a time, which keeps a single one cheap."""
        with self._lock:
            self._waiting.append((self._drift.cells_of(rows), logits))
            self._waiting_rows += len(rows)
            if self._waiting_rows < _ROWS_AT_ONCE:
                return
            self._count()
            moved = self._drift.moved()
            if moved.keys() - self._reported:
                log.warning("%s", describe(moved))
            self._reported = set(moved)

    def indices(self) -> dict[str, float]:
        """As `Drift.indices`."""
        with self._lock:
            self._count()
            return self._drift.indices()

    def moved(self) -> dict[str, float]:
        """As `Drift.moved`."""
        with self._lock:
            self._count()
            return self._drift.moved()

    def _count(self) -> None:
        if self._waiting:
            cells, logits = zip(*self._waiting, strict=True)
            self._drift.fade(math.exp(-self._waiting_rows / _RECENT_ROWS))
            self._drift.add(np.concatenate(cells, axis=1), np.concatenate(logits))
        self._waiting, self._waiting_rows = [], 0


def _shares(scores: Scores, cuts: np.ndarray) -> tuple[float, ...]:
    """Of the rows between the cuts, or else of those that each class was guessed for."""
    if distribution := scores.distribution():
        rows, edges = distribution
        groups = cuts.searchsorted(edges[:-1], side="right")
        counts = np.bincount(groups, rows, minlength=len(cuts) + 1)
    else:
        assert isinstance(scores, ClassScores)
        counts = scores.counts()[1]
    shares = counts.clip(0) / scores.weight  # noise can make a count negative
    return tuple(shares.round(4).tolist())


def stability_index(expected: np.ndarray, found: np.ndarray) -> float:
    """Of two samples' counts in the same groups. Half a row is added, so that none is empty."""
    used = expected + found > 0
    before, now = (
        (counts[used] + 0.5) / (counts[used] + 0.5).sum() for counts in (expected, found)
    )
    return float((now - before) @ np.log(now / before))


def describe(moved: dict[str, float]) -> str:
    """A sentence for a warning."""
    listed = [
        f"the scores ({index:.2f})" if name == SCORES else f'"{name}" ({index:.2f})'
        for name, index in moved.items()
    ]
    more = f" and {len(listed) - 10} more" if len(listed) > 10 else ""
    return (
        f"Drift since training, by population stability index: {', '.join(listed[:10])}{more}. "
        "Check units and blanks, or train again."
    )
