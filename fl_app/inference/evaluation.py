"""How a model does on rows that this machine holds, and how much of that is luck."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from fl_app.data.cells import Kind
from fl_app.data.columns import column_key
from fl_app.randomness import generator, mix
from fl_app.targets.classes import predicted_classes
from fl_app.targets.metrics import FINE_BINS, Metrics, Scores
from fl_app.targets.significance import CONFIDENCE
from fl_app.tasks.task import Rows, Schema, Task

if TYPE_CHECKING:  # reports import this module, and do without PyTorch
    from fl_app.inference.saved_model import Model

_BOOTSTRAP_GROUPS = 256
_BOOTSTRAP_DRAWS = 400


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The target's scores and the task's own sums. Evaluations of different rows add up.

    >>> evaluate(model, rows).metrics(model.spec.margin)
    """

    task: Task
    scores: Scores
    own_sums: np.ndarray  # see `Task.own_sums`

    @classmethod
    def empty(cls, task: Task, schema: Schema, bins: int = FINE_BINS) -> Self:
        """Of no rows."""
        return cls(task, schema.target.no_scores(bins), np.zeros(()))

    @classmethod
    def of(
        cls, task: Task, schema: Schema, rows: Rows, logits: np.ndarray, bins: int = FINE_BINS
    ) -> Self:
        """From the rows' logits (len(rows), width). Rows without a known label are not scored."""
        target = schema.target
        labels = task.targets(rows, schema)
        scores = target.no_scores(bins)
        for places in _blocks(np.flatnonzero(target.is_known(labels)), target.rows_at_once):
            weights = None if rows.weights is None else rows.weights[places]
            scores += target.score(logits[places], labels[places], bins, weights)
        return cls(task, scores, task.own_sums(rows, logits, schema))

    def __add__(self, other: Self) -> Self:
        return replace(
            self, scores=self.scores + other.scores, own_sums=self.own_sums + other.own_sums
        )

    def metrics(self, margin: float) -> Metrics:
        """Those of the target and of the task. Empty without rows."""
        return self.scores.metrics(margin) | self.own_metrics()

    def own_metrics(self) -> Metrics:
        """Those that only the task can give, such as an error in days."""
        return self.task.own_metrics(self.own_sums) if self.scores.rows else {}


def evaluate(model: "Model", rows: Rows) -> Evaluation:
    """A model on some rows, in bounded memory."""
    schema = model.spec.agreed
    total = Evaluation.empty(model.task, schema)
    for places in _blocks(np.arange(len(rows)), schema.target.rows_at_once):
        some = rows.take(places)
        total += Evaluation.of(model.task, schema, some, model.logits(some))
    return total


def money_by_row(
    task: Task, schema: Schema, rows: Rows, logits: np.ndarray, margin: float, amount: str | None
) -> dict[str, np.ndarray]:
    """With a column `amount`, what each row (N,) adds to the frauds' value and to that caught."""
    key = column_key(amount or "")
    if not (schema.target.positive and rows.has_cells(key)):
        return {}
    amounts = np.where(rows[key]["kind"] == Kind.NUMBER, abs(rows[key]["value"]), 0.0)
    if rows.weights is not None:
        amounts = amounts * rows.weights
    at_stake = amounts * (task.targets(rows, schema) == 1)
    own = task.own_decisions(rows, logits, schema)
    alerts = predicted_classes(logits, margin) if own is None else own
    return {"fraud_value": at_stake, "value_caught": at_stake * alerts}


class Bootstrap:
    """The same resamples of some rows for every model, so that differences are paired.

    Evaluations add up, so random groups of rows are resampled, whatever the file's size.

    >>> bootstrap = Bootstrap(task, rows, seed)
    >>> ours, theirs = (bootstrap.metrics(own, schema, margin) for own in logits)
    >>> advantage(paired_difference(ours, theirs, "auc"), "auc")
    """

    def __init__(self, task: Task, rows: Rows, seed: int) -> None:
        # Repeated rows and the events of one case share a key, and with it a group.
        group_of = mix(rows.keys, _BOOTSTRAP_GROUPS) % np.uint64(_BOOTSTRAP_GROUPS)
        self._groups = [np.flatnonzero(group_of == group) for group in np.unique(group_of)]
        self._task = task
        self._rows = rows
        count = len(self._groups)
        random = generator(seed, "scorecard")
        draws = random.multinomial(count, [1 / count] * count, _BOOTSTRAP_DRAWS)
        self._draws = np.vstack([np.ones(count), draws])

    def metrics(self, logits: np.ndarray, schema: Schema, margin: float) -> list[Metrics]:
        """From logits (rows, width): the metrics of the rows as they are, then of each draw."""
        whole = Evaluation.of(self._task, schema, self._rows, logits)
        places, scores = whole.scores.compacted()
        vectors, own_sums = [], []
        for group in self._groups:
            part = Evaluation.of(self._task, schema, self._rows.take(group), logits[group])
            vectors.append(part.scores.vector[places])
            own_sums.append(part.own_sums)
        by_group = np.array(vectors)
        drawn = zip(self._draws @ by_group, self._draws @ np.array(own_sums), strict=True)
        return [
            Evaluation(self._task, replace(scores, vector=vector), own).metrics(margin)
            for vector, own in drawn
        ]


def paired_difference(
    ours: list[Metrics], theirs: list[Metrics], metric: str
) -> dict[str, float | None]:
    """The `mean`, `low` and `high` that `advantage` judges, from two `Bootstrap.metrics`."""
    first, second = (np.array([draw.get(metric) for draw in own], float) for own in (ours, theirs))
    gaps = first - second
    if np.isnan(gaps[0]):
        return dict.fromkeys(["mean", "low", "high"])
    tail = (1 - CONFIDENCE) / 2
    low, high = np.nanquantile(gaps, [tail, 1 - tail]).tolist()
    return {"mean": float(gaps[0]), "low": low, "high": high}


def _blocks(places: np.ndarray, size: int) -> list[np.ndarray]:
    return [places[start : start + size] for start in range(0, len(places), size)]
