"""A trained model as the Python API offers it."""

import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.config.older_formats import reads_cells_by_look
from fl_app.data.columns import column_key, find_column
from fl_app.data.conventions import UnclearCell
from fl_app.data.reading import tidy
from fl_app.data.records import Records, same_keys
from fl_app.errors import UserError
from fl_app.inference.history import History, history_for
from fl_app.inference.reasons import contributions, reason_count
from fl_app.inference.saved_model import Model
from fl_app.inference.scorer import Batch, Scorer, Table, as_frame
from fl_app.inference.totals import Totals

T = TypeVar("T")

_WHERE = "the input"
_FEW_ROWS = 50  # up to so many are read without pandas, and not compared with training
_CONTAINERS = (list, tuple, dict, np.ndarray, pd.Series, pd.Index, pd.api.extensions.ExtensionArray)


class Predictor:
    """Scores raw rows. It may be called from several threads.

    >>> model = fl_app.load("outputs/fraud")
    >>> model.predict({"amount": 912.5, "channel": "online"}, explain=3)
    >>> model.predict(pd.read_csv("today.csv"))["p_1"]
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._scorers: dict[tuple[tuple[str, Any], ...], Scorer] = {}

    @classmethod
    def load(cls, run: Path, trusted: Collection[str] = ()) -> Self:
        """From a run folder, or from the model folder inside one."""
        return cls(Model.load(model_folder(run), trusted=trusted))

    @property
    def classes(self) -> tuple[str, ...]:
        """What `prediction` can be, unless it is a number. The second of two is the positive."""
        return self.model.spec.agreed.classes

    def scorer(self, **spelling: Any) -> Scorer:
        """For rows that are spelled as in training, but for these `data.*` settings."""
        key = tuple((name, repr(value)) for name, value in spelling.items())
        if key not in self._scorers:
            self._scorers[key] = Scorer.of(self.model, spelling)
        return self._scorers[key]

    def predict(
        self, rows: Any, history: Any = None, explain: int = 0, **spelling: Any
    ) -> pd.DataFrame:
        """A row of results for each row of a DataFrame, a dict, or a list of dicts or texts.

        `history` holds earlier rows, for a model whose features need them. `explain` adds so many
        reasons. A journey's model also takes `latest`, `steps` and `top`.
        """
        return self.with_scorer(partial(self._predict, rows, history, explain), spelling)

    def with_scorer(self, score: Callable[[Scorer], T], spelling: Mapping[str, Any]) -> T:
        """Call `score`. A model of format 1 stored no conventions, so the rows may show them."""
        scorer = self.scorer(**spelling)
        try:
            return score(scorer)
        except UnclearCell as error:
            by_look = reads_cells_by_look(self.model.spec.format)
            is_open = by_look and getattr(scorer.reading, error.setting) is None
            if not is_open or error.shown is None:
                raise
            return self.with_scorer(score, {**spelling, error.setting: error.shown})

    def _predict(self, rows: Any, history: Any, explain: int, scorer: Scorer) -> pd.DataFrame:
        frame, index = self.table(rows)
        if not len(frame):
            return as_frame(
                scorer.predictions(np.empty((0, self.model.spec.agreed.target.width))), index
            )
        totals = Totals(self.model) if len(frame) > _FEW_ROWS else None
        frame = scorer.mapped(frame, _WHERE)
        batch = self._read(scorer, frame, history, totals)
        tables = []
        for span, results in scorer.score(batch, totals, reason_count(explain)):
            for name in scorer.row_names:
                cells = frame[find_column(frame.columns, name, "data.case", _WHERE)]
                results = {name: np.asarray(cells)[span.start : span.stop]} | results
            own = index if len(span) == len(index) else index[span.start : span.stop]
            tables.append(batch.selected(as_frame(results, own), span))
        if totals:
            totals.warn(_WHERE)
        return tables[0] if len(tables) == 1 else pd.concat(tables)

    def contributions(self, rows: Any, history: Any = None, **spelling: Any) -> pd.DataFrame:
        """What each column or word adds to each row's score. With `(base)` they add up to it.

        The score is the log-odds of the positive class, or the logit of the predicted one.
        """
        scorer = self.scorer(**spelling)
        frame, index = self.table(rows)
        batch = self._read(scorer, scorer.mapped(frame, _WHERE), history, None)
        parts = [
            dict(zip(found.names, found.values, strict=True)) | {"(base)": found.base}
            for found in contributions(self.model, batch.rows, self.model.logits(batch.rows))
        ]
        table = pd.DataFrame(parts, batch.rows.positions).fillna(0.0)
        return table.reindex(range(len(frame))).set_axis(index)

    def _read(self, scorer: Scorer, frame: Table, history: Any, totals: Totals | None) -> Batch:
        memory = history_for(scorer, required=history is not None)
        if memory is None:
            return scorer.read_mapped(frame, _WHERE, totals)
        earlier: list[Table] | None = None
        if history is not None:
            earlier = [scorer.mapped(self.table(history)[0], "history")] if len(history) else []
        return memory.reader([frame], earlier, _WHERE)(frame, _WHERE, totals)

    def live(self, history: Any = None, **spelling: Any) -> "LivePredictor":
        """A predictor that remembers the payments or events it scores, starting from `history`."""
        scorer = self.scorer(**spelling)
        memory = history_for(scorer, required=True)
        assert memory
        if history is not None and len(history):
            memory.load(scorer.mapped(self.table(history)[0], "history"), "history")
        return LivePredictor(self, memory)

    def table(self, rows: Any) -> tuple[Table, pd.Index]:
        """What a caller gave as a table that a task can read, and the index of its rows."""
        roles = self.model.spec.roles
        text = roles.text
        if isinstance(rows, pd.Series) and (not text or _names_a_column(rows.index[:100], roles)):
            rows = dict(rows)  # and no column of texts
        if isinstance(rows, dict) and _is_one_row(rows, roles):
            rows = [rows]
        elif isinstance(rows, list) and all(isinstance(row, dict) for row in rows):
            rows = list(same_keys(rows))
        if isinstance(rows, list) and 0 < len(rows) <= _FEW_ROWS and self.model.task.takes_records:
            if text and all(isinstance(row, str) for row in rows):
                rows = [{text: row} for row in rows]
            if all(isinstance(row, dict) and _is_record(row, text) for row in rows):
                return Records.of(rows), pd.RangeIndex(len(rows))
        try:
            # As objects, so that a blank beside long ids does not round them to floats, and so
            # that Arrow does not meet half an emoji.
            columns = rows.values() if isinstance(rows, dict) else [rows]
            is_untyped = all(isinstance(column, list | tuple) for column in columns)
            frame = pd.DataFrame(rows, dtype=object if is_untyped else None)
        except (ValueError, TypeError):
            raise UserError("Give a DataFrame, a list of dicts or a list of texts.") from None
        return tidy(frame) if len(frame) else frame, frame.index


@dataclass(frozen=True)
class LivePredictor:
    """Scores each payment or event in the light of those before it. Threads may share it."""

    predictor: Predictor
    history: History
    _turn: threading.Lock = field(default_factory=threading.Lock, init=False)

    def predict(self, rows: Any, explain: int = 0) -> pd.DataFrame:
        """As `Predictor.predict`. The rows are remembered."""
        frame, index = self.predictor.table(rows)
        frame = self.history.scorer.mapped(frame, _WHERE)
        with self._turn:
            batch = self.history.read(frame, _WHERE)
            blocks = list(self.history.scorer.score(batch, None, reason_count(explain)))
            self.history.remember(frame, _WHERE)
        tables = [as_frame(results, index[span.start : span.stop]) for span, results in blocks]
        return tables[0] if len(tables) == 1 else pd.concat(tables)

    def label(self, rows: Any) -> None:
        """Give or correct the labels of rows that it has scored: the rows again, with the label."""
        frame, _ = self.predictor.table(rows)
        with self._turn:
            self.history.label(self.history.scorer.mapped(frame, _WHERE), _WHERE)


def model_folder(run: Path) -> Path:
    """The folder of a run's model, which may itself be given."""
    folder = run.expanduser()
    return folder if (folder / "schema.json").exists() else folder / "model"


def _is_flat(row: Mapping[Any, Any]) -> bool:
    return not any(isinstance(cell, _CONTAINERS) for cell in row.values())


def _is_one_row(given: dict[Any, Any], roles: Data) -> bool:
    """Whether a dict holds cells, some perhaps lists or nested, and not columns."""
    containers = [key for key, cell in given.items() if isinstance(cell, _CONTAINERS)]
    if not containers:
        return True
    is_nested = isinstance(given[containers[0]], dict) and not roles.text
    has_cells = len(containers) < len(given) or is_nested
    return has_cells and not _names_a_column(containers, roles)


def _names_a_column(names: Iterable[Any], roles: Data) -> bool:
    inputs = *roles.columns, *roles.texts, roles.text or "", roles.activity or ""
    keys = {column_key(name) for name in names if isinstance(name, str)}
    return not keys.isdisjoint(map(column_key, inputs))


def _is_record(row: dict[Any, Any], text: str | None) -> bool:
    """Whether a row needs no tidying: no vector to spread out, and no column to name."""
    unnamed_text = text and len(row) == 1 and text not in row
    return not unnamed_text and all(isinstance(name, str) for name in row) and _is_flat(row)
