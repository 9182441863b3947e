"""A case's earlier events as the context of those that are scored."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.data.codes import without_zeros
from fl_app.data.columns import column_key, find_column
from fl_app.data.labels import categories
from fl_app.data.records import Records
from fl_app.data.sorting import sorted_by
from fl_app.data.values import text_of
from fl_app.data.xes import case_ids, transition_column
from fl_app.inference.history import History, Read
from fl_app.inference.scorer import Batch, Table
from fl_app.inference.totals import Totals
from fl_app.jobs.journeys.event_inputs import WINDOW
from fl_app.jobs.journeys.journey_task import SETTLED
from fl_app.randomness import hash_texts
from fl_app.tasks.encoders.column_cells import moments

if TYPE_CHECKING:
    from fl_app.jobs.journeys.journey_scorer import JourneyScorer

_EVENTS_AT_ONCE = 400_000
MOST_EVENTS = 1_000_000  # about 500 MB
Event = dict[str, Any]


class CaseHistory(History):
    """Scores events in the light of those that it was told of, in bounded memory.

    A case keeps what the inputs depend on. Beyond `limit` events in all, the cases that have been
    silent longest are forgotten.
    """

    scorer: "JourneyScorer"
    reorders = True

    def __init__(self, scorer: "JourneyScorer", limit: int = MOST_EVENTS) -> None:
        super().__init__(scorer)
        self._limit = limit
        self._cases: OrderedDict[str, list[Event]] = OrderedDict()
        self._events = 0
        self._lock = threading.Lock()

    def read(self, frame: Table, where: str, totals: Totals | None = None) -> Batch:
        with self._lock:
            cases = dict.fromkeys(_case_ids(frame, self.scorer.roles, where))
            earlier = [event for case in cases for event in self._cases.get(case, ())]
        return read_after(self.scorer, Records.of(earlier), frame, where, totals)

    def reader(self, frames: Iterable[Table], earlier: Iterable[Table] | None, where: str) -> Read:
        return EarlierEvents(self.scorer, earlier).read if earlier else self.scorer.read_mapped

    def brought_together(
        self, frames: Iterator[pd.DataFrame], keep: Sequence[str], where: str
    ) -> Iterator[pd.DataFrame]:
        """A case's events may lie anywhere in the file."""
        roles = self.scorer.roles

        def case_of(frame: pd.DataFrame) -> np.ndarray:
            ids = case_ids(frame, roles, where)
            hashes = np.append(hash_texts(ids.categories.tolist()), np.uint64(0))
            return hashes[ids.codes]

        return sorted_by(_events(frames, roles, keep), case_of, _EVENTS_AT_ONCE)

    def remember(self, frame: Table, where: str) -> None:
        """Take in these events."""
        columns = event_columns(frame, self.scorer.roles, where)
        events = zip(*map(list, columns.values()), strict=True)
        with self._lock:
            for case, cells in zip(_case_ids(frame, self.scorer.roles, where), events, strict=True):
                if case is not None:
                    self._add(case, dict(zip(columns, cells, strict=True)), where)

    def _add(self, case: str, event: Event, where: str) -> None:
        earlier = self._cases.pop(case, [])
        events = [*earlier, event]
        if len(events) % self._reach == 0 and len(events) > self._reach:
            events = self._shortened(events, where)
        self._cases[case] = events
        self._events += len(events) - len(earlier)
        while self._events > self._limit and len(self._cases) > 1:
            self._events -= len(self._cases.popitem(last=False)[1])
            self.scorer.warn_once(
                "forgetting",
                f"The history holds {self._limit:,} events, so the cases that have been silent "
                "longest are forgotten.",
            )

    @property
    def _reach(self) -> int:
        return max(WINDOW, self.scorer.task.history)

    def _shortened(self, events: list[Event], where: str) -> list[Event]:
        """The first event, the latest ones, and any that settled the outcome."""
        frame = Records.of(events)
        rows = self.scorer.model.task.rows(frame, self.scorer.roles_in(frame, labels=False), where)
        assert rows.cases is not None
        kept = []
        for case in np.unique(rows.cases):  # several clients may use one id
            own = rows.take(np.flatnonzero(rows.cases == case))
            ordered = [events[position] for position in own.positions]
            needed = np.arange(len(own)) >= len(own) - self._reach
            oldest = int(needed.argmax())
            ordered[oldest] = _with_carried(ordered[: oldest + 1], self.scorer.roles)
            needed[0] = True
            if SETTLED in own.inputs:
                needed[1:] |= np.diff(own[SETTLED]) != 0
            kept += [ordered[place] for place in np.flatnonzero(needed)]
        return kept


class EarlierEvents:
    """A whole table of earlier events, as `predict history=` gives one."""

    def __init__(self, scorer: "JourneyScorer", frames: Iterable[Table]) -> None:
        self._scorer, roles = scorer, scorer.roles
        parts = [pd.DataFrame(event_columns(frame, roles, "history")) for frame in frames]
        self._table = pd.concat(parts, ignore_index=True)
        self._keys = _event_keys(self._table, roles, "history")

    def read(self, frame: Table, where: str, totals: Totals | None) -> Batch:
        """As `Scorer.read_mapped`. An event that the frame has too counts once."""
        own = _event_keys(frame, self._scorer.roles, where)
        wanted = self._keys.get_level_values(0).isin(own.get_level_values(0))
        if self._scorer.roles.order:
            wanted &= ~self._keys.isin(own)
        return read_after(self._scorer, self._table[wanted], frame, where, totals)


