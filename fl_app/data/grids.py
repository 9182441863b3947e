"""The table within the rows of a sheet or a text file: its header, and what is not its data."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import pandas as pd

from fl_app.config.data import Reading
from fl_app.data.size_limits import check_width
from fl_app.data.values import parse_number, text_of
from fl_app.errors import UserError
from fl_app.log import log

TOP = 100  # rows in which the header is looked for
BATCH_ROWS = 10_000
TOTALS = ("total", "totals", "total:", "grand total", "sum")

Row = list[Any]
Numbered = tuple[int, Row]


def batch_rows(columns: int) -> int:
    """Few enough to hold as Python objects, and enough to repay the work for each column."""
    return min(BATCH_ROWS, max(200, 2_000_000 // columns))


def table(
    rows: Iterable[Row], reading: Reading, file: str, skipped: int = 0
) -> Iterator[tuple[list[str], Row]]:
    """The column names with each batch of the cells below them, one row after another.

    `skipped` rows below the header have been read already.
    """
    numbered = islice(enumerate(rows, 1 + skipped), (reading.header_row or 1) - 1, None)
    top = list(islice((pair for pair in numbered if not _is_empty(pair[1], 1)), TOP))
    if not top:
        return
    check_width(max(len(row) for _, row in top))
    if reading.header and not reading.header_row:
        top = top[_header_place(top, file) :]
    header = top.pop(0)[1] if reading.header else list(range(len(top[0][1])))
    if reading.header and not skipped and _has_row_numbers(header, [row for _, row in top]):
        log.warning("%s: took the first cell of each row for its number, which has no name", file)
        header = ["", *header]
    cells = chain.from_iterable(_body(chain(top, numbered), header, reading.header, file, skipped))
    while batch := list(islice(cells, len(header) * batch_rows(len(header)))):
        yield _names(header), batch


def starts_with_header(rows: list[Row], file: str) -> bool:
    """Whether the first of a table's top rows is its header, as it stands."""
    is_full = all(map(_filled, rows[0][1:])) and len(set(map(len, rows))) == 1
    return is_full and _header_place(list(enumerate(rows, 1)), file) == 0


def _body(rows: Iterable[Numbered], header: Row, pad: bool, file: str, kept: int) -> Iterator[Row]:
    """The rows of data, as wide as the header. With `pad`, short ones are filled with blanks."""
    width = len(header)
    short = repeats = last_length = 0
    last: Row = []  # is held back, since it may turn out to be a note
    first: list[Row] = []
    for number, row in rows:
        if not (row and str(row[0]).strip()) and _is_empty(row, width):  # one cell mostly tells
            continue
        if row == header and width > 1:
            repeats += 1
            continue
        last_length = len(row)
        if last_length != width:
            if not pad or any(map(_filled, row[width:])):
                raise UserError(
                    f"row {number} has {len(row)} cells instead of {width}, so name each column, "
                    "put cells that hold the separator in quotes, or set data.delimiter or "
                    "data.header_row"
                )
            short += any(map(_filled, header[len(row) :]))
            row = (row + [""] * width)[:width]
        if last and len(first) < TOP:
            first.append(last)
        yield last
        last = row
        kept += 1
    if last and kept > 1 and (last_length == 1 < width or _is_total(last, first)):
        log.warning("%s: left out the last row, which is a note or holds totals", file)
        short -= last_length < width
    else:
        yield last
    if short > 0:
        log.warning("%s: %d rows end early; their last cells are taken as blank", file, short)
    if repeats:
        log.warning("%s: left out %d repeats of the header", file, repeats)


