"""A case's earlier events as the context of those that are scored."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.data.codes import without_zeros
from fl_app.data.columns import column_key, find_column
from fl_app.data.labels import categories, label_key
from fl_app.data.records import Records
from fl_app.data.repeats import digest, hash_of_others, row_hashes
from fl_app.data.sorting import sorted_by
from fl_app.data.values import text_of
from fl_app.data.xes import case_ids, transition_column
from fl_app.inference.history import Read, StoredHistory
from fl_app.inference.scorer import Batch, Table
from fl_app.inference.totals import Totals
from fl_app.jobs.journeys.event_inputs import WINDOW, event_numbers
from fl_app.jobs.journeys.event_store import FROM_A_FILE, TABLES, Event, EventStore
from fl_app.jobs.journeys.journey_task import SETTLED
from fl_app.randomness import hash_texts
from fl_app.tasks.encoders.column_cells import moments

if TYPE_CHECKING:
    from fl_app.jobs.journeys.journey_scorer import JourneyScorer

_EVENTS_AT_ONCE = 400_000
MAX_SILENCE = 1_000_000  # events of other cases, after which a case is forgotten
_MAX_RECORDS = 1000  # a longer table is read faster as a DataFrame
_TRANSITION = "lifecycle:transition"
_OTHER_CELLS = "(other cells)"  # a hash that keeps events apart when unused columns are dropped


class _Merged(NamedTuple):
    """The stored events of a table's cases, followed by those of its own that are new."""

    events: list[Event]
    cases: list[str | None]  # each event's, as the table spells it
    places: np.ndarray  # where each row of the table stands among them