def read_after(
    scorer: "JourneyScorer", earlier: Table, frame: Table, where: str, totals: Totals | None
) -> Batch:
    """The frame's events, with `earlier` ones of their cases as context. Both are mapped."""
    if not len(earlier):
        return scorer.read_mapped(frame, where, totals)
    both = _joined(earlier, frame, scorer.roles, where)
    rows = scorer.task_rows(both, scorer.roles_in(both, labels=False), where, totals)
    start = len(earlier)
    gaps = {at - start: note for at, note in scorer.gap_notes(both, rows).items() if at >= start}
    rows = rows.take(np.flatnonzero(rows.positions >= start))
    batch = scorer.checked(frame, replace(rows, positions=rows.positions - start))
    return replace(batch, gaps=gaps)


def event_columns(frame: Table, roles: Data, where: str) -> dict[str, Any]:
    """The columns that make up an event, under their names in training."""
    names = list(filter(None, [roles.case, roles.activity, roles.order, *roles.attributes]))
    if roles.client and column_key(roles.client) in map(column_key, frame.columns):
        names.append(roles.client)
    columns = {name: frame[find_column(frame.columns, name, "the model", where)] for name in names}
    transition = transition_column(frame)
    return columns | ({"lifecycle:transition": frame[transition]} if transition else {})


def _joined(earlier: Table, frame: Table, roles: Data, where: str) -> Table:
    """The earlier events and then the frame's. A client column stays only if all have one."""
    later = event_columns(frame, roles, where)
    if roles.client and (roles.client not in earlier or pd.isna(list(earlier[roles.client])).any()):
        later.pop(roles.client, None)
    columns = dict.fromkeys(later, [None] * len(earlier))
    columns |= {name: earlier[name] for name in later if name in earlier}
    columns[roles.case or ""] = _ids_as_in(frame, earlier, roles, where)
    if isinstance(frame, Records) and isinstance(earlier, Records):
        cells = {name: [*columns[name], *later[name]] for name in later}
        return Records(cells, len(earlier) + len(frame))
    return pd.concat([pd.DataFrame(columns), pd.DataFrame(later)], ignore_index=True)


def _ids_as_in(frame: Table, earlier: Table, roles: Data, where: str) -> list[Any]:
    """The earlier events' cases, with `0001` as the frame's `1` unless either table has both."""
    ids, later = case_ids(earlier, roles, where), case_ids(frame, roles, where)
    counts = Counter(map(without_zeros, [*ids.categories, *later.categories]))
    spelled = {without_zeros(name): name for name in later.categories}
    names = [
        spelled.get(without_zeros(name), name) if counts[without_zeros(name)] == 2 else name
        for name in ids.categories
    ]
    return np.array([*names, None], object)[ids.codes].tolist()


def _case_ids(frame: Table, roles: Data, where: str) -> list[Any]:
    """The text under which each row's case is looked up, or None."""
    ids = case_ids(frame, roles, where)
    names = [*map(without_zeros, ids.categories), None]
    return [names[code] for code in ids.codes]


def _event_keys(frame: Table, roles: Data, where: str) -> pd.MultiIndex:
    """Each event's case, activity, order and transition, however they are spelled."""
    columns = event_columns(frame, roles, where)
    keys = [
        _case_ids(frame, roles, where),
        categories(columns[roles.activity or ""]).astype(object),
    ]
    if roles.order:
        keys.append(moments(columns[roles.order], roles, where))
    if roles.lifecycle and "lifecycle:transition" in columns:
        keys.append(categories(columns["lifecycle:transition"]).astype(object))
    return pd.MultiIndex.from_arrays(keys)


def _with_carried(events: list[Event], roles: Data) -> Event:
    """The last of the events, with each blank attribute filled from the latest that has it."""
    carried: Event = {}
    for event in events:
        carried |= {name: event[name] for name in roles.attributes if text_of(event[name])}
    return events[-1] | carried


def _events(
    frames: Iterable[pd.DataFrame], roles: Data, keep: Sequence[str]
) -> Iterator[pd.DataFrame]:
    """The columns in use, indexed by the place in the file."""
    names = filter(None, [roles.case, roles.activity, roles.order, *roles.attributes, *keep])
    needed = set(map(column_key, names))
    start = 0
    for frame in frames:
        optional = filter(None, [roles.client, roles.label, transition_column(frame)])
        used = needed | set(map(column_key, optional))
        # If one is missing all stay, so that the error can name the nearest.
        if needed <= set(map(column_key, frame.columns)):
            frame = frame[[name for name in frame.columns if column_key(name) in used]]
        yield frame.set_axis(range(start, start + len(frame)))
        start += len(frame)
