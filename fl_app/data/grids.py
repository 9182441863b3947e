"""The table within the rows of a sheet or a text file: its header, and what is not its data."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any

import pandas as pd

from fl_app.config.settings import Reading
from fl_app.errors import UserError
from fl_app.log import log

TOP = 100  # rows in which the header is looked for
MAX_COLUMNS = 20_000
BATCH_ROWS = 10_000
TOTALS = ("total", "totals", "total:", "grand total", "sum")

Row = list[Any]


def check_width(columns: int) -> None:
    """Refuse a table that is too wide to work with."""
    if columns > MAX_COLUMNS:
        raise UserError(f"it has {columns:,} columns, and the limit is {MAX_COLUMNS:,}")


def batch_rows(columns: int) -> int:
    """Few enough to hold as Python objects, and enough to repay the work for each column."""
    return min(BATCH_ROWS, max(200, 300_000 // columns))


def table(
    rows: Iterator[Row], reading: Reading, file: str, skipped: int = 0
) -> Iterator[tuple[list[str], list[Row]]]:
    """The column names with each batch of the rows below them, all of one length.

    `skipped` rows below the header have been read in another way.
    """
    numbered = islice(enumerate(rows, 1 + skipped), (reading.header_row or 1) - 1, None)
    top = list(islice((pair for pair in numbered if _is_row(pair[1])), TOP))
    if not top:
        return
    check_width(len(top[0][1]))
    done = top[-1][0]
    header: Row | None = None
    if reading.header:
        header, top = _split_header(top, reading, file)
    names = list(map(_name, header or range(len(top[0][1]))))

    body = _Body(header, len(names), skipped)
    batch = body.fitted(top)
    while more := list(islice(rows, batch_rows(len(names)))):
        fitted = more if body.is_plain(more) else body.fitted(enumerate(more, done + 1))
        done += len(more)
        if fitted and batch:  # the last batch stays here, as it may end in a note
            yield names, batch
        batch = fitted or batch
    if batch and body.rows > 1 and (body.ends_in_note or _is_total(batch[-1])):
        log.warning("%s: left out the last row, which is a note or holds totals", file)
        batch.pop()
        body.short -= body.ends_in_note
    if body.short > 0:
        log.warning("%s: %d rows end early; their last cells are taken as blank", file, body.short)
    if body.repeats:
        log.warning("%s: left out %d repeats of the header", file, body.repeats)
    yield names, batch


@dataclass
class _Body:
    """Brings the rows below the header to its width, and counts what that takes."""

    header: Row | None
    width: int
    rows: int = 0
    short: int = 0
    repeats: int = 0
    ends_in_note: bool = False  # whether the latest row had a single cell

    def is_plain(self, rows: list[Row]) -> bool:
        """Whether `fitted` would change nothing, which is quicker to see."""
        if set(map(len, rows)) != {self.width} or self.header in rows:
            return False
        if not all(map(str.strip, map(str, map(itemgetter(0), rows)))):
            return False
        self.rows += len(rows)
        self.ends_in_note = False
        return True

    def fitted(self, numbered: Iterable[tuple[int, Row]]) -> list[Row]:
        """Without empty rows and repeats of the header, and with short rows filled up."""
        kept = []
        for number, row in numbered:
            # Only in a lone column is a row of one empty cell an empty text.
            if not _is_row(row) or (row == [""] and self.width > 1):
                continue
            self.ends_in_note = len(row) == 1 < self.width
            if len(row) != self.width:
                row = self._resized(number, row)
            if row == self.header and self.width > 1:
                self.repeats += 1
            else:
                kept.append(row)
        self.rows += len(kept)
        return kept

    def _resized(self, number: int, row: Row) -> Row:
        if self.header is None or any(map(_filled, row[self.width :])):
            raise UserError(
                f"row {number} has {len(row)} cells instead of {self.width}, so put cells that "
                "hold the separator in quotes, or set data.delimiter or data.header_row"
            )
        self.short += any(map(_filled, self.header[len(row) :]))
        return (row + [""] * self.width)[: self.width]


def without_second_header(frame: pd.DataFrame, reading: Reading, file: str) -> pd.DataFrame:
    """The frame without a first row of units, or of other names for its columns."""
    top = frame.iloc[:TOP, :TOP].astype(object)
    first, *below = top.where(top.notna(), "").to_numpy().tolist()
    if len(below) < 5 or any(_are_values(first, below)):
        return frame
    words_above_numbers = [
        cell
        for place, cell in enumerate(first)
        if _filled(cell) and all(_is_number(row[place]) for row in below[:5])
    ]
    if len(words_above_numbers) < 2:
        return frame
    if reading.header_row is None and all(map(_filled, first)) and pd.Series(first).is_unique:
        raise UserError(
            f'{file} has a second row of column names, with "{words_above_numbers[0]}"; set '
            "data.header_row to the number of the row whose names you use, such as 2"
        )
    log.warning("%s: left out the row below the header, which holds units or names", file)
    return frame[1:].reset_index(drop=True)


def starts_with_header(rows: list[Row]) -> bool:
    """Whether the first of a table's top rows is its header, as it stands."""
    first, *below = rows
    if set(map(len, rows)) != {len(first)}:
        return False
    return _header_place(rows) == 0 and _is_row(first) and not _is_data(first, below)


