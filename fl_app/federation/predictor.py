"""Scoring raw rows with a trained model."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from fl_app.configuration import checked
from fl_app.data.columns import column_key, find_column
from fl_app.data.labels import class_indices
from fl_app.data.reading import read_chunks, tidy
from fl_app.errors import UserError
from fl_app.federation.metrics import Scores
from fl_app.federation.model import Model
from fl_app.log import log
from fl_app.settings import Data, Reading
from fl_app.tasks.task import Rows

_CELLS_AT_ONCE = 2**21  # of the input or the output
_ROWS_AT_ONCE = 100_000


@dataclass(frozen=True)
class Scored:
    """The results for a stretch of the input's rows."""

    table: pd.DataFrame  # `prediction` and a `p_<class>` per class; blank for an unusable row
    scores: Scores  # of the rows whose label is one of the classes
    strange_labels: int  # rows whose label is not
    unseen: tuple[int, int]  # words or categories that the schema lacks, and all of them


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
        return self.model.card.agreed.classes

    def predict(self, rows: Any, **reading: Any) -> pd.DataFrame:
        """A row of results for each row of a DataFrame, a list of dicts or a list of texts."""
        if isinstance(rows, dict) and not any(map(pd.api.types.is_list_like, rows.values())):
            rows = [rows]
        try:
            frame = pd.DataFrame(rows)
        except ValueError:
            raise UserError("Give a DataFrame, a list of dicts or a list of texts.") from None
        if not len(frame):
            return self._table(np.empty((0, len(self.classes))))
        blocks = self._score(tidy(frame), self.reading(reading), "the input")
        return pd.concat([block.table for block in blocks]).set_axis(frame.index)

    def reading(self, changes: dict[str, Any]) -> Reading:
        """New files are taken to be spelled as the training file was."""
        trained = self.model.card.roles.model_dump(include=Reading.model_fields.keys() - {"sheet"})
        return checked(Reading, trained | changes, prefix="data.")

    def score_file(self, path: Path, reading: Reading, keep: Sequence[str]) -> Iterator[Scored]:
        """In the file's order, with the `keep` columns before the results."""
        width = max(1, len(self.model.card.agreed.columns))
        frames = read_chunks(path, reading, min(_ROWS_AT_ONCE, max(1000, _CELLS_AT_ONCE // width)))
        roles = self.model.card.roles
        if self.model.task.has_cases:  # a case's events may lie anywhere in the file
            names = filter(None, [roles.case, roles.activity, roles.order, *roles.attributes])
            used = {column_key(name) for name in (*names, *keep)}
            narrowed = (_narrowed(frame, used, roles.client) for frame in frames)
            frames = iter([pd.concat(narrowed, ignore_index=True)])
        for number, frame in enumerate(frames):
            if reading.header and not number:
                _check_lone_header(list(frame.columns), roles, path.name)
            kept = frame[[find_column(frame.columns, name, "keep", path.name) for name in keep]]
            for block in self._score(frame, reading, path.name):
                for place, (name, values) in enumerate(kept.iloc[block.table.index].items()):
                    block.table.insert(place, name, values, allow_duplicates=True)
                yield block

    def _score(self, frame: pd.DataFrame, reading: Reading, where: str) -> Iterator[Scored]:
        frame = frame.set_axis(_names(list(frame.columns), self.model.card.roles), axis=1)
        roles = self.model.card.roles.but(**dict(reading))
        present = set(map(column_key, frame.columns))
        for role in ("label", "client"):
            if column_key(getattr(roles, role) or "") not in present:
                roles = roles.but(**{role: None})
        rows = self.model.task.rows(frame, roles, where)
        order = np.argsort(rows.positions, kind="stable")
        size = min(_ROWS_AT_ONCE, _CELLS_AT_ONCE // len(self.classes))
        starts = range(0, len(frame), size)
        pieces = np.split(order, np.searchsorted(rows.positions[order], starts[1:]))
        for start, piece in zip(starts, pieces, strict=True):
            yield self._score_rows(rows.take(piece), range(len(frame))[start : start + size])

    def _score_rows(self, rows: Rows, positions: range) -> Scored:
        model, schema = self.model, self.model.card.agreed
        logits = np.empty((0, len(self.classes)), np.float32)
        if len(rows):
            inputs = model.task.encode(rows, schema)
            logits = model.trainer.logits(model.weights, inputs, np.arange(len(rows)))
        labels = class_indices(rows.labels, self.classes)
        return Scored(
            self._table(logits).set_axis(rows.positions).reindex(positions),
            Scores.of(logits[labels >= 0], labels[labels >= 0]),
            int(((labels < 0) & (rows.labels.codes >= 0)).sum()),
            model.task.unseen(rows, schema),
        )

    def _table(self, logits: np.ndarray) -> pd.DataFrame:
        wide = logits.astype(np.float64)
        odds = np.exp(wide - wide.max(axis=1, keepdims=True))
        chosen = wide.argmax(axis=1)
        if len(self.classes) == 2:
            chosen = (wide[:, 1] - wide[:, 0] >= self.model.card.margin).astype(np.int64)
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
    named = (roles.label, roles.text, roles.client, roles.time, roles.group, *roles.drop)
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


def _narrowed(frame: pd.DataFrame, keys: set[str], optional: str | None) -> pd.DataFrame:
    """Only these columns; but all if one is missing, so that the error can name the nearest."""
    if keys - set(map(column_key, frame.columns)):
        return frame
    keys = keys | {column_key(optional or "")}
    return frame[[name for name in frame.columns if column_key(name) in keys]].copy()
