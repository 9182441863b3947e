"""A column's contract: all that decides how its cells are read. Training settles it once."""

import math
from typing import Literal, NamedTuple

from pydantic import Field

from fl_app.config.fields import Frozen

LARGEST_EXACT = 2**53
LAST_YEAR = 2068  # that two digits stand for, unless a column's dates say otherwise

# A flag is a column of numbers that may be spelled as yes and no. Text is read as a category is.
ColumnKind = Literal["number", "flag", "date", "category", "text"]


class Known(NamedTuple):
    """The categories that a trained model knows, by the leading bits of their 32-bit hashes."""

    levels: frozenset[int]
    bits: int
    by_look: bool = False  # see `older_formats.reads_cells_by_look`

    def has(self, code: int) -> bool:
        """Whether this hash is of a known category."""
        return code >> (32 - self.bits) in self.levels


class Contract(Frozen):
    """A column's kind and conventions."""

    key: str = ""  # the column's `column_key`
    kind: ColumnKind | None = None  # None: each cell is what it looks like
    decimal: Literal[".", ","] | None = None
    dayfirst: bool | None = None
    blanks: bool = True  # whether markers such as `n/a` stand for a blank
    clocks: bool = True  # whether `9:50` is a number of hours
    width: int = Field(default=0, ge=0, le=64)  # of codes that are filled up with zeros
    padded_codes: bool = False  # whether `02` is a code even beside numbers
    is_time: bool = False  # of the column that orders the rows, whose long integers are no ids
    # The common words among its numbers or dates, such as `unknown`. Noise may hide their counts.
    words: tuple[str, ...] = Field(default=(), exclude_if=lambda words: not words)
    # What its numbers or dates are written with, such as `€` or `offset`; see data/marks.py.
    marks: tuple[str, ...] = Field(default=(), exclude_if=lambda marks: not marks)
    # Whether 20240301045240 is a date with its time.
    stamps: bool = Field(default=False, exclude_if=lambda stamps: not stamps)
    last_year: int = Field(default=LAST_YEAR, exclude_if=lambda year: year == LAST_YEAR)
    # Whether some of its cells look like numbers or dates.
    looks_numeric: bool = Field(default=False, exclude=True)  # only while training
    # Whether the model has learnt from these times, so that only a date or a Unix time will do.
    needs_clock: bool = Field(default=False, exclude=True)  # only while predicting
    known: Known | None = Field(default=None, exclude=True)  # only while predicting

    @property
    def has_codes(self) -> bool:
        """Whether every cell is a code, even one that looks like a number or a date."""
        return self.kind in ("category", "text")

    @property
    def ids_from(self) -> float:
        """Integers of this size are ids, which a float would round."""
        return math.inf if self.kind == "number" or self.is_time else LARGEST_EXACT

    def reads(self, kind: Literal["number", "date"]) -> bool:
        """Whether a cell may be of this kind."""
        holds_numbers = self.kind == "flag" or self.stamps
        return self.kind in (None, kind) or (kind == "number" and holds_numbers)
