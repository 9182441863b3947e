"""What one cell's text can mean. Babel reads the numbers and dateutil the dates.

A number or a date has two readings, one for each convention, and NaN where it has none.
"""

import math
import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from decimal import MAX_PREC, Context, Decimal, localcontext
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from babel.numbers import NumberFormatError, parse_decimal
from dateutil import parser
from pandas.api import types

from fl_app.config.column_contract import LAST_YEAR

Readings = tuple[float, float]
UNREADABLE: Readings = (math.nan, math.nan)
SECONDS_A_DAY = 86_400

# For the decimal point and the decimal comma. India writes 12,34,567.
_LOCALES = ("en", "en_IN"), ("de",)
CURRENCY = r"(?:R\$|US\$|[$€£¥₹]|EUR|USD|GBP|CHF)"
_AMOUNT = re.compile(
    rf"""(?x)
    (?![-−]{{2}}) (?P<sign>[-−+(])? \s? (?:{CURRENCY} \s*)? (?P<late_sign>[-−(])?
    (?P<digits>[.,]?[0-9](?:[0-9.,'’\s]*[0-9])?) (?:[eE](?P<exponent>[-+]?[0-9]+))?
    (?:[.,][-–]* | (?P<last_sign>-))?  # 12,- has no cents, and SAP writes -12,50 as 12,50-
    \s? (?:{CURRENCY} | (?P<percent>%))? (?P<bracket>\))?
    """
)
_THOUSANDS_GAP = re.compile(
    r"['’\s](?=[0-9]{3}(?![0-9]))"
)  # between thousands, in either convention
_ALL_ONES = str.maketrans("23456789", "1" * 8)

