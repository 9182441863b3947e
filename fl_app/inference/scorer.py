"""Scoring one batch of raw rows. The API, `predict` and the endpoint all come here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.internals import create_dataframe_from_blocks

from fl_app.config.data import ROLES, Data, Reading
from fl_app.config.settings import checked, resolve
from fl_app.data.cells import Kind
from fl_app.data.columns import column_key
from fl_app.data.contracts import declared_settings
from fl_app.data.conventions import Evidence
from fl_app.data.harmonising import harmonised
from fl_app.data.records import Records
from fl_app.data.values import as_text
from fl_app.errors import UserError
from fl_app.inference.doubts import misspelt_keys, odd_marks
from fl_app.inference.input_contracts import misfits, never_blank, odd_blanks, roles_for
from fl_app.inference.reasons import reasons
from fl_app.inference.saved_model import Model
from fl_app.inference.totals import Totals
from fl_app.log import log
from fl_app.tasks.encoders.column_cells import role_cells
from fl_app.tasks.table_task import HOUR
from fl_app.tasks.task import Rows

if TYPE_CHECKING:
    from fl_app.inference.history import History

PROBLEM = "problem"
CELLS_AT_ONCE = 2**21  # of the input or the output
_ROWS_AT_ONCE = 100_000

# The output's columns. Texts are object arrays; a row without a result has None or NaN.
Results = dict[str, np.ndarray]
Table: TypeAlias = pd.DataFrame | Records


class BadRow(UserError):
    """One of a caller's rows cannot be used. `row` counts from 0."""

    def __init__(self, row: int, column: str | None, reason: str) -> None:
        super().__init__(f"row {row}: {reason}")
        self.row = row
        self.column = column


class Watcher(Protocol):
    """Is told of the rows that are scored."""

    def add(self, rows: Rows, logits: np.ndarray) -> None:
        """`logits` are (len(rows), classes)."""


@dataclass(frozen=True)
class Batch:
    """A table as the model's task has read it."""

    frame: Table
    rows: Rows  # those that can be scored
    problems: dict[int, str]  # why others cannot, by position
    gaps: dict[int, str]  # notes on rows that are scored with a part of their history missing
    shown: np.ndarray | None = None  # the positions that the output has, if not all
    doubts: dict[int, str] = field(default_factory=dict)  # notes on rows unlike those of training

    def selected(self, table: pd.DataFrame, span: range) -> pd.DataFrame:
        """Of a table with a row for each position of `span`, the rows that the output has."""
        return table if self.shown is None else table[np.isin(span, self.shown)]


