"""Event logs in XES (IEEE 1849) as tables, and the columns that the standard names."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element, iterparse

import numpy as np
import pandas as pd

from fl_app.config.data import Data, Reading
from fl_app.data.blanks import NEVER_A_NAME, NO_CASE_ID, USUALLY_BLANK
from fl_app.data.codes import with_zeros
from fl_app.data.columns import column, column_key
from fl_app.data.contracts import contracts_of
from fl_app.data.labels import categories
from fl_app.data.records import Cells
from fl_app.data.size_limits import SizeLimit, check_width, text_bytes
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.randomness import hash_texts

_CASE = "case:concept:name"
Event = dict[str, str | None]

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
    frame = pd.DataFrame(_events(path, kinds, reading.private, limit), dtype=object)
    yield pd.DataFrame({name: _as_declared(frame[name], kinds[name]) for name in frame})


def _events(
    path: Path, kinds: dict[str, set[str]], private: bool, limit: SizeLimit
) -> Iterator[Event]:
    """Each event with its trace's attributes. `kinds` collects the types declared for each.

    If `private`, no case's id depends on another trace, so traces of one name are one case.
    """
    traces = (element for _, element in iterparse(path) if element.tag.endswith("trace"))
    names: Counter[str] = Counter()
    rows = cells = 0
    for number, trace in enumerate(traces, 1):
        case = _attributes(trace, "case:", kinds)
        events = [_attributes(event, "", kinds) for event in trace.iterfind("{*}event")]
        trace.clear()
        check_width(len(kinds))
        rows += len(events)
        limit.take(rows * len(kinds) - cells, len(events) * text_bytes(case.values()))
        cells = rows * len(kinds)
        name = case.get(_CASE)
        if not (name and private):
            name = name or f"trace {hash_texts([repr((case, events))])[0] if private else number}"
            names[name] += 1
            name += f" ({names[name]})" if names[name] > 1 else ""
        case[_CASE] = name
        yield from (event | case for event in events)


def _attributes(parent: Element, prefix: str, kinds: dict[str, set[str]]) -> Event:
    found: Event = {}
    for element in parent:
        key, value = element.get("key"), element.get("value")
        if key and value:
            found[prefix + key] = value if value.strip() else None
            kinds[prefix + key].add(element.tag)
    return found


def _as_declared(cells: pd.Series, tags: set[str]) -> pd.Series:
    kinds = {tag.rpartition("}")[2] for tag in tags}  # without the XML namespace
    with suppress(ValueError, OverflowError):  # a value that is not as declared
        if kinds == {"date"}:
            return pd.to_datetime(cells, format="ISO8601", utc=True)
        if kinds == {"int"}:
            return cells.astype("str").astype("Int64")
        if kinds and kinds <= {"int", "float"}:
            return cells.astype("float64")
    if kinds <= {"string", "id", "boolean"}:
        return cells.astype("str").astype("category")
    return cells.astype("str")  # the cells must tell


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
