"""Cells as text, numbers or dates."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from fl_app.data.engine import cursor
from fl_app.errors import UserError
from fl_app.settings import Reading

MARKERS = [
    *("na", "n/a", "n.a.", "nan", "nat", "null", "none", "nil", "missing", "<na>", "(null)", r"\n"),
    *("?", "-", "--", "–", "—", ".", "#n/a", "#div/0!", "#value!", "#num!", "#ref!"),
    *("inf", "-inf", "+inf", "infinity", "-infinity"),
]
LARGEST_EXACT = 2**53
GLANCE = 50  # cells that are tried first, so that most columns are ruled out cheaply

SPACES = " \u00a0\u202f\u2009"
CURRENCY = f"[{SPACES}]*(?:R\\$|US\\$|[$€£¥₹]|EUR|USD|GBP|CHF)[{SPACES}]*"
NUMBER = {
    mark: rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:(?:[{group}]\d\d)*[{group}]\d{{3}}"
    rf"|(?:[{group}{SPACES}'’]\d{{3}})+))(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    for mark, group in (".,", ",.")
}

DATE_SHAPE = r"(?:[A-Za-z]+,? ){0,2}\d{1,4}[-/., ]+\w+[-/., :]+\d.*|\d{4}-\d\d"
YEAR_FIRST = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"]
NAMED = ["%d N Y", "%d-N-Y", "N %d, Y", "N %d Y", "%a, %d N Y", "%A, N %d, Y", "%A, %d N Y"]
CLOCKS = [
    *("", " %H:%M:%S", " %H:%M", " %H:%M:%S.%n", " %H:%M:%S,%g", " %I:%M %p", " %I:%M:%S %p"),
    *(" %H:%M:%S%z", " %H:%M%z", " %H:%M:%S.%n%z"),
]

# A column's values under each convention (a decimal mark, or day first or not) that fits it.
Readings = dict[Any, pd.Series]


def texts(column: pd.Series) -> pd.Series:
    """The cells as text, with NA for the blank ones."""
    if column.dtype == object or isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object).map(_text, na_action="ignore")
    elif types.is_bool_dtype(column):
        column = column.astype("str").str.lower()
    elif types.is_float_dtype(column):
        column = column.astype("str").str.removesuffix(".0")
    column = column.astype("str")
    blank = column.str.isspace() | (column == "")
    return column.mask(blank) if blank.any() else column


def _text(cell: object) -> str:
    if isinstance(cell, bool | np.bool_):
        return str(cell).lower()
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return str(cell).removesuffix(".0") if types.is_float(cell) else str(cell)


def typed(frame: pd.DataFrame, reading: Reading) -> pd.DataFrame:
    """The frame with each column as float64, naive datetime64 or trimmed text."""
    columns = [_readings(column.reset_index(drop=True), reading) for _, column in frame.items()]
    evidence = {next(iter(readings)) for readings in columns if len(readings) == 1}
    settled = [
        _settle(readings, evidence, frame.iloc[:, place])
        if len(readings) > 1
        else [*readings.values()][0]
        for place, readings in enumerate(columns)
    ]
    result = pd.DataFrame(dict(enumerate(settled)), index=range(len(frame)), copy=False)
    return result.set_axis(frame.columns, axis=1).set_axis(frame.index)


def _readings(column: pd.Series, reading: Reading) -> Readings:
    if types.is_datetime64_any_dtype(column):
        return {None: pd.to_datetime(column, utc=True).dt.tz_localize(None).dt.as_unit("us")}
    if types.is_any_real_numeric_dtype(column):
        numbers = column.astype("float64")
        if types.is_float_dtype(column) or not (numbers.abs() >= LARGEST_EXACT).any():
            return {None: numbers.where(np.isfinite(numbers))}
    cells = texts(column).str.strip()
    filled = cells.dropna()
    if filled.empty:
        return {None: pd.Series(np.nan, index=column.index)}
    # A spreadsheet's real numbers are not subject to the decimal mark of the text beside them.
    native = column[column.map(types.is_float)].dropna() if column.dtype == object else column[:0]
    if len(native):
        filled = filled.drop(native.index)
    for parse in (_numbers,) if len(native) else (_numbers, _dates):
        glance = _unmarked(filled[:GLANCE])
        if len(glance) and not _looks_like(parse, glance):
            continue
        known = _unmarked(filled)
        if (len(known) or len(native)) and (found := parse(known, reading)):
            if len(native):
                found = {k: pd.concat([v, native.astype("float64")]) for k, v in found.items()}
            return {key: values.reindex(column.index) for key, values in found.items()}
    return {None: cells}


def _looks_like(parse: Any, cells: pd.Series) -> bool:
    return bool(cells.str.contains(r"\d").all())


def _unmarked(cells: pd.Series) -> pd.Series:
    marked = cells.str.lower().isin(MARKERS)
    return cells[~marked] if marked.any() else cells


def _all_match(cells: pd.Series, pattern: str) -> bool:
    return all(part.str.fullmatch(f"(?:{pattern})").all() for part in (cells[:GLANCE], cells))


def _numbers(cells: pd.Series, reading: Reading) -> Readings:
    marks = [reading.decimal] if reading.decimal else [".", ","]
    found = {}
    for mark in marks:
        if _all_match(cells, NUMBER[mark]):
            plain = cells.str.replace(rf"[^\deE+{mark}-]", "", regex=True).str.replace(",", ".")
            found[mark] = plain.astype("float64[pyarrow]").astype("float64")
    if found and cells.str.fullmatch(r"0\d+|[+-]?\d{16,}").any():
        return {}
    return _merged(found)


def _dates(cells: pd.Series, reading: Reading) -> Readings:
    if not _all_match(cells, DATE_SHAPE):
        return {}
    import pyarrow as pa

    found = {}
    plain = cells.str.replace(r"(\d)T(\d)", r"\1 \2", regex=True).str.replace(
        "Z$", "+00", regex=True
    )
    for dayfirst in (True, False) if reading.dayfirst is None else (reading.dayfirst,):
        order = "%d/%m/Y" if dayfirst else "%m/%d/Y"
        days = [order.replace("/", s) for s in "/.-"] + [
            d.replace("N", m) for d in NAMED for m in ("%b", "%B")
        ]
        days = YEAR_FIRST + [d.replace("Y", y) for d in days for y in ("%y", "%Y")]
        formats = [d + c for d in days for c in CLOCKS]
        table = cursor().from_arrow(pa.table({"cell": plain}))
        dates = (
            table.select(f"try_strptime(cell, {formats})::TIMESTAMP")
            .to_arrow_table()[0]
            .to_pandas()
        )
        if dates.notna().all():
            found[dayfirst] = dates.set_axis(cells.index)
    return _merged(found)


def _merged(found: Readings) -> Readings:
    values = list(found.values())
    return {None: values[0]} if len(values) == 2 and values[0].equals(values[1]) else found


def _settle(readings: Readings, evidence: set[Any], column: pd.Series) -> pd.Series:
    if len(backed := evidence & readings.keys()) == 1:
        return readings[backed.pop()]
    first, second = readings.values()
    cell = str(column.iloc[(first.notna() & (first != second)).argmax()])
    if "." in readings and "." in cell:
        return first
    choice = (
        "data.decimal=, or data.decimal=." if "." in readings else "data.dayfirst=true or false"
    )
    raise UserError(f'"{cell}" in column "{column.name}" can be read in two ways; set {choice}')
