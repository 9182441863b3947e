"""A table as an event log: its usable events, case by case and oldest first."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.data.columns import column_key
from fl_app.data.contracts import contracts_of
from fl_app.data.conventions import Evidence
from fl_app.data.labels import categories, class_indices, label_key, merge_classes
from fl_app.data.records import Cells
from fl_app.data.repeats import NO_REPEATS, Repeats, has_seconds
from fl_app.data.values import text_of, texts, unix_units
from fl_app.data.xes import activities, case_ids
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.randomness import hash_texts
from fl_app.tasks.encoders.column_cells import Kind, moments, read_cells
from fl_app.tasks.task import column

START, END = "<start>", "<end>"
DAY = 86_400  # seconds
_LONG_INTEGER = re.compile("[0-9]{16,20}")
_GLANCE = 1000  # rows that show whether the order is a date


@dataclass(frozen=True, eq=False)
class EventLog:
    """N events. Every array has an entry for each."""

    positions: np.ndarray  # where the event stands in the table
    cases: np.ndarray  # ascending numbers from 0
    keys: np.ndarray  # uint64 hash of the case's id
    activities: pd.Categorical
    clock: np.ndarray  # days since 1970; NaN if the order is no time
    repeats: Repeats = NO_REPEATS  # the table's rows that are left out as such

    def __len__(self) -> int:
        return len(self.cases)

    @cached_property
    def firsts(self) -> np.ndarray:
        """(cases,): each case's first event."""
        return np.flatnonzero(_changes(self.cases))

    @cached_property
    def lasts(self) -> np.ndarray:
        """(cases,): each case's last event."""
        return np.append(self.firsts, len(self))[1:] - 1

    @cached_property
    def steps(self) -> np.ndarray:
        """How many events of its case come before each event."""
        return np.arange(len(self)) - self.firsts[self.cases]

    @cached_property
    def dated(self) -> bool:
        """Whether the events have times."""
        return bool(np.isfinite(self.clock).any())

    def is_any(self, names: Iterable[str]) -> np.ndarray:
        """Whether each event's activity is one of these."""
        wanted = set(map(label_key, names))
        named = [label_key(name) in wanted for name in self.activities.categories]
        return np.array(named, bool)[self.activities.codes]

    def latest(self, marked: np.ndarray) -> np.ndarray:
        """For each event, the latest marked one of its case up to it, or else the case's first."""
        candidates = marked | (self.steps == 0)
        return np.maximum.accumulate(np.arange(len(self)) * candidates)

    def so_far(self, marked: np.ndarray) -> np.ndarray:
        """Whether an event, or an earlier one of its case, is marked."""
        return marked[self.latest(marked)]

    @cached_property
    def waits(self) -> np.ndarray:
        """The days until the case's next event; NaN after its last."""
        if not self.dated:
            return self.clock
        waits = np.empty(len(self))
        waits[:-1] = self.clock[1:] - self.clock[:-1]
        waits[self.lasts] = np.nan
        return waits


def read_events(frame: pd.DataFrame, data: Data, where: str) -> EventLog:
    """The rows that have a case, an activity and an order."""
    case = case_ids(frame, data, where)
    activity = activities(frame, data, where)
    if END in activity.categories:
        raise UserError(f'{where} has an activity "{END}", which stands for a journey\'s end.')
    order = _order(frame, data, where)
    owner = _owners(frame, data, where)
    usable = np.flatnonzero((case.codes >= 0) & (activity.codes >= 0) & ~np.isnan(order))
    exact = _exact_order(frame, order, usable, data, where)
    by_case = np.lexsort((exact, owner[usable], case.codes[usable]))
    positions = usable[by_case]
    clock = _clock(frame, positions, order[positions], data, where)
    repeats = _repeats(frame, positions, case.codes[positions], exact[by_case], clock, data)
    if len(repeats.places):
        is_kept = ~np.isin(positions, repeats.places)
        by_case, positions, clock = by_case[is_kept], positions[is_kept], clock[is_kept]
    ids = case.codes[positions]

    new_id = _changes(ids)
    starts = new_id | _changes(owner[positions])
    shared = len(set(ids[starts & ~new_id].tolist()))
    if shared:
        log.warning("%s: %s case ids occur at several clients, as a case each.", where, shared)
    _point_out_ties(positions, exact[by_case], starts, where)
    return EventLog(
        positions=positions,
        cases=np.cumsum(starts) - 1,
        keys=hash_texts(case.categories.tolist())[ids],
        activities=activity[positions],
        clock=clock,
        repeats=repeats,
    )


