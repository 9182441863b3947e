"""Event logs in XES (IEEE 1849) as a table with a row for each event."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element, iterparse

import pandas as pd

from fl_app.config.data import Reading

Event = dict[str, str | None]


def read_xes(path: Path, reading: Reading) -> Iterator[pd.DataFrame]:
    """A trace's attribute `x` becomes the column `case:x`. Strings and ids are codes."""
    kinds: dict[str, set[str]] = defaultdict(set)
    frame = pd.DataFrame(_events(path, kinds), dtype=object)
    yield pd.DataFrame({name: _as_declared(frame[name], kinds[name]) for name in frame})


def _events(path: Path, kinds: dict[str, set[str]]) -> Iterator[Event]:
    """Each event with its trace's attributes. `kinds` collects the types declared for each."""
    traces = (element for _, element in iterparse(path) if element.tag.endswith("trace"))
    names: Counter[str | None] = Counter()
    for number, trace in enumerate(traces, 1):
        case: Event = {"case:concept:name": f"trace {number}"}
        case |= _attributes(trace, "case:", kinds)
        name = case["case:concept:name"]
        names[name] += 1
        if names[name] > 1:  # each trace is a case of its own
            case["case:concept:name"] = f"{name} ({names[name]})"
        for event in trace.iterfind("{*}event"):
            yield _attributes(event, "", kinds) | case
        trace.clear()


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
