"""The trees' input: each cell of a table as the number of a bin.

The parties count as they do for a network. Numbers and dates are then cut at the federation's
quantiles, and each common category gets a bin.
"""

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from fl_app.data.columns import column_key
from fl_app.tasks.encoders.column import columns_of
from fl_app.tasks.encoders.column_cells import (
    CELL,
    Kind,
    blocks,
    codes,
    from_origin,
    map_cells,
    stacked,
    values_of,
)
from fl_app.tasks.encoders.encoder import Encoder, Schema
from fl_app.tasks.encoders.table import TableEncoder, fine_bins
from fl_app.tasks.encoders.yes_no import in_one_spelling
from fl_app.tasks.rows import Rows

BINS = 256  # of one feature at most, so that a bin fits in a byte
OTHER = 0  # the bin of blanks among numbers, and of rare or new values among categories

_CODE_BITS = 34
_SLOT_BITS = 14  # the last of a code, which a look-up table ignores
_ROWS_FOR_TABLE = 4096  # fewer do not repay making one
_UNSURE = -1
DAYS_FROM_MONDAY = 3  # of 1 January 1970
# A date's cycles, as their length in days and their bins: hour, weekday and season.
_CYCLES = ((1.0, 24), (7.0, 7), (365.2425, 24))


@dataclass(frozen=True)
class Feature:
    """One way of reading a column. A column of numbers and words has a feature for each."""

    # Its place in `Schema.columns`. Beyond them for a task's own features, which come first.
    column: Annotated[int, Field(ge=0)]
    kind: Kind
    # Of numbers and dates: the lowest value of bin 2, of bin 3 and so on, from `Column.origin`.
    edges: Annotated[tuple[float, ...], Field(max_length=BINS - 2)] = ()
    cycle: Annotated[float, Field(ge=0)] = 0.0  # if set, a date is taken modulo so many days
    # Of categories: the ascending `codes(cells) >> shift` of bin 1, of bin 2 and so on.
    levels: Annotated[tuple[int, ...], Field(max_length=BINS - 1)] = ()
    shift: Annotated[int, Field(ge=0, le=32)] = 0
    exact: bool = False  # whether numbers meet `edges` in double precision, and not in single

    @property
    def ordered(self) -> bool:
        """Whether higher bins hold higher values."""
        return self.kind != Kind.TEXT

    @property
    def bins(self) -> int:
        """How many bins there are, with `OTHER`."""
        return len(self.edges) + 2 if self.ordered else len(self.levels) + 1

    def intervals(self) -> tuple[np.ndarray, np.ndarray]:
        """The ascending codes at which the bin changes, and the bin from each of them on."""
        if self.ordered:
            edges = np.array([(self.kind, edge) for edge in self.edges], CELL)
            starts = [0, self.kind << 32, *codes(edges).tolist(), (self.kind + 1) << 32]
            bins = [OTHER, *range(1, self.bins), OTHER]
        else:
            starts, bins = [0], [OTHER]
            for number, level in enumerate(self.levels, start=1):
                starts += [level << self.shift, (level + 1) << self.shift]
                bins += [number, OTHER]
        return np.array(starts, np.uint64), np.array(bins, np.uint8)


def features_of(schema: Schema) -> list[Feature]:
    """The features that the parties have agreed on."""
    return schema.cached("bins", lambda: [Feature(**one) for one in schema.encoder["bins"]])


def column_features_of(schema: Schema) -> list[Feature]:
    """Those of the features that read a column."""
    return schema.cached(
        "column bins",
        lambda: [one for one in features_of(schema) if one.column < len(schema.columns)],
    )