class Scorer:
    """A model, for rows of one spelling. It remembers no row, so threads can share it.

    A job's subclass adds its own notes, output columns and history.
    """

    label_note = ""  # how the labels behind the metrics of `predict` came about, if not as given

    def __init__(self, model: Model, spelling: Mapping[str, Any]) -> None:
        """Rows are taken to be spelled as the training file was, but for `spelling`."""
        for name in spelling.keys() - Reading.model_fields.keys():
            raise UserError(f"{name} is no option for a model of task={model.spec.task.name}.")
        self.model = model
        self.classes = model.spec.agreed.classes
        trained = model.spec.roles.model_dump(include=Reading.model_fields.keys() - {"sheet"})
        self.reading = checked(Reading, trained | dict(spelling), prefix="data.")
        needs_clock = model.task.needs_clock(model.spec.agreed)
        self.roles = roles_for(model.spec, self.reading, needs_clock)
        self.block = min(_ROWS_AT_ONCE, model.spec.agreed.target.rows_at_once)

        self.never_blank = never_blank(model.spec, self.roles, self.blank_inputs())
        named = *self.roles.columns, *self.roles.attributes, *self.roles.texts
        named += tuple(filter(None, (getattr(self.roles, role) for role in ROLES)))
        self._used = frozenset(map(column_key, named))
        used = (contract for contract in self.roles.contracts if contract.key in self._used)
        self._marks = {contract.key: contract.marks for contract in used if contract.marks}
        self._warned: set[str] = set()
        self._declared = declared_settings(self.reading).keys() & spelling.keys()
        self._declared_in_training = declared_settings(self.reading).keys()
        # New rows may lack the label and the client.
        self._roles_with = {
            (label, client): self.roles.but(label=label, client=client)
            for label, client in product((self.roles.label, None), (self.roles.client, None))
        }

    @staticmethod
    def of(model: Model, options: Mapping[str, Any]) -> "Scorer":
        """The scorer that the model's task names."""
        name = model.task.scorer_class
        return resolve(name)(model, options) if name else Scorer(model, options)

    @property
    def row_names(self) -> list[str]:
        """The input's columns that go before the results, to say what each is about."""
        return []

    def history(self) -> "History | None":
        """An empty history, or None for a model that scores each row by itself."""
        return None

    def blank_inputs(self) -> dict[str, str]:
        """By its key in `Rows.inputs`, the name of the column whose blank makes an input blank."""
        return {column_key(name): name for name in (*self.roles.columns, *self.roles.attributes)}

    def read(self, frame: Table, where: str, totals: Totals | None = None) -> Batch:
        """The table's rows, with no history but each other.

        With `totals`, labels are read too, and conventions are checked across batches.
        """
        return self.read_mapped(self.mapped(frame, where), where, totals)

    def mapped(self, frame: Table, where: str) -> Table:
        """The table under `data.rename`, `data.relabel` and `data.lacks`."""
        return harmonised(frame, self.roles, where)

    def read_mapped(self, frame: Table, where: str, totals: Totals | None = None) -> Batch:
        """As `read`, for a table that went through `mapped`."""
        frame = self.named(frame)
        roles = self.roles_in(frame, labels=totals is not None)
        return self.checked(frame, self.task_rows(frame, roles, where, totals))

    def named(self, frame: Table) -> Table:
        """The table with the columns' names in training, where it has no header to say them."""
        if isinstance(frame, Records):
            return frame
        return frame.set_axis(_trained_names(list(frame.columns), self.roles), axis=1)

    def task_rows(self, frame: Table, roles: Data, where: str, totals: Totals | None) -> Rows:
        """The task's reading of a table, which is refused if it is spelled unlike in training."""
        evidence = totals.evidence if totals else Evidence()
        with evidence.collected():
            rows = self.model.task.rows(frame, roles, where)
        self.check_conventions(evidence)
        return _with_weights(rows, frame, roles, where) if roles.label else rows

    def check_conventions(self, evidence: Evidence) -> None:
        """Stop where ambiguous numbers or dates may have been misread."""
        evidence.check(self._declared, self._declared_in_training)

    def warn_once(self, topic: str, message: str) -> None:
        """Log a warning, unless one on this topic has been given."""
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)

    def roles_in(self, frame: Table, labels: bool) -> Data:
        """The roles, without a label or a client column that this table lacks."""
        present = set(map(column_key, frame.columns))
        label, client = (
            name if name and column_key(name) in present else None
            for name in (self.roles.label, self.roles.client)
        )
        return self._roles_with[label if labels else None, client]

    def checked(self, frame: Table, rows: Rows) -> Batch:
        """The rows without those that have an unreadable cell, which might make them look safe."""
        problems = self.problems(frame, rows)
        if problems:
            rows = rows.take(np.flatnonzero(~np.isin(rows.positions, list(problems))))
        return Batch(frame, rows, problems, {}, doubts=self.doubts(frame, rows))

    def doubts(self, frame: Table, rows: Rows) -> dict[int, str]:
        """By position, how a row is written unlike those of training. It is scored all the same."""
        return odd_marks(frame, self._marks) | misspelt_keys(frame, self._used)

    def problems(self, frame: Table, rows: Rows) -> dict[int, str]:
        """By position, why a row of the table cannot be scored."""
        problems = misfits(frame, rows, self.roles)
        for position in self.undated(rows).tolist():
            problems[position] = f"{self.roles.time}: it is blank, or not a time"
        if len(rows) < len(frame):
            problems |= self.why_left_out(frame, rows)
        return problems

    def undated(self, rows: Rows) -> np.ndarray:
        """The positions of rows whose features need a time that they lack."""
        if HOUR not in rows.inputs:
            return rows.positions[:0]
        return rows.positions[rows[HOUR]["kind"] == Kind.BLANK.value]

    def why_left_out(self, frame: Table, rows: Rows) -> dict[int, str]:
        """By position, a note on each row of the table that the task has left out."""
        unused = np.setdiff1d(np.arange(len(frame)), rows.positions)
        return dict.fromkeys(unused.tolist(), "it has no usable input")

    def score(
        self, batch: Batch, watcher: Watcher | None = None, explain: int = 0
    ) -> Iterator[tuple[range, Results]]:
        """The results for the table's positions, a block at a time, with `explain` reasons."""
        everything, rows = range(len(batch.frame)), batch.rows
        if len(everything) <= self.block:
            yield everything, self._results(batch, rows, everything, watcher, explain)
            return
        order = np.argsort(rows.positions, kind="stable")
        starts = everything[:: self.block]
        pieces = np.split(order, np.searchsorted(rows.positions[order], starts[1:]))
        for start, piece in zip(starts, pieces, strict=True):
            span = everything[start : start + self.block]
            yield span, self._results(batch, rows.take(piece), span, watcher, explain)

    def predictions(self, logits: np.ndarray) -> Results:
        """The target's columns, such as `prediction`, from logits (N, width)."""
        return self.model.spec.agreed.target.predictions(logits, self.model.spec.margin)

    def answers(self, rows: Rows, logits: np.ndarray) -> Results:
        """All the output's columns for these rows."""
        return self.predictions(logits)

    def _results(
        self, batch: Batch, rows: Rows, span: range, watcher: Watcher | None, explain: int
    ) -> Results:
        logits = self.model.logits(rows)
        if watcher:
            watcher.add(rows, logits)
        results = self.answers(rows, logits)
        if explain:
            results |= reasons(self.model, batch.frame, rows, logits, explain)
        places = rows.positions - span.start
        if len(rows) < len(span) or rows.cases is not None:
            results = {name: _spread(values, places, len(span)) for name, values in results.items()}
        notes = batch.gaps | odd_blanks(rows, self.never_blank) | batch.doubts | batch.problems
        if notes and any(position in notes for position in span):
            results[PROBLEM] = np.array([notes.get(position) for position in span], object)
        return results


