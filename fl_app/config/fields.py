"""The base class of validated settings, and their types: numbers, lists and durations."""

import csv
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

Count = Annotated[int, Field(ge=1, strict=True)]
Whole = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"(\d{1,6}(?:\.\d+)?) ?(s|min|m|h|d|w)")


class Frozen(BaseModel):
    """Immutable values that refuse unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
        defer_build=True,
    )

    def but(self, **changes: Any) -> Self:
        """A copy with some values changed."""
        return self.model_copy(update=changes)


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


def seconds(duration: str | None) -> float:
    """The length of a duration. None is no time at all."""
    if duration in (None, "0"):
        return 0.0
    found = _DURATION.fullmatch(str(duration).lower())
    if not found:
        raise ValueError(f'"{duration}" is no length of time such as 30min, 1h, 7d or 2w')
    return float(found[1]) * _SECONDS_PER_UNIT[found[2]]


def _checked_duration(duration: str) -> str:
    seconds(duration)
    return duration


def ascending(windows: tuple[str, ...]) -> tuple[str, ...]:
    """Check a list of windows, and sort it by length."""
    lengths = {seconds(window): window for window in windows}
    if not lengths or 0 in lengths:
        raise ValueError("give one or more lengths of time, such as 1d,7d")
    return tuple(lengths[length] for length in sorted(lengths))


def whole_days(windows: tuple[str, ...]) -> tuple[str, ...]:
    """As `ascending`, for windows over daily counts."""
    if any(seconds(window) % _SECONDS_PER_UNIT["d"] for window in windows):
        raise ValueError("counterparties are counted by day, so give whole days, such as 7d,28d")
    return ascending(windows)


Duration = Annotated[str, AfterValidator(_checked_duration)]
