"""Nested plain values, addressed by dotted keys such as `client.lr`."""

from collections.abc import Iterator
from typing import Any

Values = dict[str, Any]


def get(values: Values, key: str) -> Any:
    """The value at a key, or None if there is none."""
    found: Any = values
    for part in key.split("."):
        found = found.get(part) if isinstance(found, dict) else None
    return found


def put(values: Values, key: str, value: Any) -> None:
    """Set the value at a key, in place."""
    *parents, last = key.split(".")
    for parent in parents:
        values = values.setdefault(parent, {})
    values[last] = value


def keys(values: Values, prefix: str = "") -> Iterator[str]:
    """Every dotted key, those of the inner dictionaries included."""
    for key, value in values.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from keys(value, f"{prefix}{key}.")