@dataclass(frozen=True)
class Binner(Encoder):
    """Encodes the rows of a table task as (N, features) uint8."""

    task: TableEncoder
    max_bin: int

    @property
    def steps(self) -> int:
        return self.task.steps

    def sizes(self, schema: Schema, step: int) -> list[int]:
        return self.task.sizes(schema, step)

    def cells(self, rows: Rows, schema: Schema, step: int) -> Iterator[np.ndarray]:
        return self.task.cells(rows, schema, step)

    def agree(
        self, schema: Schema, step: int, counts: list[np.ndarray], min_count: float
    ) -> dict[str, Any]:
        if step < self.task.steps - 1:
            return self.task.agree(schema, step, counts, min_count)
        agreed = self.described(schema, counts, min_count)
        features: list[Feature] = []
        for column, described in enumerate(agreed["columns"]):
            features += self.column_features(schema, column, counts[column], described, min_count)
        return agreed | {"bins": [as_json(feature) for feature in features]}

    def described(
        self, schema: Schema, counts: list[np.ndarray], min_count: float
    ) -> dict[str, Any]:
        """What the task agrees on from its last counts."""
        return self.task.agree(schema, self.task.steps - 1, counts, min_count)

    def counts_again(self, schema: Schema) -> bool:
        return self.task.counts_again(schema)

    def features(self, schema: Schema) -> int:
        return len(schema.encoder["bins"])

    def sources(self, schema: Schema) -> list[str]:
        """For each feature, the name of its column."""
        return [schema.columns[feature["column"]] for feature in schema.encoder["bins"]]

    def encode(self, rows: Rows, schema: Schema) -> np.ndarray:
        return schema.cached("bin lookup", lambda: _Lookup(schema)).bins_of(rows)

    def unseen(self, rows: Rows, schema: Schema) -> tuple[int, int]:
        return self.task.unseen(rows, schema)

    def recognised(self, rows: Rows, schema: Schema) -> dict[str, int]:
        return self.task.recognised(rows, schema)

    def under_dp(self) -> "Binner":
        from fl_app.tasks.encoders.private_bins import PrivateBinner  # which extends this class

        return PrivateBinner(self.task, self.max_bin)

    def column_features(
        self,
        schema: Schema,
        column: int,
        fine: np.ndarray,
        described: dict[str, Any],
        min_count: float,
    ) -> Iterator[Feature]:
        """The features of one column, from its fine counts and its `Column` as plain values."""
        coarse = schema.encoder["coarse"][column]
        if not coarse["buckets"]:
            return
        histogram = fine_bins(coarse, fine)
        for kind in (Kind.NUMBER, Kind.DATE):
            lowest, highest, mass = occupied_bins(histogram, kind)
            if not len(mass):
                continue
            firsts = quantile_starts(mass, self.max_bin, min_count)
            edges = (highest[firsts - 1] + lowest[firsts]) / 2
            yield Feature(column, kind, tuple(edges.tolist()))
            if kind == Kind.DATE:
                yield from cycle_features(column)
        yield from category_features(column, described)


