"""The table within the rows of a sheet or a text file."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from fl_app.errors import UserError

log = logging.getLogger(__name__)

TOP = 100  # rows in which the header is looked for
MAX_COLUMNS = 20_000
BATCH_ROWS = 10_000
TOTALS = ("total", "totals", "total:", "grand total", "sum")

Row = list[Any]


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise UserError(f"it has {columns:,} columns, and the limit is {MAX_COLUMNS:,}")


def batch_rows(columns: int) -> int:
    """Few enough to hold as Python objects, and enough to repay the work for each column."""
    return min(BATCH_ROWS, max(200, 300_000 // columns))


def table(rows: Iterator[Row], header: bool, file: str) -> Iterator[tuple[list[str], list[Row]]]:
    """The column names with each batch of the rows below them, all of one length."""
    numbered = (
        (number, row)
        for number, row in enumerate(rows, 1)
        if row and (str(row[0]).strip() or any(map(_filled, row)) or row == [""])
    )
    if not (top := list(islice(numbered, TOP))):
        return
    start = _header_place([row for _, row in top]) if header else 0
    first = top[start][1]
    check_width(len(first))
    if start:
        log.warning("%s: took row %d as the header and left out what is above", file, top[start][0])
    below = [row for _, row in top[start + 1 :]]
    if header and _has_row_numbers(first, below):
        first = ["", *first]
    if header and _is_data(first, below):
        raise UserError("its first row looks like data, not column names, so set data.header=false")
    names = [str(name).removesuffix(".0") for name in (first if header else range(len(first)))]
    size = batch_rows(len(names))
    batch: list[Row] = []
    short = repeats = cells = 0
    for number, row in chain(top[start + header :], numbered):
        if row == [""] and len(names) > 1:  # in a lone column it is an empty text
            continue
        if (cells := len(row)) != len(names):
            if not header or any(map(_filled, row[len(names) :])):
                raise UserError(
                    f"row {number} has {len(row)} cells instead of {len(names)}, so put cells "
                    "that hold the separator in quotes, or set data.delimiter"
                )
            short += any(map(_filled, first[len(row) :]))
            row = (row + [""] * len(names))[: len(names)]
        if header and row == first and len(row) > 1:
            repeats += 1
            continue
        if len(batch) == size:
            yield names, batch
            batch = []
        batch.append(row)
    if len(batch) > 1 and (cells == 1 < len(names) or _is_total(batch[-1])):
        log.warning("%s: left out the last row, which is a note or holds totals", file)
        batch.pop()
        short -= cells < len(names)
    if short > 0:
        log.warning("%s: %d rows end early; their last cells are taken as blank", file, short)
    if repeats:
        log.warning("%s: left out %d repeats of the header", file, repeats)
    yield names, batch


def _filled(cell: object) -> bool:
    return bool(str(cell).strip())


def _is_number(cell: object) -> bool:
    return bool(re.fullmatch(r"[-+$€£]?\d[-\d.,e ]*", str(cell).strip()))


def _header_place(rows: Sequence[Row]) -> int:
    """The first row that fills enough cells to be no title or note."""
    counts = [sum(map(_filled, row)) for row in rows]
    usual = sorted(counts)[(len(counts) - 1) * 3 // 4]
    return next(
        place
        for place, (row, count) in enumerate(zip(rows, counts, strict=True))
        if (count > usual / 2 and len(row) >= min(usual, 3))
        # pandas and R leave the column of row names unnamed.
        or (count == usual - 1 and not _filled(row[0]) and len(row) == usual)
        or _has_row_numbers(row, rows[place + 1 :])
    )


def _has_row_numbers(first: Row, below: Sequence[Row]) -> bool:
    """Whether the header is one cell short, as R's write.table leaves it."""
    numbers = {row[0] for row in below if len(row) == len(first) + 1 and str(row[0]).isdigit()}
    return len(first) > 1 and len(numbers) == len(below) and any(_filled(r[-1]) for r in below)


def _is_data(first: Row, below: Sequence[Row]) -> bool:
    """Whether each supposed name is a number, a sentence or a value of its own column."""
    if [str(name).removesuffix(".0") for name in first] == list(map(str, range(len(first)))):
        return False
    values = [
        _is_number(name) or any(row[place : place + 1] == [name] for row in below if row != first)
        for place, name in enumerate(first)
    ]
    others = [name for name, value in zip(first, values, strict=True) if not value]
    return any(values) and all(len(str(name).split()) > 5 for name in others)


def _is_total(row: Row) -> bool:
    title, *sums = filter(_filled, row)
    return str(title).strip().lower() in TOTALS and bool(sums) and all(map(_is_number, sums))