def _split_header(
    top: list[tuple[int, Row]], reading: Reading, file: str
) -> tuple[Row, list[tuple[int, Row]]]:
    """The header, and the numbered rows below it."""
    rows = [row for _, row in top]
    place = 0 if reading.header_row else _header_place(rows)
    number, header = top[place]
    below = rows[place + 1 :]
    check_width(len(header))
    if place:
        log.warning("%s: took row %d as the header and left out what is above", file, number)
    if _has_row_numbers(header, below):
        header = ["", *header]
    if not reading.header_row and _is_data(header, below):
        raise UserError(
            "its first row looks like data, not column names, so set data.header=false, or "
            f"data.header_row={number} if they are names"
        )
    return header, top[place + 1 :]


def _header_place(rows: Sequence[Row]) -> int:
    """The first row that fills enough cells to be no title or note."""
    counts = [sum(map(_filled, row)) for row in rows]
    usual = sorted(counts)[(len(counts) - 1) * 3 // 4]
    for place, (row, count) in enumerate(zip(rows, counts, strict=True)):
        is_full = count > usual / 2 and len(row) >= min(usual, 3)
        # pandas and R leave the column of row names unnamed.
        only_first_unnamed = count == usual - 1 and len(row) == usual and not _filled(row[0])
        if is_full or only_first_unnamed or _has_row_numbers(row, rows[place + 1 :]):
            return place
    return 0


def _has_row_numbers(first: Row, below: Sequence[Row]) -> bool:
    """Whether the header is one cell short, as R's write.table leaves it."""
    numbers = {row[0] for row in below if len(row) == len(first) + 1 and str(row[0]).isdigit()}
    return len(first) > 1 and len(numbers) == len(below) and any(_filled(r[-1]) for r in below)


def _is_data(first: Row, below: Sequence[Row]) -> bool:
    """Whether each supposed name is a value or a sentence. pandas' 0, 1, 2 ... are names."""
    if list(map(_name, first)) == list(map(str, range(len(first)))):
        return False
    values = _are_values(first, [row for row in below if row != first])
    others = [name for name, is_value in zip(first, values, strict=True) if not is_value]
    return any(values) and all(len(str(name).split()) > 5 for name in others)


def _are_values(row: Row, below: Sequence[Row]) -> list[bool]:
    """For each cell, whether it is a number or recurs in its column."""
    return [
        _is_number(cell) or (_filled(cell) and any(r[place : place + 1] == [cell] for r in below))
        for place, cell in enumerate(row)
    ]


def _is_row(row: Row) -> bool:
    """As against an empty line, or one of separators only."""
    return bool(row and (str(row[0]).strip() or any(map(_filled, row)) or row == [""]))


def _is_total(row: Row) -> bool:
    title, *sums = list(filter(_filled, row)) or [""]
    return str(title).strip().lower() in TOTALS and bool(sums) and all(map(_is_number, sums))


def _name(cell: object) -> str:
    """A sheet gives the name 2024 as the number 2024.0."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _filled(cell: object) -> bool:
    return bool(str(cell).strip())


def _is_number(cell: object) -> bool:
    return bool(re.fullmatch(r"[-+$€£]?\d[-\d.,e ]*", str(cell).strip()))