_CLOCK = re.compile(
    r"(?i)(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?(?:([ap])m)?"
)
# dateutil makes a date of nearly anything, so it is shown only what has a year and a month.
_DATE_LIKE = re.compile(
    r"""(?x)
    (?!\d\d?\D\d+\D\d$ | \d\d?\ \d+\ \d\d$)  # versions and scores
    (?: [A-Za-z]{3,9},?\ )?
    (?: \w{1,9}[-/.,\ ]+\w{1,9}[-/.,\ ]+\d | \d{4}[-/]\d\d$ | [A-Za-z]{3,9}[\ -]\d{4}$
      | \d{8}[T\ ]\d | \d\d[A-Za-z]{3}(?:\d{4}|\d\d\b) )
    """
)
_ISO_MOMENT = re.compile(
    r"(?a)[1-9]\d{3}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+]\d\d:\d\d)?"
)
_DAY_AND_MONTH = re.compile(r"(?:[A-Za-z]{3,9},? )?(\d\d?)[-/. ]+\d")
# Patterns that Arrow knows too, and what dateutil can read in their place.
RESPELLINGS = {
    r"^(\d{8}T\d\d)(\d\d)(\d\d)": r"\1:\2:\3",
    # Times with dots, as Oracle, Db2 and Nordic spreadsheets write them.
    r"^(?:(\d\S{7,}) |(\d{4}-\d\d-\d\d)-)(\d\d?)\.(\d\d)\.(\d\d)\b": r"\1\2 \3:\4:\5",
    r"^(\d\S{7,} \d\d?)\.(\d\d)$": r"\1:\2",
    r"^(\d{4})[年년] ?(\d\d?)[月월] ?(\d\d?)[日일]": r"\1-\2-\3",
}
# dateutil would take GMT+2 for two hours behind, and fails on +0000 UTC and 31JAN2024:14:05.
_CONFUSES_DATEUTIL = re.compile(
    r"(?:GMT|UTC)(?=[-+])|(?<= [-+]\d{4}) [A-Z]{3,4}$|^(\d\d/?[A-Za-z]{3}/?\d+):"
)
_ZONE_HOURS = {
    **{"WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3},
    **{"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
    **{"HKT": 8, "SGT": 8, "JST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# From 1985 to 2128 in seconds, milli-, micro- and nanoseconds, but for .NET's ticks near 6.4e17.
_UNIX_RANGES = np.array([5e8, 5e9, 5e11, 5e12, 5e14, 5e15, 7e17, 5e18])
_UNIX_UNITS = np.array([np.nan, 1, np.nan, 1e3, np.nan, 1e6, np.nan, 1e9, np.nan])
_NO_YEAR = datetime(1, 1, 1)
_MAX_LENGTH = 64  # characters of a number or a date


def texts(column: pd.Series) -> pd.Series:
    """The cells as text, with NA for the blank ones."""
    return pd.Series(as_text(arrow_texts(column)), index=column.index, name=column.name, copy=False)


def arrow_texts(column: pd.Series) -> pa.Array:
    """The cells as Arrow strings, with null for the blank ones."""
    if types.is_float_dtype(column):
        column = column.astype("str").str.removesuffix(".0")
    elif not isinstance(column.dtype, pd.StringDtype):
        column = pd.Series(map(text_of, column.astype(object)), dtype="str")
    cells = pa.array(column.array, pa.large_string())
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    blank = pc.or_(pc.utf8_is_space(cells), pc.invert(pc.binary_length(cells).cast("bool")))
    return pc.if_else(blank, None, cells) if pc.any(blank).as_py() else cells


def text_of(cell: Any) -> str | None:
    """One cell as a CSV file would spell it, or None for a blank."""
    if isinstance(cell, str):
        return whole_characters(cell)
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return None
    if types.is_bool(cell):
        return str(cell).lower()
    if types.is_float(cell):
        return None if math.isnan(cell) else str(cell).removesuffix(".0")
    if isinstance(cell, Decimal):  # databases export 7 as 7.0000000000
        return f"{cell.normalize(Context(MAX_PREC)):f}" if abs(cell.adjusted()) < 99 else str(cell)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, datetime) and cell.time() == time() and not cell.tzinfo:
        return cell.date().isoformat()
    if isinstance(cell, list | tuple | np.ndarray):
        return f"[{', '.join(map(_item_text, cell))}]"
    return str(cell)


def _item_text(item: Any) -> str:
    """As Python prints it in a list, whether it comes from there, from NumPy or from Arrow."""
    if isinstance(item, str):
        return repr(str(item))
    return str(item) if types.is_bool(item) else str(text_of(item))


def whole_characters(text: str) -> str:
    """With `?` for half an emoji, in which a text that was cut short may end."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def as_text(cells: pa.Array) -> pd.api.extensions.ExtensionArray:
    """Arrow strings as the values of a `str` column."""
    return pd.arrays.ArrowStringArray(cells, dtype=pd.StringDtype("pyarrow", np.nan))


def parse_number(text: str) -> Readings:
    """The value with a decimal point, and with a decimal comma."""
    found = len(text) <= _MAX_LENGTH and _AMOUNT.fullmatch(unicodedata.normalize("NFKC", text))
    if not found or ("(" in text) != bool(found["bracket"]):
        return UNREADABLE
    negative = found["sign"] not in (None, "+") or found["late_sign"] or found["last_sign"]
    digits = ("-" if negative else "") + re.sub("[^0-9]", "", found["digits"])
    exponent = int(found["exponent"] or 0) - (2 if found["percent"] else 0)
    shape = found["digits"].translate(_ALL_ONES)
    is_mantissa = found["exponent"] and not shape.isdigit()  # its mark is not for thousands
    readings = list(UNREADABLE)
    for convention, decimals in _decimals(shape).items():
        value = float(f"{digits}e{exponent - decimals}")
        if math.isfinite(value) and (decimals or not is_mantissa):
            readings[convention] = value
    return readings[0], readings[1]


@lru_cache(maxsize=4096)
def _decimals(shape: str) -> dict[int, int]:
    """For each convention that a number such as 1,111.11 fits, how many decimals it has in it.

    Babel's check of the thousands is slow, so it sees each shape once and not each number.
    """
    decimals = {}
    for convention, locales in enumerate(_LOCALES):
        for locale in locales:
            with suppress(NumberFormatError), localcontext(prec=_MAX_LENGTH):
                number = parse_decimal(_THOUSANDS_GAP.sub("", shape), locale, strict=True)
                decimals[convention] = -int(number.as_tuple().exponent)
    return decimals


def unix_units(numbers: np.ndarray) -> np.ndarray:
    """For each number that is a Unix time, how many of its units make a second; else NaN."""
    return _UNIX_UNITS[_UNIX_RANGES.searchsorted(numbers)]


def parse_hours(text: str) -> float:
    """A time of day or a duration in hours, or NaN."""
    found = _CLOCK.fullmatch(text) if len(text) <= _MAX_LENGTH else None
    if not found:
        return math.nan
    days, hours, minutes, seconds = (float(part or 0) for part in found.groups()[:4])
    if found[5]:
        hours = hours % 12 + (12 if found[5] in "pP" else 0)
    return 24 * days + hours + minutes / 60 + seconds / 3600


def looks_like_date(text: str) -> bool:
    """Whether a text has the form of a date, if perhaps of an impossible one."""
    return len(text) <= _MAX_LENGTH and bool(_DATE_LIKE.match(text))


def parse_date(text: str, last_year: int = LAST_YEAR) -> Readings:
    """The days since 1970 in UTC with the month first, and with the day first.

    A two-digit year lies in the hundred years up to `last_year`.
    """
    if _ISO_MOMENT.fullmatch(text):  # as requests have it; dateutil takes thirty times as long
        with suppress(ValueError):
            days = _days(datetime.fromisoformat(text))
            return days, days
    if text[:1].isdigit():
        for pattern, usual in RESPELLINGS.items():
            text = re.sub(pattern, usual, text)
    if not looks_like_date(text):
        return UNREADABLE
    start = _DAY_AND_MONTH.match(text)
    try:
        moment = _parser(last_year).parse(
            _CONFUSES_DATEUTIL.sub(r"\1 ", text),
            default=_NO_YEAR,
            dayfirst=bool(start),
            tzinfos=_zone,
        )
        days = _days(moment)
    except (ValueError, ArithmeticError):
        return UNREADABLE
    if moment.year < 1000:
        return UNREADABLE
    if not start:
        return days, days
    # dateutil swaps the parts of a date that is impossible as asked for, so see what it took.
    if int(start[1]) != moment.day:
        return (days, math.nan) if int(start[1]) == moment.month else UNREADABLE
    if moment.day > 12:
        return math.nan, days
    return _days(moment.replace(month=moment.day, day=moment.month)), days


def _days(moment: datetime) -> float:
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) / timedelta(days=1)


def _zone(name: str | None, offset: int | None) -> int | None:
    """The seconds ahead of UTC. A name such as IST, which several zones share, is refused."""
    if offset is not None or name is None:
        return offset
    if name not in _ZONE_HOURS:
        raise ValueError(name)
    return 3600 * _ZONE_HOURS[name]


class _FixedCentury(parser.parserinfo):
    """dateutil would read a two-digit year differently as the years go by."""

    def __init__(self, last_year: int) -> None:
        super().__init__()
        self._last_year = last_year

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        if year >= 100 or century_specified:
            return year
        return self._last_year - (self._last_year - year) % 100


@lru_cache(maxsize=64)
def _parser(last_year: int) -> parser.parser:
    return parser.parser(_FixedCentury(last_year))
