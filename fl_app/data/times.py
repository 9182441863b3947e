"""Times that are not plainly dates: in two columns, as digits alone, or with two-digit years."""

import re
from collections.abc import Iterable
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from fl_app.config.column_contract import LAST_YEAR
from fl_app.data.columns import column_key
from fl_app.data.values import SECONDS_A_DAY, text_of, texts

_TIME_OF_DAY = r"(?i)\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)?"
_ADDED_MIDNIGHT = re.compile(r"[ T]0?0:00(:00(\.0+)?)?$")
_SIX_DIGITS = re.compile(r"([0-9]{1,2})([0-9]{2})([0-9]{2})")  # a spreadsheet drops the first zero
_NO_DAYS = "0 days "  # of a clock that was saved as a duration
_SAMPLE_ROWS = 1000
_YEARS = range(1900, 2100)  # beyond them a date is a placeholder, and digits are no time


def date_and_clock(name: str, columns: Iterable[str]) -> list[str]:
    """The two of the columns that a name such as `date,clock` lists, or else none."""
    if "," not in name:
        return []
    by_key = {column_key(column): column for column in columns}
    parts = [by_key[key] for key in map(column_key, name.split(",")) if key in by_key]
    return parts if len(parts) == name.count(",") + 1 == 2 else []


def joined_times(days: Iterable[Any], clocks: Iterable[Any]) -> np.ndarray:
    """(N,) texts that are each a date with its time of day, or None where either is blank."""
    return np.array(list(map(_joined_time, map(text_of, days), map(text_of, clocks))), object)


def _joined_time(day: str | None, clock: str | None) -> str | None:
    if not (day and clock):
        return None
    clock = clock.strip().removeprefix(_NO_DAYS)
    if ":" not in clock:
        digits = _SIX_DIGITS.fullmatch(clock)
        if digits:
            clock = ":".join(digits.groups())
        elif clock.isdigit():  # 452 may be 4:52 or 0:04:52, so it is made unreadable
            clock += "?"
    return f"{_ADDED_MIDNIGHT.sub('', day.strip())} {clock}"


def clock_column(frame: pd.DataFrame) -> str | None:
    """The first column that holds times of day."""
    for name, cells in frame[:_SAMPLE_ROWS].items():
        if cells.dtype.kind == "O" and texts(cells).str.fullmatch(_TIME_OF_DAY).mean() > 0.9:
            return name
    return None


def stamp_days(numbers: np.ndarray) -> np.ndarray:
    """(N,) days since 1970 for numbers such as 20240301045240 or 202403010452, and else NaN."""
    stamps = np.where(numbers < 1e12, 100 * numbers, numbers)
    is_stamp = (stamps >= _YEARS.start * 1e10) & (stamps < _YEARS.stop * 1e10) & (stamps % 1 == 0)
    rest, pairs = np.where(is_stamp, stamps, 0).astype(np.int64), []
    for _ in range(5):
        rest, pair = np.divmod(rest, 100)
        pairs.append(pair)
    second, minute, hour, day, month = pairs
    months = (12 * (rest - 1970) + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    is_stamp &= (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    is_stamp &= (hour < 24) & (minute < 60) & (second < 60)
    seconds = SECONDS_A_DAY * days.astype(np.int64) + 3600 * hour + 60 * minute + second
    return np.where(is_stamp, seconds / SECONDS_A_DAY, np.nan)


def last_year(spelled: pd.Series, days: np.ndarray) -> int:
    """The last of the hundred years in which a column's two-digit years are to lie.

    `days` (N,) are its dates as read up to `LAST_YEAR`, by which a birth in 55 lies in the future.
    The future years are cut at their widest gap, and those beyond it go back a century.
    """
    years = days.astype("datetime64[D]").astype("datetime64[Y]").astype(int) + 1970
    today = date.today().year
    future = np.flatnonzero((years > today) & (years <= LAST_YEAR))
    cells = zip(future, spelled.iloc[future], strict=True)
    short = np.array([place for place, cell in cells if str(years[place]) not in str(cell)], int)
    steps = np.unique([today, *years[short], LAST_YEAR + 1])
    years[short] -= 100 * (years[short] > steps[np.diff(steps).argmax()])
    years = years[(years >= _YEARS.start) & (years < _YEARS.stop)]
    if not len(years):
        return LAST_YEAR
    first, last = int(years.min()), int(years.max())
    around_them = round((first + last) // 2 + 50, -1)
    return max(last, min(around_them, first + 99))
