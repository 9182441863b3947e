"""What the parties agree on about one column, from the histogram of its cells."""

from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from fl_app.data.codes import ANSWER_HASHES
from fl_app.data.columns import column_key
from fl_app.data.profiles import Profile, sizes_of
from fl_app.tasks.encoders.column_cells import (
    CELL,
    FINE_BITS,
    Kind,
    codes,
    from_origin,
    places,
    values_of,
)
from fl_app.tasks.encoders.encoder import Schema
from fl_app.tasks.encoders.yes_no import in_one_spelling

DATE_PERIODS = np.array([1, 7, 365.2425])  # in days

# The share of the rows that earns a value its own indicator, by kind. Ids stay below it, and
# codes such as 999 for "never" rise above it.
_LEVEL_SHARE = np.array([0.0005, 0.02, np.inf, 0.0005])
_BANDS, _ROWS_A_BAND = 10, 20
_ZERO = 1e-30  # the bins around 0 hold no larger number
_USUAL_SHARE, _USUAL_ROWS = 0.02, 50  # of blanks


@dataclass(frozen=True)
class Column:
    """How one column becomes features, and how its training rows were distributed.

    A cell's bin is `codes(cells) >> shift`, after `origin` is taken off its number.
    """

    number: tuple[float, float] | None  # centre and scale
    date: tuple[float, float] | None
    shift: Annotated[int, Field(ge=0, le=FINE_BITS)]
    levels: tuple[int, ...]  # the ascending bins that have an indicator
    origin: float = 0.0
    cuts: tuple[int, ...] = ()  # the bins at which the other cells are cut into bands
    shares: tuple[float, ...] = ()  # of the training rows, in each level and then in each band
    rows: float = 0.0  # that were counted
    hidden_kind: Kind = Kind.BLANK  # of most cells, if that is all that the noise let through
    answers: bool = False  # whether all spellings of yes, and of no, are one category

    @property
    def numbers(self) -> int:
        """How many features hold its number or date."""
        return bool(self.number) + bool(self.date) * (1 + 2 * len(DATE_PERIODS))

    @property
    def hidden(self) -> bool:
        """Whether noise hid all the column's values."""
        return replace(self, hidden_kind=Kind.BLANK) == HIDDEN

    @property
    def blank_share(self) -> float:
        """Of the training rows. Where nothing says, as in format 1, all may have been blank."""
        if not self.shares:
            return float(self.hidden_kind == Kind.BLANK)
        blank_bin = self.bins(np.array([(Kind.BLANK, 0.0)], CELL))
        return self.shares[self.group(blank_bin)[0]]

    @property
    def knows_blanks(self) -> bool:
        """Whether it had enough blanks for a model to learn what they mean."""
        return are_usual(self.blank_share, self.rows)

    @property
    def text_levels(self) -> frozenset[int]:
        """The leading `32 - shift` bits of the hashes of its known categories."""
        first = Kind.TEXT << (32 - self.shift)
        levels = frozenset(level - first for level in self.levels if level >= first)
        return levels.union((ANSWER_HASHES >> self.shift).tolist()) if self.answers else levels

    @property
    def profile(self) -> Profile:
        """Of its training rows, as far as their counts show it."""
        is_mixed = self.text_levels or (self.number and self.date)
        if self.hidden or is_mixed or not (self.shares and self.numbers):
            return Profile()
        if self.date:
            return Profile(holds="dates")
        starts = np.array([*self.cuts, *self.levels], np.int64) << self.shift
        are_numbers = (starts > Kind.NUMBER << 32) & (starts < Kind.DATE << 32)
        typical = values_of(starts[are_numbers]) + self.origin
        typical = typical[abs(typical) > _ZERO]
        return Profile(holds="numbers", sizes=sizes_of(typical) if len(typical) > 2 else None)

    def bins(self, cells: np.ndarray) -> np.ndarray:
        """Each cell's bin."""
        cells = in_one_spelling(cells) if self.answers else cells
        moved = from_origin(cells, self.origin) if self.origin else cells
        return codes(moved) >> np.uint64(self.shift)

    def level(self, cells: np.ndarray) -> np.ndarray:
        """Each cell's place in `levels`, or -1."""
        return places(self.levels, self.bins(cells))

    def group(self, bins: np.ndarray) -> np.ndarray:
        """Each bin's place in `shares`."""
        level = places(self.levels, bins)
        band = np.array(self.cuts, bins.dtype).searchsorted(bins, side="right")
        return np.where(level >= 0, level, len(self.levels) + band)


