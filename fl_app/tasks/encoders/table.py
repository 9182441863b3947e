"""Features for columns of numbers, dates, categories and blanks, from two rounds of counting.

The first round counts each column in coarse buckets: signed powers of two, or a hash's leading
bits. The second cuts the occupied buckets into fine bins. Counts need no known bounds and can
take noise, which moments cannot. Where noise hides all buckets, the second round counts just the
kinds of cells, so that a word among numbers can be noticed in prediction.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
from pydantic.dataclasses import dataclass

from fl_app.config.fields import Count
from fl_app.data.columns import column_key
from fl_app.tasks.encoders.column import (
    HIDDEN,
    Column,
    band_cuts,
    centre_and_scale,
    columns_of,
    common_levels,
    recurring_categories,
)
from fl_app.tasks.encoders.column_cells import (
    FINE_BITS,
    Kind,
    codes,
    from_origin,
    map_cells,
    places,
    values_of,
)
from fl_app.tasks.encoders.layout import Layout
from fl_app.tasks.encoders.yes_no import (
    counted_in_one_spelling,
    in_one_spelling,
    spells_answers_variously,
)
from fl_app.tasks.rows import Features, Inputs
from fl_app.tasks.task import Rows, Schema, Task

_BUCKETS = len(Kind) << (32 - FINE_BITS)
_MAX_BINS_IN_ALL = 2**22
_MIN_LEVELS, _LEVELS_IN_ALL = 256, 2**15  # the columns share the latter
# Numbers beyond `_FAR` whose scale is less than `_BLURRED` bins are counted again.
_FAR, _BLURRED = 10_000, 8


@dataclass(frozen=True)
class TableEncoder(Task):
    """A task's counting and encoding of `Schema.columns`, which tables and journeys share."""

    bins: Count
    scale: bool = True

    @property
    def steps(self) -> int:
        return 2

    def sizes(self, schema: Schema, step: int) -> list[int]:
        if step == 0:
            return [_BUCKETS] * len(schema.columns)
        coarse = schema.encoder.get("coarse", ())
        return [len(column["buckets"]) << column["bits"] or len(Kind) for column in coarse]

    def cells(self, rows: Rows, schema: Schema, step: int) -> Iterator[np.ndarray]:
        for number, origin in enumerate(self._origins(schema, step)):
            if step == 0:
                place = partial(_buckets_of, origin=origin)
            else:
                place = partial(_fine_bins_of, coarse=schema.encoder["coarse"][number])
            yield map_cells(place, rows, column_key(schema.columns[number])).astype(np.int64)

    def agree(
        self, schema: Schema, step: int, counts: list[np.ndarray], min_count: float
    ) -> dict[str, Any]:
        if step == 0:
            bins = min(self.bins, _MAX_BINS_IN_ALL // max(1, len(counts)))
            pairs = zip(counts, self._origins(schema, step), strict=True)
            noised = not min_count
            return {"coarse": [_coarse(counted, bins, origin, noised) for counted, origin in pairs]}
        columns = [
            self.describe(coarse, fine, min_count, len(counts))
            for coarse, fine in zip(schema.encoder["coarse"], counts, strict=True)
        ]
        return {"columns": list(map(asdict, columns))}

    def counts_again(self, schema: Schema) -> bool:
        return any(map(self._is_blurred, columns_of(schema).values()))

    def features(self, schema: Schema) -> int:
        return sum(column.numbers + len(column.levels) for column in columns_of(schema).values())

    def encode(self, rows: Rows, schema: Schema) -> Inputs:
        return self.features_of(rows, schema)

    def sources(self, schema: Schema) -> list[str]:
        """For each feature, the name of its column."""
        named = list(zip(schema.columns, columns_of(schema).values(), strict=True))
        numbers = [name for name, column in named for _ in range(column.numbers)]
        return numbers + [name for name, column in named for _ in column.levels]

    def unseen(self, rows: Rows, schema: Schema) -> tuple[int, int]:
        unseen = total = 0
        for key, column in columns_of(schema).items():
            cells = rows[key]
            kinds = [Kind.TEXT] if column.number else [Kind.TEXT, Kind.NUMBER]
            cells = cells[np.isin(cells["kind"], kinds)]
            unseen += int((column.level(cells) < 0).sum())
            total += len(cells)
        return unseen, total

    def recognised(self, rows: Rows, schema: Schema) -> dict[str, int]:
        found = {}
        for name, (key, column) in zip(schema.columns, columns_of(schema).items(), strict=True):
            cells, scaled = rows[key], np.zeros(len(Kind), bool)
            scaled[[Kind.NUMBER, Kind.DATE]] = bool(column.number), bool(column.date)
            if (column.numbers or column.levels) and not column.hidden:
                others = cells[~scaled[cells["kind"]]]
                found[name] = len(cells) - int((column.level(others) < 0).sum())
        return found

    def features_of(self, rows: Rows, schema: Schema) -> Features:
        """The columns' features, to which a subclass's `encode` may add others."""
        layout = schema.cached("layout", lambda: Layout(columns_of(schema), self.scale))
        return layout.features(rows)

    def _origins(self, schema: Schema, step: int) -> list[float]:
        """What is taken off each column's numbers before they are counted."""
        if step:
            return [coarse.get("origin", 0.0) for coarse in schema.encoder["coarse"]]
        origins = [0.0] * len(schema.columns)
        for place, column in enumerate(columns_of(schema).values()):  # from the count before
            centre = column.number[0] if column.number and self._is_blurred(column) else 0.0
            origins[place] = column.origin + round(centre)
        return origins

    def _is_blurred(self, column: Column) -> bool:
        """Whether its numbers fill only a few bins, as those of 1,700,000,000 ± 100 do."""
        if not (column.number and self.scale):
            return False
        centre, scale = column.number
        bin_width = abs(centre) * 2.0 ** (column.shift - FINE_BITS)
        return abs(centre) > _FAR and scale < _BLURRED * bin_width

    def describe(
        self,
        coarse: dict[str, Any],
        fine: np.ndarray,
        min_count: float,
        columns: int,
        rare: bool = False,
    ) -> Column:
        """One of so many columns, from its two counts. With `rare`, it keeps rare categories."""
        if not coarse["buckets"]:
            return replace(HIDDEN, hidden_kind=Kind(int(fine.argmax())))
        bins, mass, shift = fine_bins(coarse, fine)
        kinds, rows = bins >> (32 - shift), float(mass.sum())
        origin = coarse.get("origin", 0.0)
        is_number, is_date = (kinds == Kind.NUMBER) & (mass > 0), kinds == Kind.DATE
        if min_count:  # noised counts are not taken again
            is_number[is_number] = ~_placeholders(bins[is_number], mass[is_number], shift, origin)
        number = centre_and_scale(bins[is_number], mass[is_number], shift)
        date = centre_and_scale(bins[is_date], mass[is_date], shift)
        common = common_levels(bins, fine, rows, shift, min_count)
        if rare:
            common |= recurring_categories(bins, fine, shift, min_count)
        most = max(_MIN_LEVELS, _LEVELS_IN_ALL // columns)
        if not self.scale:
            common &= kinds != Kind.NUMBER
        levels = np.sort(bins[common][np.argsort(-fine[common], kind="stable")[:most]])
        # Under DP a bin's mass includes its hidden neighbours', which would later look like drift.
        seen = np.where(fine > 0, np.minimum(fine, mass), mass)
        bins, seen = bins[seen > 0], seen[seen > 0]
        rest = places(levels, bins) < 0
        cuts = band_cuts(bins[rest], seen[rest], shift)
        column = Column(number, date, shift, levels.tolist(), origin, cuts)
        shares = np.bincount(column.group(bins), seen, len(levels) + len(cuts) + 1) / seen.sum()
        column = replace(column, answers=coarse.get("answers", False))
        return replace(column, shares=shares.round(6).tolist(), rows=round(seen.sum()))


def fine_bins(coarse: dict[str, Any], fine: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """A column's fine bins as ascending `codes(cells) >> shift`, the rows in each, and `shift`."""
    bits = coarse["bits"]
    fine = fine.reshape(-1, 1 << bits)
    bins = (np.array(coarse["buckets"], np.int64)[:, None] << bits) + np.arange(1 << bits)
    # Noise can empty a bucket's bins; its coarse count is then spread evenly.
    shape = fine + (fine.sum(axis=1, keepdims=True) == 0)
    is_recounted = coarse.get("answers") and fine.any()
    counts = fine.sum(axis=1) if is_recounted else np.array(coarse["counts"])
    mass = shape * (counts / shape.sum(axis=1))[:, None]
    return bins.ravel(), mass.ravel(), FINE_BITS - bits


def _codes_from(cells: np.ndarray, origin: float) -> np.ndarray:
    return codes(from_origin(cells, origin) if origin else cells).view(np.int64)


def _buckets_of(cells: np.ndarray, origin: float) -> np.ndarray:
    """(N,): each cell's place in the first count."""
    return (_codes_from(cells, origin) >> FINE_BITS).astype(np.int16)


def _fine_bins_of(cells: np.ndarray, coarse: dict[str, Any]) -> np.ndarray:
    """(N,): each cell's place in the second count, or -1."""
    if coarse.get("answers"):
        cells = in_one_spelling(cells)
    if not coarse["buckets"]:
        return cells["kind"]
    bits = coarse["bits"]
    bins = _codes_from(cells, coarse.get("origin", 0.0)) >> (FINE_BITS - bits)
    firsts = np.full(_BUCKETS, -(1 << bits), np.int32)
    firsts[coarse["buckets"]] = np.arange(len(coarse["buckets"])) << bits
    found = firsts.take(bins >> bits)
    found += bins.astype(np.int32) & ((1 << bits) - 1)
    return np.maximum(found, -1)


def _placeholders(bins: np.ndarray, mass: np.ndarray, shift: int, origin: float) -> np.ndarray:
    """Which of the ascending bins is the 0 for "never" beside numbers such as 1.7e9 ± 100."""
    found = np.zeros(len(bins), bool)
    if len(bins) > 1 and 2 * mass[0] < mass.sum():
        first, second, last = values_of(bins[[0, 1, -1]] << shift) + origin
        may_vary = last > second or not origin  # only a count from an origin can tell
        found[0] = may_vary and second > max(_FAR, 2 * first, 100 * (last - second))
    return found


def _coarse(histogram: np.ndarray, bins: int, origin: float, noised: bool) -> dict[str, Any]:
    """A column's occupied buckets, and by how many bits the next count cuts each."""
    answers = spells_answers_variously(histogram, noised)
    occupied = histogram != 0
    if answers:  # the emptied buckets stay, since other words may share them
        histogram = counted_in_one_spelling(histogram)
    buckets = np.flatnonzero(occupied | (histogram != 0))
    bits = min(FINE_BITS, max(1, bins // max(1, len(buckets))).bit_length() - 1)
    counts = histogram[buckets].tolist()
    coarse = {"buckets": buckets.tolist(), "counts": counts, "bits": bits, "origin": origin}
    return coarse | {"answers": answers}
