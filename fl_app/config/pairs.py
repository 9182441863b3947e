"""Settings that map names to other names, such as `data.rename=Betrag:amount,Ort:city`."""

import csv
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer


def items(value: Any) -> Any:
    """A text such as `a,b` as a list, and None as an empty one."""
    if not isinstance(value, str):
        return value or ()
    inner = re.sub(r"^[\[{](.*)[\]}]$", r"\1", value.strip())
    return next(csv.reader([inner], skipinitialspace=True), [])


def _as_pairs(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [(str(old), str(new)) for old, new in value.items()]
    return [_pair(item) if isinstance(item, str) else item for item in items(value)]


def _pair(item: str) -> tuple[str, str]:
    """`old=new` is for names that hold a colon."""
    parts = item.split("=" if "=" in item else ":")
    if len(parts) != 2:
        raise ValueError(f'"{item}" is not a pair; write old:new or old=new')
    old, new = (part.strip().strip("'\"") for part in parts)
    return old, new


Pairs = Annotated[tuple[tuple[str, str], ...], BeforeValidator(_as_pairs), PlainSerializer(dict)]