HIDDEN = Column((0.0, 1.0), None, 0, ())  # numbers can do without a scale


def are_usual(share: float, rows: float) -> bool:
    """Whether blanks in this share of so many rows are enough to learn what they mean."""
    return bool(share >= _USUAL_SHARE or share * rows >= _USUAL_ROWS)


def columns_of(schema: Schema) -> dict[str, Column]:
    """The agreed columns by `column_key`. A schema of texts has none."""

    def parse() -> dict[str, Column]:
        described = zip(schema.columns, schema.encoder.get("columns", ()), strict=False)
        return {column_key(name): Column(**column) for name, column in described}

    return schema.cached("columns", parse)


def common_levels(
    bins: np.ndarray, counts: np.ndarray, rows: float, shift: int, min_count: float
) -> np.ndarray:
    """Which of the bins hold enough of the `rows` to get an indicator."""
    needed = np.maximum(min_count, _LEVEL_SHARE[bins >> (32 - shift)] * rows)
    return (counts > 0) & (counts >= needed)


def recurring_categories(
    bins: np.ndarray, counts: np.ndarray, shift: int, min_count: float
) -> np.ndarray:
    """Which of the bins hold a category, and more rows than the hashes of ids would put there."""
    is_text = bins >> (32 - shift) == Kind.TEXT
    # Ids fill the bins as a Poisson process, whose mean shows in the empty bins or the typical one.
    empty = max(1, int((counts[is_text] == 0).sum())) / int(is_text.sum())
    by_chance = max(-np.log(empty), np.median(counts[is_text]))
    return is_text & (counts >= max(min_count, 1 + by_chance + 5 * np.sqrt(by_chance)))


def band_cuts(bins: np.ndarray, mass: np.ndarray, shift: int) -> tuple[int, ...]:
    """Cuts between the kinds of cells, and at the deciles of the numbers in these bins."""
    cuts = {kind << (32 - shift) for kind in (Kind.NUMBER, Kind.DATE, Kind.TEXT)}
    numbers = (bins >> (32 - shift) == Kind.NUMBER) & (mass > 0)
    reached = np.cumsum(mass[numbers])
    if len(reached):
        bands = int(min(_BANDS, max(1, reached[-1] // _ROWS_A_BAND)))
        lasts = reached.searchsorted(reached[-1] * np.arange(1, bands) / bands)
        cuts.update((bins[numbers][lasts] + 1).tolist())
    return tuple(sorted(cuts))


def centre_and_scale(bins: np.ndarray, mass: np.ndarray, shift: int) -> tuple[float, float] | None:
    """Of the numbers or the dates in these ascending bins, or None if there are none."""
    if not mass.any():
        return None
    first_codes, mass = bins[mass > 0] << shift, mass[mass > 0]
    edges = values_of(np.stack([first_codes, first_codes + (1 << shift) - 1], axis=1).ravel())
    reached = np.cumsum(mass)
    shares = np.stack([reached - mass, reached], axis=1).ravel() / reached[-1]
    percentiles = np.interp((np.arange(100) + 0.5) / 100, shares, edges)
    # The middle's spread suits long tails; the deviation steps in when most values are equal.
    scale = max((percentiles[83] - percentiles[16]) / 2, percentiles.std() / 2)
    return float(percentiles[49:51].mean()), float(scale) if scale > 1e-30 else 1.0