class _Lookup:
    """All features' intervals in one sorted array, so that one search bins a whole row."""

    def __init__(self, schema: Schema) -> None:
        features = column_features_of(schema)
        self.keys = [column_key(schema.columns[feature.column]) for feature in features]
        self.origins = np.array([columns_of(schema)[key].origin for key in self.keys])
        self.answers = np.array([columns_of(schema)[key].answers for key in self.keys], bool)
        self.cycles = np.array([feature.cycle for feature in features])
        self.exact = {at: np.array(one.edges) for at, one in enumerate(features) if one.exact}
        self.offsets = np.arange(len(features), dtype=np.uint64) << np.uint64(_CODE_BITS)
        self.intervals = [feature.intervals() for feature in features]
        starts, bins = zip(*self.intervals, strict=True)
        self.starts = np.concatenate(starts) + np.repeat(self.offsets, list(map(len, starts)))
        self.bins = np.concatenate(bins)

    def bins_of(self, rows: Rows) -> np.ndarray:
        binned = np.empty((len(self.keys), len(rows)), np.uint8)
        if len(rows) >= _ROWS_FOR_TABLE:
            for feature, key in enumerate(self.keys):
                binned[feature] = map_cells(self._by_table(feature), rows, key)
        else:
            for some in blocks(len(self.keys), len(rows)):
                cells = stacked([rows[key] for key in self.keys[some]])
                wanted = self._codes(cells, some) + self.offsets[some, None]
                binned[some] = self.bins[self.starts.searchsorted(wanted, side="right") - 1]
        for feature, edges in self.exact.items():
            cells = rows[self.keys[feature]]
            found = 1 + edges.searchsorted(cells["value"] - self.origins[feature], side="right")
            binned[feature] = np.where(cells["kind"] == Kind.NUMBER.value, found, OTHER)
        return binned.T

    def _codes(self, cells: np.ndarray, some: slice) -> np.ndarray:
        """The codes of (features, N) cells, as these features read them."""
        origins, answers, cycles = self.origins[some], self.answers[some], self.cycles[some]
        if origins.any() or answers.any() or cycles.any():
            cells = from_origin(cells, origins[:, None])  # a copy
        for place in np.flatnonzero(answers):
            cells[place] = in_one_spelling(cells[place])
        for place in np.flatnonzero(cycles):
            days = cells["value"][place] + DAYS_FROM_MONDAY
            cells["value"][place] = days % cycles[place]
        return codes(cells)

    def _by_table(self, feature: int) -> Callable[[np.ndarray], np.ndarray]:
        """Bins (N,) cells by their codes' leading bits, and searches where those do not tell."""
        starts, bins = self.intervals[feature]
        slots = (starts >> _SLOT_BITS).astype(np.int64)
        lengths = np.diff(slots, append=1 << (_CODE_BITS - _SLOT_BITS))
        table = bins.astype(np.int16).repeat(lengths)
        table[slots[starts % (1 << _SLOT_BITS) > 0]] = _UNSURE

        def look_up(cells: np.ndarray) -> np.ndarray:
            (wanted,) = self._codes(cells[None], slice(feature, feature + 1))
            found = table.take(wanted.view(np.int64) >> _SLOT_BITS)
            unsure = np.flatnonzero(found == _UNSURE)
            found[unsure] = bins[starts.searchsorted(wanted[unsure], side="right") - 1]
            return found.astype(np.uint8)

        return look_up


def quantile_starts(mass: np.ndarray, bins: int, min_count: float) -> np.ndarray:
    """The places in `mass` at which bin 2, bin 3 and so on start."""
    # A value with more than a bin's share of the rows fills one bin, and leaves more to the rest.
    size = mass.sum() / bins
    for _ in range(20):
        size = np.minimum(mass, size).sum() / bins
    size = max(size, min_count)
    shares = np.minimum(mass / size, 1.0)
    numbers = np.floor(np.cumsum(shares) - shares / 2).clip(max=bins - 1)
    return np.flatnonzero(np.diff(numbers)) + 1


def occupied_bins(
    histogram: tuple[np.ndarray, np.ndarray, int], kind: Kind
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The lowest value, the highest and the count of each of `fine_bins` that holds this kind."""
    fine, mass, shift = histogram
    occupied = (fine >> (32 - shift) == kind) & (mass > 0)
    lowest = values_of(fine[occupied] << shift)
    highest = values_of(((fine[occupied] + 1) << shift) - 1)
    return lowest, highest, mass[occupied]


def cycle_features(column: int) -> Iterator[Feature]:
    """A date's place in the day, the week and the year."""
    for days, bins in _CYCLES:
        edges = np.arange(1, bins) * days / bins
        yield Feature(column, Kind.DATE, tuple(edges.tolist()), cycle=days)


def category_features(column: int, described: dict[str, Any]) -> Iterator[Feature]:
    """A column with more categories than one feature has bins is spread over several."""
    shift = described["shift"]
    levels = np.array(described["levels"], np.int64)
    kinds = levels >> (32 - shift)
    if not (kinds == Kind.TEXT).any():
        return
    levels = levels[np.isin(kinds, [Kind.BLANK, Kind.TEXT])]
    for first in range(0, len(levels), BINS - 1):
        some = levels[first : first + BINS - 1]
        yield Feature(column, Kind.TEXT, levels=tuple(some.tolist()), shift=shift)


def as_json(feature: Feature) -> dict[str, Any]:
    """As the schema holds it."""
    values = {field.name: getattr(feature, field.name) for field in fields(feature)}
    return values | {"kind": int(feature.kind)}
