"""What a number or a date is written with, beside its value: a currency, a percent sign, an offset.

A contract keeps the marks of its training cells. A cell with another mark is still read, but it is
probably in a unit or a time zone that the model does not know.
"""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime, time
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from fl_app.config.column_contract import Contract
from fl_app.data.records import Cells
from fl_app.data.values import CURRENCY, arrow_texts

PLAIN, PERCENT = "plain", "%"
DAY, CLOCK, OFFSET = "day", "clock", "offset"
_DESCRIPTIONS = {
    PLAIN: "no percent sign",
    PERCENT: "a percent sign",
    DAY: "no time of day",
    CLOCK: "a time of day without an offset",
    OFFSET: "an offset or a time zone",
}
_SIGN_OF = {"US$": "$", "USD": "$", "EUR": "€", "GBP": "£"}
# Python and Arrow both know these patterns.
_NUMBER_MARK = re.compile(rf"(?P<mark>{CURRENCY}|%)")
_CLOCK = re.compile(r"\d:\d\d|\dT\d|\d[ -]\d\d?\.\d\d")
_MIDNIGHT = re.compile(r"([ T]|\d{4}:)(0?0:00(:00(\.0+)?)?|12:00(:00)? ?AM)\s*$")
_OFFSET = re.compile(
    r"(:\d\d|T\d{4,6})([.,]\d+)? ?([AP]M )?(Z|[A-Z]{3,4}|(GMT|UTC)?[-+]\d[\d:]*( [A-Z]{3,4})?)\s*$"
)
_SPELLED_DATE = re.compile(r"\d[^\d.]|[^\d.]\d|\d\.\d+\.\d")  # and no Unix time


def marks_in(column: pd.Series, contract: Contract) -> tuple[str, ...]:
    """The marks of a training column of numbers or dates."""
    if contract.kind == "date":
        return tuple(sorted(mark for mark, _ in _date_marks(column))) or (DAY,)
    if contract.kind == "number" and not contract.is_time:
        return tuple(sorted(mark for mark, _ in _number_marks(column))) or (PLAIN,)
    return ()


def currencies(marks: Iterable[str]) -> list[str]:
    """Those of the marks that are currencies."""
    return [mark for mark in marks if mark not in _DESCRIPTIONS]


def describe_mark(mark: str) -> str:
    """The words that follow "has"."""
    return _DESCRIPTIONS.get(mark) or f"the currency {mark}"


def new_marks(column: pd.Series | Cells, known: tuple[str, ...]) -> Iterator[tuple[int, str]]:
    """The position and the mark of each cell whose mark is none of the `known`.

    A bare number will do for an amount, but not where all were percentages.
    """
    are_dates = known[0] in (DAY, CLOCK, OFFSET)
    if known == (PERCENT,):
        numbers = pd.to_numeric(pd.Series(list(column), dtype=object), errors="coerce")
        is_no_share = abs(numbers.to_numpy(float)) > 1  # a spreadsheet saves 12% as 0.12
        yield from ((position, PLAIN) for position in np.flatnonzero(is_no_share).tolist())
    if isinstance(column, Cells):
        for position, cell in enumerate(column):
            mark = _date_mark(cell) if are_dates else _number_mark(cell)
            if mark and mark not in known:
                yield position, mark
        return
    found = _date_marks(column) if are_dates else _number_marks(column)
    for mark, has_it in found:
        if mark not in known:
            yield from ((position, mark) for position in np.flatnonzero(has_it).tolist())


def _number_mark(cell: Any) -> str | None:
    found = isinstance(cell, str) and _NUMBER_MARK.search(cell)
    return _SIGN_OF.get(found[0], found[0]) if found else None


def _number_marks(column: pd.Series) -> Iterator[tuple[str, np.ndarray]]:
    """Each `_number_mark` that occurs, with (N,) whether a cell has it."""
    if column.dtype.kind in "fiub":
        return
    cells = arrow_texts(column)
    content = np.frombuffer(cells.buffers()[2] or b"", np.uint8)
    if not ((content < ord("+")) | (content > ord("9"))).any():  # far quicker than a pattern
        return
    found = pc.struct_field(pc.extract_regex(cells, _NUMBER_MARK.pattern), "mark").to_pandas()
    signs = found.replace(_SIGN_OF)
    yield from ((sign, (signs == sign).to_numpy()) for sign in signs.dropna().unique())


def _date_mark(cell: Any) -> str | None:
    """Midnight has none, since programs add it to a date and leave it out as they please."""
    if isinstance(cell, datetime) and cell is not pd.NaT:
        if cell.tzinfo:
            return OFFSET
        return None if cell.time() == time() else CLOCK
    if not isinstance(cell, str):
        return None
    if _OFFSET.search(cell):
        return OFFSET
    if _CLOCK.search(cell):
        return None if _MIDNIGHT.search(cell) else CLOCK
    return DAY if _SPELLED_DATE.search(cell) else None


def _date_marks(column: pd.Series) -> Iterator[tuple[str, np.ndarray]]:
    """Each `_date_mark` that occurs, with (N,) whether a cell has it."""
    if column.dtype.kind == "M":
        moments = pd.to_datetime(column).dt
        is_filled = column.notna().to_numpy()
        has_clock = is_filled & (column != moments.normalize()).to_numpy(bool, na_value=False)
        found = {OFFSET: is_filled} if moments.tz else {CLOCK: has_clock}
    elif isinstance(column.dtype, pd.StringDtype):
        cells = arrow_texts(column).fill_null("")
        offset, clock, midnight, spelled = (
            np.asarray(pc.match_substring_regex(cells, pattern.pattern))
            for pattern in (_OFFSET, _CLOCK, _MIDNIGHT, _SPELLED_DATE)
        )
        found = {
            OFFSET: offset,
            CLOCK: clock & ~(offset | midnight),
            DAY: spelled & ~(offset | clock),
        }
    else:
        marks = np.array(list(map(_date_mark, column)), object)
        found = {mark: marks == mark for mark in (DAY, CLOCK, OFFSET)}
    yield from ((mark, has_it) for mark, has_it in found.items() if has_it.any())