class CaseHistory(StoredHistory):
    """Scores events in the light of those that it was told of.

    A case keeps only what the inputs depend on, and is forgotten after a long `silence`.
    """

    scorer: "JourneyScorer"
    tables = TABLES
    reorders = True

    def __init__(self, scorer: "JourneyScorer", silence: int = MAX_SILENCE) -> None:
        super().__init__(scorer)
        self._silence = silence

    def read(self, frame: Table, where: str, totals: Totals | None = None) -> Batch:
        events, cases, places = self._merged(frame, where, from_a_file=False)
        return read_among(self.scorer, self._table(events, cases), places, frame, where, totals)

    def remember(self, frame: Table, where: str) -> None:
        self._keep(self._merged(frame, where, from_a_file=False), where)

    def load(self, frame: Table, where: str) -> None:
        self._keep(self._merged(frame, where, from_a_file=True), where)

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

    def _merged(self, frame: Table, where: str, from_a_file: bool) -> _Merged:
        """A row that is a stored event sent again takes that event's place."""
        arrived, own_cases = self._events_in(frame, where, from_a_file)
        events, cases = self._stored(own_cases)
        unmatched: dict[tuple[str | None, int], list[int]] = {}
        if self.scorer.roles.order or from_a_file:  # else the same activity again is a new event
            for place, (event, case) in enumerate(zip(events, cases, strict=True)):
                unmatched.setdefault((case, event.key), []).append(place)
        places = []
        for event, case in zip(arrived, own_cases, strict=True):
            twins = unmatched.get((case, event.key), [])
            place = next((twin for twin in twins if _is_same(events[twin], event)), len(events))
            if place < len(events):
                twins.remove(place)
                events[place].cells = events[place].cells or event.cells
            else:
                events.append(event)
                cases.append(case)
            places.append(place)
        return _Merged(events, cases, np.array(places, np.int64))

    def _events_in(
        self, frame: Table, where: str, from_a_file: bool
    ) -> tuple[list[Event], list[str | None]]:
        """Each row as an event, and its case."""
        roles = self.scorer.roles
        columns = event_columns(frame, roles, where)
        cases = _spelled(case_ids(frame, roles, where))
        clients: list[str | None] = [None] * len(frame)
        if roles.client in columns:
            names = _spelled(categories(columns[roles.client]))
            clients = [name and f"c{digest(label_key(name))}" for name in names]
        keys = zip(*_key_parts(columns, roles), strict=True)
        cells = [FROM_A_FILE] * len(frame) if from_a_file else row_hashes(frame, roles.label)
        fields = {field: name for field, name in _fields(roles).items() if name in columns}
        inputs = zip(*(list(columns[name]) for name in fields.values()), strict=True)
        events = []
        for case, client, key, own_cells, own in zip(
            cases, clients, keys, cells, inputs, strict=True
        ):
            bare = without_zeros(case or "")
            zeros = len(case or "") - len(bare)
            own_inputs = dict(zip(fields, own, strict=True))
            events.append(
                Event(None, digest(bare), zeros, client, digest(key), own_cells, own_inputs)
            )
        return events, cases

    def _stored(self, wanted: list[str | None]) -> tuple[list[Event], list[str | None]]:
        """The stored events of these cases, and the case of each."""
        store, names = EventStore(self.database), dict.fromkeys(filter(None, wanted))
        events, cases = [], []
        for bare in dict.fromkeys(map(without_zeros, names)):
            for event in store.of_case(digest(bare)):
                events.append(event)
                cases.append("0" * event.zeros + bare)
        spelled = _spelled_as(set(cases), names)
        return events, [spelled[case] for case in cases]

    def _table(self, events: list[Event], cases: list[str | None]) -> Table:
        """The events under the model's names. A client column stays only if all have one."""
        roles = self.scorer.roles
        columns: dict[str, list[Any]] = {roles.case or "": cases}
        for field, name in _fields(roles).items():
            if name != _TRANSITION or any(field in event.inputs for event in events):
                columns[name] = [event.inputs.get(field) for event in events]
        if roles.client and all(event.client for event in events):
            columns[roles.client] = [event.client for event in events]
        if len(events) > _MAX_RECORDS:
            return pd.DataFrame(columns, dtype=object)
        return Records(columns, len(events))

    def _keep(self, merged: _Merged, where: str) -> None:
        store = EventStore(self.database)
        before = Counter(e.case_hash for e in merged.events if e.number is not None)
        reach = max(WINDOW, self.scorer.task.history)
        with self.database:
            arrived = dict.fromkeys(merged.places.tolist())
            numbers = [store.put(merged.events[p]) for p in arrived if merged.cases[p] is not None]
            by_case: dict[int, list[int]] = {}
            for place, event in enumerate(merged.events):
                by_case.setdefault(event.case_hash, []).append(place)
            for case_hash, places in by_case.items():
                if len(places) // reach > max(1, before[case_hash] // reach):
                    events = [merged.events[place] for place in places]
                    table = self._table(events, [merged.cases[place] for place in places])
                    self._shorten(store, events, table, reach, where)
            # Only now and then, since it takes a look at every case.
            is_due = any(number % (self._silence // 10) == 0 for number in numbers)
            if is_due and store.forget_silent(max(numbers) - self._silence):
                message = f"Cases that have been silent for {self._silence:,} events are forgotten."
                self.scorer.warn_once("forgetting", message)

    def _shorten(
        self, store: EventStore, events: list[Event], table: Table, reach: int, where: str
    ) -> None:
        """Keep a case's first event, the latest ones, and any that settled the outcome."""
        rows = self.scorer.task.rows(table, self.scorer.roles_in(table, labels=False), where)
        _, firsts = np.unique(event_numbers(rows), return_index=True)
        store.delete(events[position] for position in np.delete(rows.positions, firsts))  # repeats
        rows = rows.take(firsts)
        assert rows.cases is not None
        for case in np.unique(rows.cases):  # several clients may use one id
            own = rows.take(np.flatnonzero(rows.cases == case))
            ordered = [events[position] for position in own.positions]
            needed = np.arange(len(own)) >= len(own) - reach
            oldest = int(needed.argmax())
            ordered[oldest].inputs |= _carried(ordered[: oldest + 1], self.scorer.roles)
            store.put(ordered[oldest])
            needed[0] = True
            if SETTLED in own.inputs:
                needed[1:] |= np.diff(own[SETTLED]) != 0
            store.delete(ordered[place] for place in np.flatnonzero(~needed))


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
        earlier = self._table[wanted]
        if not len(earlier):
            return self._scorer.read_mapped(frame, where, totals)
        both = _joined(earlier, frame, self._scorer.roles, where)
        places = len(earlier) + np.arange(len(frame))
        return read_among(self._scorer, both, places, frame, where, totals)


def read_among(
    scorer: "JourneyScorer",
    log: Table,
    places: np.ndarray,
    frame: Table,
    where: str,
    totals: Totals | None,
) -> Batch:
    """The frame's events, read as part of a longer log in which they stand at `places`."""
    rows = scorer.task_rows(log, scorer.roles_in(log, labels=False), where, totals)
    notes = scorer.gap_notes(log, rows) if len(rows) < len(log) else {}
    gaps = {at: notes[place] for at, place in enumerate(places.tolist()) if place in notes}
    row_at = np.full(len(log), -1)
    row_at[rows.positions] = np.arange(len(rows))
    order = np.argsort(row_at[places], kind="stable")
    positions = order[row_at[places[order]] >= 0]
    own = replace(rows.take(row_at[places[positions]]), positions=positions)
    return replace(scorer.checked(frame, own), gaps=gaps)


def event_columns(frame: Table, roles: Data, where: str) -> dict[str, Any]:
    """The columns that make up an event, under their names in training."""
    names = list(filter(None, [roles.case, roles.activity, roles.order, *roles.attributes]))
    if roles.client and column_key(roles.client) in map(column_key, frame.columns):
        names.append(roles.client)
    columns = {name: frame[find_column(frame.columns, name, "the model", where)] for name in names}
    transition = transition_column(frame)
    columns[_OTHER_CELLS] = hash_of_others(frame, [*names, transition or ""])
    return columns | ({_TRANSITION: frame[transition]} if transition else {})


def _joined(earlier: Table, frame: Table, roles: Data, where: str) -> Table:
    """The earlier events and then the frame's. A client column stays only if all have one."""
    later = event_columns(frame, roles, where)
    if roles.client and (roles.client not in earlier or pd.isna(list(earlier[roles.client])).any()):
        later.pop(roles.client, None)
    columns: dict[str, Any] = dict.fromkeys(later, [None] * len(earlier))
    columns |= {name: earlier[name] for name in later if name in earlier}
    ids = _spelled(case_ids(earlier, roles, where))
    spelled = _spelled_as(set(filter(None, ids)), case_ids(frame, roles, where).categories)
    columns[roles.case or ""] = [case and spelled[case] for case in ids]
    return pd.concat([pd.DataFrame(columns), pd.DataFrame(later)], ignore_index=True)


def _spelled_as(earlier: Collection[str], later: Collection[str]) -> dict[str, str]:
    """Each earlier case's id, with `0001` as the later `1` unless either side has both."""
    counts = Counter(map(without_zeros, [*earlier, *later]))
    spelled = {without_zeros(name): name for name in later}
    return {
        name: spelled.get(without_zeros(name), name) if counts[without_zeros(name)] == 2 else name
        for name in earlier
    }


def _spelled(values: pd.Categorical) -> list[str | None]:
    names = [*values.categories, None]
    return [names[code] for code in values.codes.tolist()]


def _event_keys(frame: Table, roles: Data, where: str) -> pd.MultiIndex:
    """Each event's case and its `_key_parts`."""
    cases = [case and without_zeros(case) for case in _spelled(case_ids(frame, roles, where))]
    parts = _key_parts(event_columns(frame, roles, where), roles)
    return pd.MultiIndex.from_arrays([cases, *parts])


def _key_parts(columns: dict[str, Any], roles: Data) -> list[list[Any]]:
    """Each event's activity, order and transition, however they are spelled."""
    parts: list[list[Any]] = [_spelled(categories(columns[roles.activity or ""]))]
    if roles.order:
        parts.append(moments(columns[roles.order], roles).tolist())
    if roles.lifecycle and _TRANSITION in columns:
        parts.append(_spelled(categories(columns[_TRANSITION])))
    return parts


def _fields(roles: Data) -> dict[str, str]:
    """The columns that `Event.inputs` hold, by keys that another model's names do not change."""
    fields = {"ACTIVITY": roles.activity, "ORDER": roles.order, "TRANSITION": _TRANSITION}
    fields |= {column_key(name): name for name in (*roles.attributes, _OTHER_CELLS)}
    return {field: name for field, name in fields.items() if name}


def _is_same(stored: Event, arrived: Event) -> bool:
    """Of two events with one case and key. Only what both have is compared."""
    is_other_client = stored.client and arrived.client and stored.client != arrived.client
    is_from_a_file = FROM_A_FILE in (stored.cells, arrived.cells)
    return not is_other_client and (is_from_a_file or stored.cells == arrived.cells)


def _carried(events: list[Event], roles: Data) -> dict[str, Any]:
    """Each attribute, from the latest of the events that has it."""
    keys = list(map(column_key, roles.attributes))
    return {
        key: event.inputs[key] for event in events for key in keys if text_of(event.inputs.get(key))
    }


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
            others = {_OTHER_CELLS: hash_of_others(frame, used)}
            frame = frame[[name for name in frame if column_key(name) in used]].assign(**others)
        yield frame.set_axis(range(start, start + len(frame)))
        start += len(frame)
