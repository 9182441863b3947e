"""Cells as text, numbers or dates."""

import re
from contextlib import suppress
from decimal import Decimal
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from fl_app.config.settings import Reading
from fl_app.data.engine import cursor
from fl_app.errors import UserError

MARKER = r"(?i:n/?a|n\.a\.|na[nt]|null|none|missing|<na>|\\n|[?.–—-]+|[+-]?inf(?:inity)?"
MARKER += r"|#n/a|#div/0!|#value!|#num!|#ref!|#name\?)"
LARGEST_EXACT = 2**53
GLANCE = 20  # cells that are tried first, which rules most columns out at no cost

GAPS = " \u00a0\u202f\u2009'’"
UNSIGNED = {
    mark: rf"(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:(?:[{group}][0-9]{{2}})+[{group}][0-9]{{3}}"
    rf"|(?:[{group}{GAPS}][0-9]{{3}})+))(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    for mark, group in (".,", ",.")
}
UNIT = rf"[{GAPS}]?(?:R\$|US\$|[$€£¥₹%]|EUR|USD|GBP|CHF)[{GAPS}]?"
NUMBER = {
    mark: rf"(?:[+−-]?(?:{UNIT})?|{UNIT}[−-]){digits}(?:{UNIT})?|\((?:{UNIT})?{digits}\)"
    # A dash for no cents, as in 12,- and the minus that SAP puts last.
    rf"|(?:{UNIT})?-?[0-9][0-9{'.,'.replace(mark, '')}{GAPS}]*[{mark}](?:[–-]+|[0-9]+-)(?:{UNIT})?"
    for mark, digits in UNSIGNED.items()
}

WEEKDAY = r"(?:(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
PART = rf"(\d{{1,4}}|(?i:{MONTH}))"
PART += r"(?i:st|nd|rd|th|r?uary|ch|il|e|y|ust|t|t?ember|ober)?[-/., ]+"
DATE = WEEKDAY + PART + PART + r"(\d{1,4})(?:[T,: ]+(\d.*))?"
# Other spellings of dates, and how each is put into one that DATE matches.
OTHER_DATES = {
    r"((?:19|20)\d\d)[-/](0[1-9]|1[0-2])": r"\1-\2-01",
    rf"((?i:{MONTH})[A-Za-z]*)[ -]((?:19|20)\d\d)": r"1 \1 \2",
    r"(\d{4})(\d\d)(\d\d)[T ](\d\d):?(\d\d):?(\d\d.*)": r"\1-\2-\3 \4:\5:\6",
    r"(\d\d)([A-Za-z]{3})(\d{4}(?:[: ]\d.*)?)": r"\1 \2 \3",
    r"[A-Za-z]{3} ([A-Za-z]{3} +\d\d?) (\d\d:.*) (\d{4})": r"\1 \3 \2",
    r"(\d{4})[年년] ?(\d\d?)[月월] ?(\d\d?)[日일](.*)": r"\1-\2-\3\4",
}
ANY_DATE = "|".join([DATE, *OTHER_DATES])
CLOCK = r"(?:(\d+) days?,? )?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?: ?(?i:([ap])m))?"
VERSION_OR_SCORES = r"\d\.\d\d?\.\d\d?|\d\d?\D\d+\D\d|\d\d? \d+ \d\d"
# Drops a zone's name, digits beyond microseconds, and the space before an offset, AM or PM.
CLOCK_EXTRAS = r" ?(?:Z|UTC|GMT)$| ([+-]|(?i:[ap]m))|(\.\d{6})\d+"
CLOCKS = ["", "%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%H:%M:%S,%f", "%I:%M%p", "%I:%M:%S%p"]
CLOCKS += ["%H:%M:%S%z", "%H:%M%z", "%H:%M:%S.%f%z", "%I:%M:%S.%f%p", "%I.%M.%S.%f%p"]

# A column's values under each convention that fits all of it: a decimal mark, or whether the day
# comes first. The key is None where the convention makes no difference.
Convention = str | bool | None
Readings = dict[Convention, np.ndarray | pd.api.extensions.ExtensionArray]


def texts(column: pd.Series) -> pd.Series:
    """The cells as text, with NA for the blank ones."""
    return pd.Series(as_text(_cells(column)), index=column.index, name=column.name, copy=False)


def as_text(cells: pa.Array) -> pd.api.extensions.ExtensionArray:
    """Arrow strings as the values of a `str` column."""
    return pd.arrays.ArrowStringArray(cells, dtype=pd.StringDtype("pyarrow", np.nan))


def without_blanks(cells: pa.Array) -> pa.Array:
    blank = pc.or_(pc.utf8_is_space(cells), pc.invert(pc.binary_length(cells).cast("bool")))
    return pc.if_else(blank, None, cells) if pc.any(blank).as_py() else cells