def as_frame(results: Results, index: pd.Index) -> pd.DataFrame:
    """The results with pandas' own types. `pd.DataFrame` would take longer than scoring a row."""
    columns = list(results.values())
    chances = [place for place, values in enumerate(columns) if values.dtype == np.float32]
    blocks = [
        (_texts(values) if values.dtype == object else values[None], np.array([place]))
        for place, values in enumerate(columns)
        if values.dtype != np.float32
    ]
    if chances:
        blocks.append((np.array([columns[place] for place in chances]), np.array(chances)))
    return create_dataframe_from_blocks(blocks, index, _column_index(tuple(results)).view())


def _texts(values: np.ndarray) -> pd.api.extensions.ExtensionArray:
    try:
        return as_text(pa.array(values, pa.large_string(), from_pandas=True))
    except pa.ArrowException:  # a case's id that is a number
        return pd.array(values, "str")


@lru_cache(maxsize=64)
def _column_index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names, dtype="str")


def _with_weights(rows: Rows, frame: Table, roles: Data, where: str) -> Rows:
    """A row counts in the metrics as often as its `data.weight` says, and once without one."""
    if not roles.weight or column_key(roles.weight) not in map(column_key, frame.columns):
        return rows
    cells = role_cells(frame, roles, "weight", where)[rows.positions]
    is_weight = (cells["kind"] == Kind.NUMBER) & (cells["value"] >= 0)
    return replace(rows, weights=np.where(is_weight, cells["value"], 1.0))


def _spread(values: np.ndarray, places: np.ndarray, length: int) -> np.ndarray:
    spread = np.full(length, None if values.dtype == object else np.nan, values.dtype)
    spread[places] = values
    return spread


def _trained_names(names: list[str], roles: Data) -> list[str]:
    """The columns' names in training, where the new rows do not say them."""
    is_named = roles.header and set(names) <= {roles.label, *roles.texts}
    if roles.text and len(names) == 1 and not is_named:
        return [roles.text]
    if not (roles.label and roles.label.isdigit()):
        return names
    named = (*(getattr(roles, role) for role in ROLES), *roles.drop, *roles.columns)
    last = max(int(name) for name in named if name and name.isdigit())
    if names == [str(place) for place in range(last)]:  # one column short: the label is absent
        return [str(place) for place in range(last + 1) if place != int(roles.label)]
    return names
