"""How much memory a file's table may take. Readers ask before they allocate it."""

from collections.abc import Iterable

from fl_app.errors import UserError

MAX_COLUMNS = 20_000
CELL_BYTES = 8
SMALL_TABLE_BYTES = 2**28  # which any file may have
MAX_GROWTH = 1000  # of a larger table, over the size of its file


def check_width(columns: int) -> None:
    """Refuse a table that is too wide to work with."""
    if columns > MAX_COLUMNS:
        raise UserError(f"it has {columns:,} columns, and the limit is {MAX_COLUMNS:,}")


def text_bytes(cells: Iterable[object]) -> int:
    """About how long the texts among the cells are."""
    return sum([len(cell) for cell in cells if isinstance(cell, str)])


class SizeLimit:
    """The bytes that the table of one file may take, and those that it has taken so far.

    Repeats and gaps take next to no room in most formats, so a tiny file can describe a table
    that no machine holds.
    """

    def __init__(self, file_bytes: int) -> None:
        self.bytes = max(SMALL_TABLE_BYTES, MAX_GROWTH * file_bytes)
        self.taken = 0

    def take(self, cells: int = 0, text: int = 0) -> None:
        """Count so many cells, blank or not, and so many bytes of text."""
        self.taken += CELL_BYTES * cells + text
        if self.taken > self.bytes:
            raise self.refusal("it is mostly blanks or repeats, so leave those out")

    def refusal(self, cause: str) -> UserError:
        """The error for a table beyond the limit."""
        return UserError(
            f"its table needs more than the limit of {self.bytes // 2**20:,} MiB for a file of "
            f"this size; {cause}"
        )