def _cells(column: pd.Series) -> pa.Array:
    if types.is_float_dtype(column):
        column = column.astype("str").str.removesuffix(".0")
    elif not isinstance(column.dtype, pd.StringDtype):
        spelled = map(_text, column.astype(object))
        column = pd.Series(spelled, index=column.index, dtype="str").mask(column.isna().to_numpy())
    return without_blanks(pa.array(column.array, pa.large_string()))


def _text(cell: object) -> str:
    if types.is_bool(cell):
        return str(cell).lower()
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return str(cell).removesuffix(".0") if types.is_float(cell) else str(cell)


def typed(frame: pd.DataFrame, reading: Reading) -> pd.DataFrame:
    """The frame with each column as float64, naive datetime64 or trimmed text."""
    columns = [(column, _readings(column, reading)) for _, column in frame.items()]
    told: set[Convention] = {reading.decimal, reading.dayfirst}
    shown = {key for _, readings in columns if len(readings) == 1 for key in readings}
    settled = [_settle(column, readings, told, shown) for column, readings in columns]
    result = pd.DataFrame(dict(enumerate(settled)), index=frame.index, copy=False)
    return result.set_axis(frame.columns, axis=1)


def typed_among_text(cells: pd.Series, reading: Reading) -> pd.Series:
    """The numbers, or the dates, in a text column, so that a stray word spoils only its cell."""
    arrow = _cells(cells)
    patterns = "|".join(NUMBER.values()), ANY_DATE, CLOCK
    kinds = [_mask(_match(arrow, pattern)) for pattern in patterns]
    found = cells[max(kinds, key=np.sum)]
    try:
        found = typed(found.to_frame(), reading).iloc[:, 0]
    except UserError:
        if 2 * len(found) > len(cells):
            raise
    return found if found.dtype.kind in "fM" else pd.Series(dtype=float)


def _readings(column: pd.Series, reading: Reading) -> Readings:
    if column.dtype.kind == "M":
        return {None: pd.to_datetime(column, utc=True).to_numpy("datetime64[us]")}
    if column.dtype.kind in "fiu":
        numbers = column.to_numpy("float64", na_value=np.nan)
        if column.dtype.kind == "f" or not (abs(numbers) >= LARGEST_EXACT).any():
            return {None: _finite(numbers)}
    cells = pc.utf8_trim_whitespace(_cells(column))
    if cells.null_count == len(cells):
        return {None: np.full(len(cells), np.nan)}
    if column.dtype == object:
        # A spreadsheet's own numbers are not subject to the decimal mark of the text among them.
        native = np.array(
            [c if isinstance(c, float | Decimal) else None for c in column], "float64"
        )
        if (known := ~np.isnan(native)).any():
            found = _numbers(pc.if_else(known, "0", cells))
            merged: Readings = {key: np.where(known, _finite(native), found[key]) for key in found}
            return merged or {None: as_text(cells)}
    parsed = _numbers(cells) or _dates(cells, column.name, reading) or _hours(cells)
    return parsed or {None: as_text(cells)}


def _numbers(cells: pa.Array) -> Readings:
    found: Readings = {}
    if _glance_fits(cells, r"[-+.eE0-9]+"):
        with suppress(pa.ArrowInvalid):
            found["."] = _floats(cells)
    if found and not _any(pc.match_substring(cells, ".")):
        found = {None: found["."]}
    else:
        for mark in NUMBER.keys() - found.keys():
            if _fits(cells, NUMBER[mark]):
                found[mark] = _spelled_numbers(_unmarked(cells), mark)
    found = _distinct(found)
    for values in found.values():
        if np.isnan(values).all() or (None in found and _are_ids(cells, values)):
            return {}
    return found


def _are_ids(cells: pa.Array, values: np.ndarray) -> bool:
    padded = cells.filter(pc.starts_with(cells, "0"))
    long = cells.filter(abs(values) >= LARGEST_EXACT)
    return _any(_match(padded, r"0\d[\d ]*")) or _any(_match(long, r"[+-]?[\d ]+"))


def _spelled_numbers(cells: pa.Array, mark: str) -> np.ndarray:
    digits = pc.replace_substring_regex(cells, rf"EUR|[^\deE+{mark}-]", "")
    if _any(pc.ends_with(digits, "-")):
        digits = pc.replace_substring_regex(digits, rf"[{mark}]-+$", "")
        digits = pc.replace_substring_regex(digits, r"^-?(.*)-$", r"-\1")
    values = _floats(pc.replace_substring(digits, ",", "."))
    values = np.where(_mask(pc.match_substring_regex(cells, "[(−]")), -values, values)
    return np.where(_mask(pc.ends_with(cells, "%")), values / 100, values)


def _hours(cells: pa.Array) -> Readings:
    """Times of day and durations."""
    if not _fits(cells, CLOCK):
        return {}
    clocks = _unmarked(cells)
    days, hours, minutes, seconds = (
        _floats(pc.replace_substring_regex(clocks, f"^{CLOCK}$", rf"0\{part}")) for part in "1234"
    )
    morning, evening = (_mask(pc.ends_with(clocks, end, ignore_case=True)) for end in ("am", "pm"))
    hours = np.where(morning | evening, hours % 12 + 12 * evening, hours)
    return {None: 24 * days + hours + minutes / 60 + seconds / 3600}


