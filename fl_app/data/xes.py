"""Event logs in XES (IEEE 1849) as a table with a row for each event."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element, iterparse

import pandas as pd

from fl_app.config.data import Reading
from fl_app.randomness import hash_texts

_CASE = "case:concept:name"
Event = dict[str, str | None]


def read_xes(path: Path, reading: Reading) -> Iterator[pd.DataFrame]:
    """A trace's attribute `x` becomes the column `case:x`. Strings and ids are codes."""
    kinds: dict[str, set[str]] = defaultdict(set)
    frame = pd.DataFrame(_events(path, kinds, reading.private), dtype=object)
    yield pd.DataFrame({name: _as_declared(frame[name], kinds[name]) for name in frame})


def _events(path: Path, kinds: dict[str, set[str]], private: bool) -> Iterator[Event]:
    """Each event with its trace's attributes. `kinds` collects the types declared for each.

    If `private`, no case's id depends on another trace, so traces of one name are one case.
    """
    traces = (element for _, element in iterparse(path) if element.tag.endswith("trace"))
    names: Counter[str] = Counter()
    for number, trace in enumerate(traces, 1):
        case = _attributes(trace, "case:", kinds)
        events = [_attributes(event, "", kinds) for event in trace.iterfind("{*}event")]
        trace.clear()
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
