"""Scoring raw rows with a trained model."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from fl_app.config.data import ROLES, Data, Reading
from fl_app.config.validation import checked
from fl_app.data.columns import column_key, find_column
from fl_app.data.labels import categories, class_indices
from fl_app.data.reading import read_chunks, tidy
from fl_app.data.sorting import regrouped
from fl_app.errors import UserError
from fl_app.inference.model import Model
from fl_app.log import log
from fl_app.protocol.metrics import Scores
from fl_app.randomness import hash_texts
from fl_app.tasks.task import Rows, column

_CELLS_AT_ONCE = 2**21  # of the input or the output
_ROWS_AT_ONCE = 100_000
_EVENTS_AT_ONCE = 400_000
_STRANGE = 20  # a column is, if the model knows less than one cell in so many
_PILES = 64  # of cases; one must fit in memory


@dataclass
class ScoringTotals:
    """What the rows scored so far add up to."""

    scores: Any = 0  # the vector of `Scores`, over the rows whose label is one of the classes
    strange_labels: int = 0  # rows whose label is not
    unseen: int = 0  # words or categories that the schema lacks
    values: int = 0  # all words or categories
    strange_columns: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Predictor:
    model: Model

    @classmethod
    def load(cls, run: Path, trusted: Collection[str] = ()) -> Self:
        """From a run folder, or from the model folder inside one."""
        folder = run.expanduser()
        inside = (folder / "schema.json").exists()
        return cls(Model.load(folder if inside else folder / "model", trusted=trusted))

    @property
    def classes(self) -> tuple[str, ...]:
        return self.model.spec.agreed.classes

    def predict(self, rows: Any, **reading: Any) -> pd.DataFrame:
        """A row of results for each row of a DataFrame, a list of dicts or a list of texts."""
        rows = dict(rows) if isinstance(rows, pd.Series) and self._is_row(rows) else rows
        if isinstance(rows, dict) and not any(map(pd.api.types.is_list_like, rows.values())):
            rows = [rows]
        try:
            frame = pd.DataFrame(rows)
        except ValueError:
            raise UserError("Give a DataFrame, a list of dicts or a list of texts.") from None
        if not len(frame):
            return self._table(np.empty((0, len(self.classes))))
        tables = self._score(tidy(frame), self.reading(reading), "the input", ScoringTotals())
        return pd.concat(tables).set_axis(frame.index)

    def _is_row(self, cells: pd.Series) -> bool:
        """As against a column of texts."""
        text = self.model.spec.roles.text
        return not text or text in cells.index

    def reading(self, changes: dict[str, Any]) -> Reading:
        """New files are taken to be spelled as the training file was."""
        trained = self.model.spec.roles.model_dump(include=Reading.model_fields.keys() - {"sheet"})
        return checked(Reading, trained | changes, prefix="data.")

    def score_file(
        self, path: Path, reading: Reading, keep: Sequence[str], totals: ScoringTotals
    ) -> Iterator[pd.DataFrame]:
        """In the file's order, with the `keep` columns before the results."""
        width = max(1, len(self.model.spec.agreed.columns))
        frames = read_chunks(path, reading, min(_ROWS_AT_ONCE, max(1000, _CELLS_AT_ONCE // width)))
        if not self.model.task.has_cases:
            return self._score_frames(frames, reading, path.name, keep, totals)
        # A case's events may lie anywhere in the file.
        roles, size = self.model.spec.roles, self._block
        case = partial(column, data=roles, role="case", where=path.name)
        cases = regrouped(_events(frames, roles, keep), lambda f: _piles(case(f)), _EVENTS_AT_ONCE)
        tables = self._score_frames(cases, reading, path.name, keep, totals)
        return regrouped(tables, lambda table: table.index // size, size)

    @property
    def _block(self) -> int:
        return min(_ROWS_AT_ONCE, _CELLS_AT_ONCE // len(self.classes))

    def _score_frames(
        self,
        frames: Iterable[pd.DataFrame],
        reading: Reading,
        where: str,
        keep: Sequence[str],
        totals: ScoringTotals,
    ) -> Iterator[pd.DataFrame]:
        """The results have the index of their frame."""
        for number, frame in enumerate(frames):
            if reading.header and not number:
                _check_lone_header(list(frame.columns), self.model.spec.roles, where)
            kept = frame[[find_column(frame.columns, name, "keep", where) for name in keep]]
            for table in self._score(frame.reset_index(drop=True), reading, where, totals):
                own = kept.iloc[table.index]
                yield pd.concat([own, table.set_axis(own.index)], axis=1)

    def _score(
        self, frame: pd.DataFrame, reading: Reading, where: str, totals: ScoringTotals
    ) -> Iterator[pd.DataFrame]:
        """`prediction` and a `p_<class>` per class, by position; blank for an unusable row."""
        frame = frame.set_axis(_names(list(frame.columns), self.model.spec.roles), axis=1)
        roles = self.model.spec.roles.but(**dict(reading))
        present = set(map(column_key, frame.columns))
        for role in ("label", "client"):
            if column_key(getattr(roles, role) or "") not in present:
                roles = roles.but(**{role: None})
        rows = self.model.task.rows(frame, roles, where)
        order = np.argsort(rows.positions, kind="stable")
        starts = range(0, len(frame), self._block)
        pieces = np.split(order, np.searchsorted(rows.positions[order], starts[1:]))
        for start, piece in zip(starts, pieces, strict=True):
            table = self._score_rows(rows.take(piece), totals)
            yield table.reindex(range(len(frame))[start : start + self._block])

    def _score_rows(self, rows: Rows, totals: ScoringTotals) -> pd.DataFrame:
        model, schema = self.model, self.model.spec.agreed
        logits = model.logits(rows)
        labels = class_indices(rows.labels, self.classes)
        unseen, values = model.encoder.unseen(rows, schema)
        totals.scores += Scores.of(logits[labels >= 0], labels[labels >= 0]).vector
        totals.strange_labels += int(((labels < 0) & (rows.labels.codes >= 0)).sum())
        totals.unseen += unseen
        totals.values += values
        for name, known in model.encoder.recognised(rows, schema).items():
            if (known + 1) * _STRANGE <= len(rows) and name not in totals.strange_columns:
                totals.strange_columns.add(name)
                log.warning(
                    'Hardly any cell of "%s" is like those in training, so the model cannot use '
                    "it; is it blank, or spelled differently?",
                    name,
                )
        return self._table(logits).set_axis(rows.positions)

    def _table(self, logits: np.ndarray) -> pd.DataFrame:
        wide = logits.astype(np.float64)
        odds = np.exp(wide - wide.max(axis=1, keepdims=True))
        chosen = wide.argmax(axis=1)
        if len(self.classes) == 2:
            chosen = (wide[:, 1] - wide[:, 0] >= self.model.spec.margin).astype(np.int64)
        shares = (odds / odds.sum(axis=1, keepdims=True)).astype(np.float32)
        table = pd.DataFrame(shares, columns=[f"p_{name}" for name in self.classes])
        table.insert(0, "prediction", pd.array(self.classes, "str").take(chosen))
        return table


def _names(names: list[str], roles: Data) -> list[str]:
    """The columns' names in training, where the new rows do not say them."""
    if roles.text and len(names) == 1 and not (roles.header and names[0] == roles.label):
        return [roles.text]
    if roles.header or not roles.label:
        return names
    named = (*(getattr(roles, role) for role in ROLES), *roles.drop)
    last = max(int(name) for name in (*named, *roles.columns) if name and name.isdigit())
    if names == [str(place) for place in range(last)]:  # one column short: the label is absent
        return [str(place) for place in range(last + 1) if place != int(roles.label)]
    return names


def _check_lone_header(names: list[str], roles: Data, where: str) -> None:
    """A plain list of texts must not lose its first to the header."""
    if roles.text and len(names) == 1 and column_key(names[0]) != column_key(roles.text):
        doubt = (
            f'The header of {where} is "{names[0][:40]}", not "{roles.text}"; for a plain list of '
            "texts, set data.header=false data.delimiter=tab."
        )
        if len(names[0].split()) > 2:
            raise UserError(doubt)
        log.warning("%s", doubt)


def _events(
    frames: Iterable[pd.DataFrame], roles: Data, keep: Sequence[str]
) -> Iterator[pd.DataFrame]:
    """The columns in use, indexed by the place in the file."""
    names = filter(None, [roles.case, roles.activity, roles.order, *roles.attributes, *keep])
    needed, start = set(map(column_key, names)), 0
    used = needed | {column_key(roles.client or "")}
    for frame in frames:
        # If one is missing all stay, so that the error can name the nearest.
        if needed <= set(map(column_key, frame.columns)):
            frame = frame[[name for name in frame.columns if column_key(name) in used]]
        yield frame.set_axis(range(start, start := start + len(frame)))


def _piles(cases: pd.Series) -> np.ndarray:
    ids = categories(cases)
    return np.append(hash_texts(ids.categories.tolist()), np.uint64(0))[ids.codes] % _PILES