def _dates(cells: pa.Array, name: object, reading: Reading) -> Readings:
    if not _fits(cells, ANY_DATE):
        return {}
    if _any(_match(cells, "|".join(OTHER_DATES))):
        for other, usual in OTHER_DATES.items():
            cells = pc.replace_substring_regex(cells, f"^{other}$", usual)
    if _fits(cells, VERSION_OR_SCORES):
        return {}
    spaced = pc.replace_substring_regex(_unmarked(cells), f"^{DATE}$", r"\1 \2 \3 \4")
    spaced = pc.replace_substring_regex(spaced, CLOCK_EXTRAS, r"\1\2")
    if not _any(pc.match_substring_regex(spaced, r"^\d\d? \d")):
        parsed: Readings = {None: _parse_dates(spaced, "%d %m")}
    else:
        parsed = {True: _parse_dates(spaced, "%d %m"), False: _parse_dates(spaced, "%m %d")}
    unread = {key: np.isnat(dates) & _mask(spaced.is_valid()) for key, dates in parsed.items()}
    # A few impossible dates, such as 0000-00-00, are blanks.
    impossible = np.all(list(unread.values()), axis=0)
    if 2 * impossible.sum() >= len(spaced) - spaced.null_count:
        return {}
    unread = {key: cells_unread & ~impossible for key, cells_unread in unread.items()}
    found = _distinct({key: dates for key, dates in parsed.items() if not unread[key].any()})
    if not found or (reading.dayfirst in unread and unread[reading.dayfirst].any()):
        dayfirst = reading.dayfirst is not False
        raise UserError(
            f'"{cells[unread[dayfirst].argmax()]}" in column "{name}" is no date with '
            f"data.dayfirst={str(dayfirst).lower()}; give every date and the setting one order"
        )
    return found


def _parse_dates(cells: pa.Array, order: str) -> np.ndarray:
    starts = [order, "%d %b", "%b %d"]
    days = [f"{start} {year}" for start, year in product(starts, ["%y", "%Y"])]
    days = [*days[:2], "%Y %m %d", *days[2:], "%Y %b %d"]
    formats = [f"{day} {clock}" for day, clock in product(days, CLOCKS)]
    with cursor() as database:
        parse = f"try_strptime(cell, {formats})::TIMESTAMP"
        dates = database.from_arrow(pa.table({"cell": cells})).select(parse).to_arrow_table()[0]
    values = dates.to_numpy()
    # %Y also takes the two digits of a day, as the year 13.
    return np.where(values >= np.datetime64("1000"), values, np.datetime64("NaT", "us"))


def _settle(
    column: pd.Series, readings: Readings, told: set[Convention], shown: set[Convention]
) -> np.ndarray | pd.api.extensions.ExtensionArray:
    for evidence in (readings.keys(), told, shown):
        if len(backed := readings.keys() & evidence) == 1:
            return readings[backed.pop()]
    cells = pc.utf8_trim_whitespace(_cells(column))
    first, second = readings.values()
    cell = cells[(pd.notna(first) & (first != second)).argmax()].as_py()
    # 93.994 is a plain number, but whoever writes 950 and 1.200 may well mean 1200.
    grouped = _any(_match(cells, r"-?[1-9]\d*")) and _any(_match(cells, r".*\.\d\d0"))
    if "." in readings and "." in cell and not grouped:
        return readings["."]
    if True in readings and re.match(r"\d+\.\d+\.", cell):  # those who write dots put the day first
        return readings[True]
    choice = "data.decimal=, or data.decimal=."
    if True in readings:
        choice = "data.dayfirst=true or data.dayfirst=false"
    raise UserError(f'"{cell}" in column "{column.name}" can be read in two ways, so set {choice}')


def _distinct(found: Readings) -> Readings:
    values = list(found.values())
    same = len(values) == 2 and np.array_equal(values[0], values[1], equal_nan=True)
    return {None: values[0]} if same else found


def _glance_fits(cells: pa.Array, pattern: str) -> bool:
    return all(re.fullmatch(pattern, cell) for cell in cells[:GLANCE].to_pylist() if cell)


def _fits(cells: pa.Array, pattern: str) -> bool:
    """Whether some cells match the pattern and the rest mark missing values."""
    either = f"{pattern}|{MARKER}"
    return (
        _glance_fits(cells, either)
        and pc.all(_match(cells, either)).as_py()
        and _any(pc.match_substring_regex(cells, r"\d"))
    )


def _unmarked(cells: pa.Array) -> pa.Array:
    return pc.if_else(_match(cells, MARKER), None, cells)


def _match(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def _any(flags: pa.Array) -> bool:
    return bool(pc.any(flags).as_py())


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def _floats(cells: pa.Array) -> np.ndarray:
    return _finite(cells.cast("float64").to_numpy(zero_copy_only=False))


def _finite(numbers: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(numbers), np.nan, numbers)