def read_attributes(
    frame: pd.DataFrame, events: EventLog, wanted: list[str], data: Data, where: str, carry: bool
) -> tuple[tuple[str, ...], dict[str, np.ndarray]]:
    """The columns' names and each event's cells. With `carry`, a blank repeats the cell before."""
    names, columns = read_cells(frame, wanted, data, "data.attributes", where)
    for key, cells in columns.items():
        cells = cells.take(events.positions)
        filled = cells["kind"] != Kind.BLANK
        if carry and not filled.all():
            cells = cells.take(events.latest(filled))
        columns[key] = cells
    return names, columns


def hash_activities(names: Iterable[str]) -> np.ndarray:
    """uint32 hashes. They are odd, so that 0 can stand for "no event"."""
    return hash_texts(map(label_key, names)).astype(np.uint32) | np.uint32(1)


def _changes(values: np.ndarray) -> np.ndarray:
    """Whether each value differs from the one before. The first does."""
    changes = np.ones(len(values), bool)
    changes[1:] = values[1:] != values[:-1]
    return changes


def _repeats(
    frame: pd.DataFrame,
    positions: np.ndarray,
    cases: np.ndarray,
    order: np.ndarray,
    clock: np.ndarray,
    data: Data,
) -> Repeats:
    """From arrays in the log's order. Only events that tie in their case can be repeats."""
    ties = np.flatnonzero((cases[1:] == cases[:-1]) & (order[1:] == order[:-1]))
    if not len(ties):
        return NO_REPEATS
    alike = np.union1d(positions[ties], positions[ties + 1])
    precise = np.zeros(len(frame), bool)
    precise[positions] = has_seconds(clock * DAY, each_alone=data.private)
    return Repeats.among([frame], alike, precise)


def _order(frame: pd.DataFrame, data: Data, where: str) -> np.ndarray:
    if data.order is None:
        return np.arange(len(frame), dtype=float)
    return moments(column(frame, data, "order", where), data)


def _exact_order(
    frame: pd.DataFrame, order: np.ndarray, usable: np.ndarray, data: Data, where: str
) -> np.ndarray:
    """The order of the `usable` rows, or their ranks if it is in integers that a float rounds."""
    if data.order and len(usable):
        cells = column(frame, data, "order", where)
        first = cells[usable[0]] if isinstance(cells, Cells) else cells.iloc[usable[0]]
        if _LONG_INTEGER.fullmatch(text_of(first) or ""):
            spelled = texts(pd.Series(list(cells), dtype=object).iloc[usable]).str.strip()
            if spelled.str.fullmatch(_LONG_INTEGER.pattern).all():
                return pd.factorize(spelled.str.zfill(20), sort=True)[0]
    return order[usable]


def _clock(
    frame: pd.DataFrame, positions: np.ndarray, order: np.ndarray, data: Data, where: str
) -> np.ndarray:
    """The order as days since 1970, if it holds dates or Unix times."""
    if data.order is not None and len(order):
        (contract,) = contracts_of(data, [column_key(data.order)])
        if contract.kind == "date" or contract.needs_clock:
            return order
        some = frame if len(frame) <= _GLANCE else frame.iloc[positions[:_GLANCE]]
        with Evidence().collected():  # these cells have been counted already
            _, columns = read_cells(some, [data.order], data, "data.order", where)
        (cells,) = columns.values()
        if (cells["kind"] == Kind.DATE).any():
            return order
        units = unix_units(np.median(order))  # so that no stray event decides for the others
        return order / (units * DAY)
    return np.broadcast_to(np.nan, len(order))


def _point_out_ties(
    positions: np.ndarray, order: np.ndarray, starts: np.ndarray, where: str
) -> None:
    """The file's order settles ties, which is no help where it does not follow time."""
    within_case = ~starts[1:]
    ties = int((order[1:] == order[:-1])[within_case].sum())
    if ties and (np.diff(positions) < 0)[within_case].any():
        log.warning(
            "%s is not listed oldest first, yet %d events that tie in data.order keep its order; "
            "sort it, or give a finer data.order.",
            where,
            ties,
        )


def _owners(frame: pd.DataFrame, data: Data, where: str) -> np.ndarray:
    """A client sees only its own events, and may number its cases as another does."""
    if data.client is None:
        return np.zeros(len(frame), np.int8)
    clients = categories(column(frame, data, "client", where))
    return class_indices(clients, merge_classes(clients.categories))
