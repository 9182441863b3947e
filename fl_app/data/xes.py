"""Event logs in XES (IEEE 1849) as tables, and the columns that the standard names."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, iterparse

import numpy as np
import pandas as pd

from fl_app.config.data import Data, Layout, Reading, Settled
from fl_app.data.blanks import NEVER_A_NAME, NO_CASE_ID, USUALLY_BLANK
from fl_app.data.codes import with_zeros
from fl_app.data.columns import column, column_key
from fl_app.data.contracts import contracts_of
from fl_app.data.labels import categories
from fl_app.data.records import Cells
from fl_app.data.size_limits import SizeLimit, check_width, text_bytes
from fl_app.data.values import text_of
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.randomness import hash_texts

_CASE = "case:concept:name"
_CODE_TYPES = {"string", "id", "boolean"}
_NUMBER_TYPES = {"int": int, "float": float}
Event = dict[str, Any]

# As XES and pm4py name them, and as ProM exports them. R makes dots of colons.
STANDARD_NAMES = {
    "case": ("case:concept:name", "case concept:name"),
    "activity": ("concept:name", "event concept:name"),
    "order": ("time:timestamp", "event time:timestamp"),
    "transition": ("lifecycle:transition", "event lifecycle:transition", "lifecycle.transition"),
}
COMPLETE = "complete"


def read_xes(path: Path, reading: Reading, limit: SizeLimit) -> Iterator[pd.DataFrame]:
    """A trace's attribute `x` becomes the column `case:x`. Strings and ids are codes."""
    kinds: dict[str, set[str]] = defaultdict(set)
    names: Counter[str] = Counter()
    frame = pd.DataFrame(_events(path, kinds, names, reading.settled, limit), dtype=object)
    codes = [name for name in frame if kinds[name] <= _CODE_TYPES]
    frame = frame.astype(dict.fromkeys(codes, "str")).astype(dict.fromkeys(codes, "category"))
    share_names = "" in names or names.total() > len(names)
    frame.attrs["layout"] = Layout(traces_share_names=share_names)
    yield frame


def _events(
    path: Path,
    kinds: dict[str, set[str]],
    names: Counter[str],
    settled: Settled | None,
    limit: SizeLimit,
) -> Iterator[Event]:
    """Each event with its trace's attributes.

    `kinds` collects the types that are declared for each attribute, and `names` the traces' names.
    """
    traces = (element for _, element in iterparse(path) if element.tag.endswith("trace"))
    rows = cells = 0
    for number, trace in enumerate(traces, 1):
        case = _attributes(trace, "case:", kinds)
        events = [_attributes(event, "", kinds) for event in trace.iterfind("{*}event")]
        trace.clear()
        check_width(len(kinds))
        rows += len(events)
        limit.take(rows * len(kinds) - cells, len(events) * text_bytes(map(text_of, case.values())))
        cells = rows * len(kinds)
        name = text_of(case.get(_CASE)) or ""
        names[name] += 1
        if not settled:
            repeat = f" ({names[name]})" if names[name] > 1 else ""
            name = name + repeat if name else f"trace {number}"
        elif settled.layout.traces_share_names or not name:
            # A number would depend on the traces before it.
            name = f"{name or 'trace'} ({hash_texts([repr((case, events))])[0]})"
        case[_CASE] = name
        yield from (event | case for event in events)


def _attributes(parent: Element, prefix: str, kinds: dict[str, set[str]]) -> Event:
    found: Event = {}
    for element in parent:
        key, value = element.get("key"), element.get("value")
        if key and value:
            name, kind = prefix + key, _kind_of(element.tag)
            kinds[name].add(kind)
            if value.isspace():
                found[name] = None
            else:
                found[name] = value if kind in _CODE_TYPES else _as_declared(value, kind)
    return found


@lru_cache
def _kind_of(tag: str) -> str:
    """The tag without its XML namespace."""
    return tag.rpartition("}")[2]


def _as_declared(value: str, kind: str) -> Any:
    """A value that is not as declared stays text."""
    try:
        if kind == "date":
            moment = datetime.fromisoformat(value)
            return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        return _NUMBER_TYPES[kind](value) if kind in _NUMBER_TYPES else value
    except (ValueError, OverflowError):
        return value


