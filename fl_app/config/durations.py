"""Lengths of time as users write them, such as `7d`."""

import re
from typing import Annotated

from pydantic import AfterValidator

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"(\d{1,6}(?:\.\d+)?) ?(s|min|m|h|d|w)")


def seconds(duration: str | None) -> float:
    """The length of a duration. None is no time at all."""
    if duration in (None, "0"):
        return 0.0
    found = _DURATION.fullmatch(str(duration).lower())
    if not found:
        raise ValueError(f'"{duration}" is no length of time such as 30min, 1h, 7d or 2w')
    return float(found[1]) * _SECONDS[found[2]]


def _checked(duration: str) -> str:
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
    if any(seconds(window) % _SECONDS["d"] for window in windows):
        raise ValueError("counterparties are counted by day, so give whole days, such as 7d,28d")
    return ascending(windows)


Duration = Annotated[str, AfterValidator(_checked)]
