"""Whether a file keeps to the decimal mark and the order of dates that it is read with.

The check can stop a file, but never changes how a cell is read.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from typing import NamedTuple

from fl_app.errors import UserError
from fl_app.log import log

CHOICES = {
    "decimal": "data.decimal=, or data.decimal=.",
    "dayfirst": "data.dayfirst=true or data.dayfirst=false",
}
# The convention that `Sign.AGREES` stands for where a contract has none, and then the other.
CONVENTIONS: dict[str, tuple[str | bool, str | bool]] = {
    "decimal": (".", ","),
    "dayfirst": (True, False),
}
_STRAY_SHARE = 0.05


class Sign(IntEnum):
    """What a cell shows about the convention that it was read with."""

    NONE = 0  # it is the same in either
    AGREES = 1
    CONTRADICTS = 2
    AMBIGUOUS = 3  # it was read by the convention, and means something else in the other
    UNSETTLED = 4  # it is ambiguous, and there is no convention to read it by


class Example(NamedTuple):
    """A cell to show in a message."""

    cell: str
    column: str

    def __str__(self) -> str:
        return f'"{self.cell[:40]}" in column "{self.column}"'


class UnclearCell(UserError):
    """A cell can be read in two ways, and the file gives no sure way to choose."""

    example: Example
    setting: str
    shown: str | bool | None  # the convention that the other cells keep to, if none was expected


class Evidence:
    """The signs that a file's cells have given so far, by setting (`decimal` or `dayfirst`)."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[str, Sign]] = Counter()
        self.examples: dict[tuple[str, Sign], Example] = {}
        # For each column that orders rows, a cell of it that is neither a number nor a date.
        self.unordered: dict[str, str] = {}

    def add(self, setting: str, sign: Sign, count: int, cell: str, column: str) -> None:
        """Note `count` cells, of which `cell` is the first."""
        self.counts[setting, sign] += count
        self.examples.setdefault((setting, sign), Example(cell, column))

    @contextmanager
    def collected(self) -> Iterator[None]:
        """Take the signs of all cells that a task reads within this block, on this thread."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def check(self, declared: Collection[str], earlier: Collection[str] = ()) -> None:
        """Stop where ambiguous cells may have been misread.

        A setting that is `declared` always holds. One that was declared `earlier`, for another
        file, holds against a few stray cells.
        """
        if not self.counts:
            return
        for setting, choices in CHOICES.items():
            against, ambiguous = self._conflict(setting)
            stray = setting in earlier and against < _STRAY_SHARE * ambiguous
            if self.counts[setting, Sign.UNSETTLED]:
                example, cause = self.examples[setting, Sign.UNSETTLED], ""
            elif against and ambiguous and setting not in declared and not stray:
                example = self.examples[setting, Sign.AMBIGUOUS]
                cause = (
                    f", and {self.examples[setting, Sign.CONTRADICTS]} is not written as expected"
                )
            else:
                continue
            error = UnclearCell(
                f"{example} can be read in two ways{cause}, so set {choices}",
                public=f"its file can be read in two ways, so it must set data.{setting}",
            )
            error.example, error.setting, error.shown = example, setting, self._shown(setting)
            raise error

    @property
    def doubts(self) -> int:
        """How many cells go against the conventions, or need one that there is not."""
        signs = Sign.CONTRADICTS, Sign.UNSETTLED
        return sum(self.counts[setting, sign] for setting in CHOICES for sign in signs)

    def warn(self, where: str) -> None:
        """Point out the cells that a declared setting has overruled."""
        for setting in CHOICES:
            against, ambiguous = self._conflict(setting)
            if against and ambiguous:
                log.warning(
                    "%s: %s cells, such as %s, contradict data.%s and are read in the only way "
                    "they can be. The others follow the setting.",
                    where,
                    against,
                    self.examples[setting, Sign.CONTRADICTS],
                    setting,
                )

    def _shown(self, setting: str) -> str | bool | None:
        usual, other = CONVENTIONS[setting]
        agree, contradict = (self.counts[setting, sign] for sign in (Sign.AGREES, Sign.CONTRADICTS))
        if bool(agree) == bool(contradict):
            return None
        return usual if agree else other

    def _conflict(self, setting: str) -> tuple[int, int]:
        return self.counts[setting, Sign.CONTRADICTS], self.counts[setting, Sign.AMBIGUOUS]


# A context variable, because the cells are read inside `Task.rows`, which users also write.
_current: ContextVar[Evidence | None] = ContextVar("evidence", default=None)


def current_evidence() -> Evidence:
    """What the innermost `Evidence.collected` block gathers. Outside one, signs are dropped."""
    return _current.get() or Evidence()