def _header_place(top: list[Numbered], file: str) -> int:
    """The place of the first row that fills enough cells to be no title or note."""
    # The first cell counts even if blank, since pandas and R leave the row names unnamed.
    counts = [1 + sum(map(_filled, row[1:])) for _, row in top]
    usual = sorted(counts)[(len(counts) - 1) * 3 // 4]
    place = next(place for place, count in enumerate(counts) if count > usual / 2)
    number, header = top[place]
    if place:
        log.warning("%s: took row %d as the header and left out what is above", file, number)
    values = _are_values(header, [row for _, row in top[place:] if row != header])
    others = [name for name, is_value in zip(header, values, strict=True) if not is_value]
    is_data = any(values) and all(len(str(name).split()) > 5 for name in others)
    if is_data and _names(header) != _names(range(len(header))):  # pandas' 0, 1, 2 are names
        raise UserError(
            "its first row looks like data, not column names, so set data.header=false, or "
            f"data.header_row={number} if they are names"
        )
    return place


def without_second_header(frame: pd.DataFrame, reading: Reading, file: str) -> pd.DataFrame:
    """The frame without a first row of units, or of other names for its columns."""
    first, *below = frame.iloc[:TOP, :TOP].astype(object).fillna("").to_numpy().tolist()
    columns = zip(first, *below[:5], strict=True)
    words = [cell for cell, *rest in columns if _filled(cell) and all(map(_is_number, rest))]
    if len(below) < 5 or len(words) < 2 or any(_are_values(first, below)):
        return frame
    are_names = all(str(cell).strip("- ") for cell in first) and pd.Series(first).is_unique
    if reading.header_row is None and are_names:
        raise UserError(
            f'{file} has a second row of column names, with "{words[0]}"; set data.header_row to '
            "the number of the row whose names you use, such as 2"
        )
    log.warning("%s: left out the row below the header, which holds units or names", file)
    return frame[1:].reset_index(drop=True)


def _has_row_numbers(header: Row, below: list[Row]) -> bool:
    """Whether the rows begin with 1, 2, ... under no name, as R's write.table leaves them."""
    numbers = [row[0] for row in below if len(row) == len(header) + 1]
    counted = numbers == [str(number + 1) for number in range(len(below))]
    return counted and min(len(header), len(below)) > 1 and any(_filled(r[-1]) for r in below)


def _are_values(row: Row, below: list[Row]) -> list[bool]:
    """For each cell, whether it is a number or recurs in its column."""
    return [
        _is_number(cell) or (_filled(cell) and any(r[place : place + 1] == [cell] for r in below))
        for place, cell in enumerate(row)
    ]


def _is_empty(row: Row, width: int) -> bool:
    """In a table of one column, a row of one empty cell is an empty text."""
    return not any(map(_filled, row)) and not (row == [""] and width == 1)


def _is_total(row: Row, above: list[Row]) -> bool:
    """Whether a row has a title such as "Total" and numbers, and is unlike the rows `above`.

    A merchant may be called Total too.
    """
    title, *sums = [place for place, cell in enumerate(row) if _filled(cell)] or [0]
    is_titled = str(row[title]).strip().lower() in TOTALS
    if not (is_titled and sums and all(_is_number(row[place]) for place in sums)):
        return False
    columns = [[other[place] for other in above] for place in range(len(row))]
    is_among_words = any(_filled(cell) and not _is_number(cell) for cell in columns[title])
    has_odd_blank = any(
        not _filled(cell) and all(map(_filled, column))
        for cell, column in zip(row, columns, strict=True)
    )
    summed = sum(_may_be_sum(row[place], columns[place]) for place in sums)
    return not is_among_words or has_odd_blank or 2 * summed >= len(sums)


def _may_be_sum(cell: object, column: Row) -> bool:
    """Whether a number is larger than each of some others, and as large as their sum."""
    total, numbers = abs(_value(cell)), [n for n in map(_value, column) if not math.isnan(n)]
    return total > max(map(abs, numbers), default=0) and total >= 0.99 * abs(sum(numbers))


def _value(cell: object) -> float:
    with_point, with_comma = parse_number(str(cell).strip())
    return with_comma if math.isnan(with_point) else with_point


def _names(header: Iterable[Any]) -> list[str]:
    """A sheet gives the name 2024 as the number 2024.0."""
    return [text_of(cell) or "" for cell in header]


def _filled(cell: object) -> bool:
    return bool(str(cell).strip())


def _is_number(cell: object) -> bool:
    return bool(re.fullmatch(r"[-+$€£]?\d[-\d.,e ]*", str(cell).strip()))
