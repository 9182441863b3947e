"""A program that writes the rows of a workbook's sheet to its output, in bounded memory.

calamine allocates the whole rectangle around a sheet's cells at once, and aborts its process if
that fails. So it gets a process of its own, which imports nothing of fl-app and starts at once.

The arguments are the file, the sheet's name or "", and the limit in bytes. The output is a series
of pickles: lists of rows, or a text that says what is wrong with the file.
"""

import pickle
import resource
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

_CELLS_AT_ONCE = 2**16
_INTERPRETER_BYTES = 2**26


def _limit_memory(size: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux" and (soft == resource.RLIM_INFINITY or size < soft):
        resource.setrlimit(resource.RLIMIT_AS, (size, hard))


def _chosen_sheet(path: Path, wanted: str, merges: bool) -> Any:
    """The sheet of that name, or else the one visible sheet that holds a table."""
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
        names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        if wanted:
            names = [name for name in book.sheet_names if name.lower() == wanted.lower()]
        sheets = [book.get_sheet_by_name(name, load_merged_cells=merges) for name in names]
        filled = [sheet for sheet in sheets if sheet.height] or sheets[:1]
        tables = [sheet for sheet in filled if min(sheet.height, sheet.width) > 1] or filled
        if len(tables) != 1:
            choices = ", ".join(book.sheet_names)
            raise ValueError(f"data.sheet must name one of its sheets: {choices}")
    return tables[0]


def _rows(sheet: Any, merges: bool) -> Iterator[list[Any]]:
    """The rows from the sheet's first on. A merged cell's value stands in each of its rows."""
    starts: dict[int, list[tuple[int, int]]] = {}  # by row: a merged cell's column and last row
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if merges else ():
        column = left - sheet.start[1]
        if 0 <= column < sheet.width and bottom > top:
            starts.setdefault(top, []).append((column, bottom))
    merged: dict[int, tuple[Any, int]] = {}  # by column: the value and the last row
    for number, cells in enumerate(sheet.iter_rows(preserve_errors=True)):
        row = [cell.value if type(cell) is CellError else cell for cell in cells]
        for column, bottom in starts.get(number, ()):
            merged[column] = row[column], bottom
        for column, (value, bottom) in merged.items():
            if number <= bottom:
                row[column] = value
        yield row


def _main(path: Path, wanted: str, limit: int) -> None:
    _limit_memory(limit + _INTERPRETER_BYTES)
    merges = path.suffix.lower() != ".ods"  # calamine does not read those of this format
    try:
        sheet = _chosen_sheet(path, wanted, merges)
        rows = _rows(sheet, merges)
        while sheet.height and (batch := list(islice(rows, _CELLS_AT_ONCE // sheet.width + 1))):
            pickle.dump(batch, sys.stdout.buffer)
    except Exception as error:
        if isinstance(error, MemoryError) or "Cell limit exceeded" in str(error):
            raise  # the parent explains the limit
        pickle.dump(str(error), sys.stdout.buffer)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