def standard_roles(frame: pd.DataFrame, data: Data, where: str) -> Data:
    """`data` with the standard's columns in the roles left open, and `lifecycle` settled."""
    data = data.but(
        case=data.case or _standard_column(frame, "case"),
        activity=data.activity or _standard_column(frame, "activity"),
    )
    if not (data.order or data.time):
        data = data.but(order=_standard_column(frame, "order"))
    transitions = _transitions(frame)
    if transitions is None:
        if data.lifecycle == "complete":
            log.warning(
                '%s has no column "lifecycle:transition", so all events count as complete; if it '
                "has another name, set data.rename=NAME=lifecycle:transition",
                where,
            )
        return data
    if data.lifecycle is None:
        completes = COMPLETE in transitions.categories or transitions.categories.empty
        data = data.but(lifecycle="complete" if completes else "all")
    left_out = int(passed_over(frame, data).sum())
    if left_out == len(frame):
        raise UserError(
            f'No event of {where} is "complete"; set data.lifecycle=all.',
            public="its log needs data.lifecycle=all",
        )
    if left_out:
        log.warning(
            "%s: only complete events are used, and %s others left out; data.lifecycle=all "
            "keeps them.",
            where,
            f"{left_out:,}",
        )
    elif data.lifecycle == "all":
        log.info("%s: each activity is named with its lifecycle transition.", where)
    return data


def has_standard_names(frame: pd.DataFrame) -> bool:
    """Whether the case and the activity need no setting."""
    return bool(_standard_column(frame, "case") and _standard_column(frame, "activity"))


def transition_column(frame: pd.DataFrame) -> str | None:
    """The name of the column that says whether an event starts or completes its activity."""
    return _standard_column(frame, "transition")


def passed_over(frame: pd.DataFrame, data: Data) -> np.ndarray:
    """(rows,): whether `data.lifecycle` leaves the event out. One with no transition stays."""
    transitions = _transitions(frame) if data.lifecycle == "complete" else None
    if transitions is None:
        return np.zeros(len(frame), bool)
    others = [name != COMPLETE for name in transitions.categories]
    return np.array([*others, False])[transitions.codes]


def case_ids(frame: pd.DataFrame, data: Data, where: str) -> pd.Categorical:
    """Each event's case, or a blank."""
    return categories(column(frame, data, "case", where), NO_CASE_ID)


def activities(frame: pd.DataFrame, data: Data, where: str) -> pd.Categorical:
    """Each event's activity under `data.lifecycle`, or a blank if the event is left out."""
    names = _activity_names(frame, data, where)
    if data.lifecycle != "all":
        left_out = passed_over(frame, data)
        if not left_out.any():
            return names
        names[left_out] = None
        return names.remove_unused_categories()
    transitions = _transitions(frame)
    if transitions is None:
        raise UserError(f'data.lifecycle=all: {where} has no column "lifecycle:transition".')
    starts, endings = list(names.categories), [*transitions.categories, COMPLETE]
    pairs = names.codes.astype(np.int64) * len(endings) + transitions.codes % np.int64(len(endings))
    distinct, index = np.unique(pairs, return_inverse=True)
    joined = [
        f"{starts[name]}+{endings[ending]}" if name >= 0 else None
        for name, ending in zip(*np.divmod(distinct, len(endings)), strict=True)
    ]
    return categories(Cells("activity", joined))[index]


def _activity_names(frame: pd.DataFrame, data: Data, where: str) -> pd.Categorical:
    """With the zeros that a spreadsheet drops, if training had codes such as `010`."""
    names = categories(column(frame, data, "activity", where), NEVER_A_NAME)
    (contract,) = contracts_of(data, [column_key(str(data.activity))])
    if not contract.width:
        return names
    padded = [with_zeros(name, contract.width) for name in names.categories]
    return categories(Cells("activity", [*padded, None]))[names.codes]


def _standard_column(frame: pd.DataFrame, role: str) -> str | None:
    found = (name for name in frame.columns if column_key(name) in STANDARD_NAMES[role])
    return next(found, None)


def _transitions(frame: pd.DataFrame) -> pd.Categorical | None:
    name = transition_column(frame)
    if name is None:
        return None
    spelled = categories(frame[name], NO_CASE_ID | USUALLY_BLANK)
    lowered = [*(transition.lower() for transition in spelled.categories), None]
    return categories(Cells(name, lowered))[spelled.codes]
