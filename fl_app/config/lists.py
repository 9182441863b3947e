"""Settings that list names, as `data.drop=a,b` does, or pairs, as `data.rename=Ort:city` does."""

import csv
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer


def names(text: str) -> tuple[str, ...]:
    """The items of `a,b` or `[a,b]`. Double quotes protect a comma inside one."""
    rows = csv.reader([_unwrapped(text, "[", "]")], skipinitialspace=True)
    return tuple(item for row in rows for item in row if item)


def as_names(value: Any) -> Any:
    """A text such as `a,b` as a list, and None as an empty one."""
    if isinstance(value, str):
        return names(_unwrapped(value.strip(), "{", "}"))
    return value or ()


def _unwrapped(text: str, opening: str, closing: str) -> str:
    return text[1:-1] if text.startswith(opening) and text.endswith(closing) else text


def _as_pairs(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [(str(old), str(new)) for old, new in value.items()]
    return [_pair(item) if isinstance(item, str) else item for item in as_names(value)]


def _pair(item: str) -> tuple[str, str]:
    """`old=new` is for names that hold a colon."""
    parts = item.split("=" if "=" in item else ":")
    if len(parts) != 2:
        raise ValueError(f'"{item}" is not a pair; write old:new or old=new')
    old, new = (part.strip().strip("'\"") for part in parts)
    return old, new


Pairs = Annotated[tuple[tuple[str, str], ...], BeforeValidator(_as_pairs), PlainSerializer(dict)]
