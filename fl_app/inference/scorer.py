"""Scoring one batch of raw rows. The API, `predict` and the endpoint all come here."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any, Protocol, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.internals import create_dataframe_from_blocks

from fl_app.config.data import ROLES, Data, Reading
from fl_app.config.fields import seconds
from fl_app.config.settings import checked
from fl_app.data.columns import column_key
from fl_app.data.contracts import declared_settings
from fl_app.data.conventions import Evidence
from fl_app.data.harmonising import harmonised
from fl_app.data.labels import categories, class_indices
from fl_app.data.records import Records
from fl_app.data.values import as_text
from fl_app.data.xes import NO_ACTIVITY, case_ids, passed_over
from fl_app.errors import UserError
from fl_app.inference.input_contracts import lost_texts, misfits, never_blank, odd_blanks, roles_for
from fl_app.inference.reasons import reasons
from fl_app.inference.saved_model import Model
from fl_app.inference.totals import Totals
from fl_app.jobs.payments.features import (
    has_history,
    history_columns,
    with_history,
    with_shared_risk,
)
from fl_app.jobs.payments.payment_columns import read_payments, undated
from fl_app.jobs.payments.windows import UNKNOWN, Payments
from fl_app.jobs.text.text_task import Spam
from fl_app.log import log
from fl_app.tasks.task import Rows, column, labels_of

PROBLEM = "problem"
HAS_GAP = "HAS_GAP"
STALE_DAYS = 2
CELLS_AT_ONCE = 2**21  # of the input or the output
_ROWS_AT_ONCE = 100_000

# The output's columns. Texts are object arrays; a row without a result has None or NaN.
Results = dict[str, np.ndarray]
Table: TypeAlias = pd.DataFrame | Records
# The history features of a table's payments, by name, and `Scorer.history_gaps` as HAS_GAP.
HistoryOf = Callable[[Payments], Iterable[tuple[str, np.ndarray]]]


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

    def selected(self, table: pd.DataFrame, span: range) -> pd.DataFrame:
        """Of a table with a row for each position of `span`, the rows that the output has."""
        return table if self.shown is None else table[np.isin(span, self.shown)]


class Scorer:
    """A model, for rows of one spelling. It remembers no row, so threads can share it."""

    def __init__(self, model: Model, spelling: Mapping[str, Any]) -> None:
        """Rows are taken to be spelled as the training file was, but for `spelling`."""
        self.model = model
        self.classes = model.spec.agreed.classes
        trained = model.spec.roles.model_dump(include=Reading.model_fields.keys() - {"sheet"})
        self.reading = checked(Reading, trained | dict(spelling), prefix="data.")
        self.roles = roles_for(model.spec, self.reading)
        self.block = min(_ROWS_AT_ONCE, model.spec.agreed.target.rows_at_once)

        self._never_blank = never_blank(model.spec, self.roles)
        self._warned: set[str] = set()
        self._declared = declared_settings(self.reading).keys() & spelling.keys()
        self._declared_in_training = declared_settings(self.reading).keys()
        # New rows may lack the label and the client.
        self._roles_with = {
            (label, client): self.roles.but(label=label, client=client)
            for label, client in product((self.roles.label, None), (self.roles.client, None))
        }

    def read(
        self,
        frame: Table,
        where: str,
        totals: Totals | None = None,
        history: HistoryOf | None = None,
    ) -> Batch:
        """With `totals`, labels are read too, and conventions are checked across batches.

        Without `history`, a payment's history is the other rows of the table.
        """
        return self.read_mapped(self.mapped(frame, where), where, totals, history)

    def mapped(self, frame: Table, where: str) -> Table:
        """The table under `data.rename`, `data.relabel` and `data.lacks`."""
        return harmonised(frame, self.roles, where)

    def read_mapped(
        self, frame: Table, where: str, totals: Totals | None, history: HistoryOf | None
    ) -> Batch:
        """As `read`, for a table that went through `mapped`."""
        if isinstance(frame, pd.DataFrame):
            frame = frame.set_axis(_trained_names(list(frame.columns), self.roles), axis=1)
        roles = self.roles_in(frame, labels=totals is not None)
        rows = self.task_rows(frame, roles, where, totals)
        if not has_history(roles):
            return self.checked(frame, rows)
        payments = self.payments(frame, where)
        columns = dict((history or self.history_among)(payments))
        has_gap = columns.pop(HAS_GAP)
        rows = with_history(rows, payments, columns.items(), rows.positions)
        self._warn_if_stale(payments)
        batch = self.checked(frame, with_shared_risk(rows, self.model.spec.agreed.risk))
        if not has_gap.any():
            return batch
        note = f"{roles.entity}: another of its payments cannot be read, so the score is unsure"
        return replace(batch, gaps=dict.fromkeys(np.flatnonzero(has_gap).tolist(), note))

    def history_among(self, payments: Payments) -> Iterator[tuple[str, np.ndarray]]:
        """A `HistoryOf` for payments that have no other history than each other."""
        yield from history_columns(payments, self.roles)
        yield HAS_GAP, self.history_gaps(payments)

    def faulty(self, payments: Payments) -> np.ndarray:
        """(N,): whether a payment's time or amount is missing from the history of others."""
        faulty = np.isnan(payments.times) | payments.unreadable
        if self.roles.amount and column_key(self.roles.amount) in self._never_blank:
            faulty |= np.isnan(payments.amounts)
        return faulty

    def history_gaps(self, payments: Payments) -> np.ndarray:
        """(N,): whether a payment's entity has a `faulty` one that may lie within its windows."""
        faulty = self.faulty(payments)
        if not faulty.any():
            return faulty
        entities = payments.own(payments.entities)
        undated = np.isin(entities, entities[np.isnan(payments.times)])
        order = np.argsort(payments.times, kind="stable")
        faults = pd.Series(payments.times).where(faulty).take(order)
        latest = faults.groupby(entities[order]).ffill().sort_index().to_numpy()
        since = payments.times - latest
        is_recent = (since > 0) & (since <= seconds(self.roles.windows[-1]))
        return (undated | is_recent) & (entities != UNKNOWN)

    def task_rows(self, frame: Table, roles: Data, where: str, totals: Totals | None) -> Rows:
        """The task's reading of a table, which is refused if it is spelled unlike in training."""
        evidence = totals.evidence if totals else Evidence()
        with evidence.collected():
            rows = self.model.task.rows(frame, roles, where)
        self.check_conventions(evidence)
        return rows

    def check_conventions(self, evidence: Evidence) -> None:
        """Stop where ambiguous numbers or dates may have been misread."""
        evidence.check(self._declared, self._declared_in_training)

    def payments(self, frame: Table, where: str) -> Payments:
        """The payments of a table that went through `mapped`, with any labels that it has."""
        roles = self.roles_in(frame, labels=True)
        frauds = np.zeros(len(frame), bool)
        if roles.label:
            frauds = class_indices(labels_of(frame, roles, where), self.classes) == 1
        return read_payments(frame, roles, frauds, where)

    def warn_once(self, topic: str, message: str) -> None:
        """Log a warning, unless one on this topic has been given."""
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)

    def _warn_if_stale(self, payments: Payments) -> None:
        risk = self.model.spec.agreed.risk
        days = risk.days_behind(np.nanmax(payments.times, initial=0)) if risk else 0
        if days > STALE_DAYS:
            self.warn_once(
                "stale",
                f"The shared risk table is stale: it lacks the last {days:.0f} days of labels. "
                "Renew it with fl-app refresh.",
            )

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
        problems = misfits(frame, rows, self.roles)
        for position in undated(rows, self.roles).tolist():
            problems[position] = f"{self.roles.time}: it is blank, or not a time"
        if len(rows) < len(frame):
            problems |= self._why_unused(frame, self._unused(frame, rows))
        gaps = self.gap_notes(frame, rows)
        if isinstance(self.model.task, Spam) and "text" in rows.inputs:
            problems |= lost_texts(rows, self.roles)
        if problems:
            rows = rows.take(np.flatnonzero(~np.isin(rows.positions, list(problems))))
        return Batch(frame, rows, problems, gaps)

    def gap_notes(self, frame: Table, rows: Rows) -> dict[int, str]:
        """By position, a note on each event of a case that has one which cannot be used."""
        if len(rows) == len(frame) or not self.model.task.has_cases:
            return {}
        cases = case_ids(frame, self.roles, "the input").codes
        has_gap = np.isin(cases[rows.positions], cases[self._unused(frame, rows)])
        note = "an event of its case has no activity or order, so the score is unsure"
        return dict.fromkeys(rows.positions[has_gap].tolist(), note)

    def _unused(self, frame: Table, rows: Rows) -> np.ndarray:
        """(N,): the rows that the task left out, other than by `data.lifecycle`."""
        unused = ~np.asarray(passed_over(frame, self.roles))
        unused[rows.positions] = False
        return unused

    def _why_unused(self, frame: Table, unused: np.ndarray) -> dict[int, str]:
        """A note by position for the rows that the task left out, which `unused` (N,) marks."""
        notes = np.full(len(frame), "it has no usable input", object)
        if self.roles.order:
            notes[:] = (
                f"{self.roles.order}: it is blank, or no time or number like those of training"
            )
        if self.roles.activity:
            cells = column(frame, self.roles, "activity", "the input")
            notes[categories(cells, NO_ACTIVITY).codes < 0] = f"{cells.name}: it is blank"
        if self.roles.case:
            is_blank = case_ids(frame, self.roles, "the input").codes < 0
            notes[is_blank] = f"{self.roles.case}: it is blank"
        return {position: notes[position] for position in np.flatnonzero(unused).tolist()}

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
        if len(rows) < len(span) or self.model.task.has_cases:
            results = {name: _spread(values, places, len(span)) for name, values in results.items()}
        notes = odd_blanks(rows, self._never_blank) | batch.gaps | batch.problems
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
