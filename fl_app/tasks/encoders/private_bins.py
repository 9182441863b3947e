"""The trees' bins under DP, where the counts show a column's common values at most.

Fraud lies in the tails that the noise hides. So beyond the counted quantiles come two bins for
each doubling, whatever the currency, and hidden categories get bins by their hashes.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic.dataclasses import dataclass

from fl_app.tasks.encoders.bins import (
    Binner,
    Feature,
    category_features,
    cycle_features,
    occupied_bins,
    quantile_starts,
)
from fl_app.tasks.encoders.column_cells import FINE_BITS, Kind
from fl_app.tasks.encoders.encoder import Schema
from fl_app.tasks.encoders.table import fine_bins

_QUANTILES = 32  # at most
_FLOORS_A_BIN = 2  # what a quantile's bin holds at least, in counts that noise alone could reach
# Around the magnitudes that stand out from the noise. Amounts have the longest tails.
_DOUBLINGS_BELOW, _DOUBLINGS_ABOVE, _DOUBLINGS_ABOVE_SIGNED = 1, 5, 3
_ANY_MAGNITUDE = -8, 36  # the exponents of 2, where none does
_MOST_STEPS = 32  # numbers from 0 up to this, such as hours, get a bin for each whole one
_WHOLE_COLUMN = 0.9  # of the best-counted column; one with less has hidden values
_HASH_BITS = 7


@dataclass(frozen=True)
class PrivateBinner(Binner):
    """Encodes as `Binner` does, but agrees on other bins."""

    def column_features(
        self,
        schema: Schema,
        column: int,
        fine: np.ndarray,
        described: dict[str, Any],
        min_count: float,
    ) -> Iterator[Feature]:
        coarse = schema.encoder["coarse"]
        counted = [sum(one["counts"]) for one in coarse]
        kinds = {bucket >> (32 - FINE_BITS) for bucket in coarse[column]["buckets"]}
        if not kinds:
            yield from self._unseen_features(column, described["hidden_kind"])
            return
        histogram = fine_bins(coarse[column], fine)
        for kind in sorted(kinds & {Kind.NUMBER, Kind.DATE}):
            lowest, _, mass = occupied_bins(histogram, Kind(kind))
            edges = lowest[quantile_starts(mass, _QUANTILES, _FLOORS_A_BIN * schema.floor)]
            if kind == Kind.NUMBER:
                yield self._ordered(column, Kind.NUMBER, _with_tails(edges, lowest))
            else:
                yield self._ordered(column, Kind.DATE, edges)
                yield from cycle_features(column)
        if kinds == {Kind.BLANK}:
            yield from self._unseen_features(column, Kind.NUMBER)
        elif Kind.TEXT in kinds:
            named = list(category_features(column, described))
            is_whole = counted[column] >= _WHOLE_COLUMN * max(counted)
            yield from named if named and is_whole else self._unseen_features(column, Kind.TEXT)

    def _unseen_features(self, column: int, kind: Kind) -> Iterator[Feature]:
        """Those that need no counts."""
        if kind == Kind.TEXT:
            levels = (Kind.TEXT << _HASH_BITS) + np.arange(2**_HASH_BITS)
            yield Feature(column, Kind.TEXT, levels=levels.tolist(), shift=32 - _HASH_BITS)
        elif kind == Kind.DATE:
            yield from cycle_features(column)
        else:
            yield self._ordered(column, Kind.NUMBER, _any_edges())

    def _ordered(self, column: int, kind: Kind, edges: np.ndarray) -> Feature:
        """With at most `max_bin` bins."""
        stride = max(1, -(-len(edges) // (self.max_bin - 1)))
        return Feature(column, kind, tuple(edges[stride // 2 :: stride].tolist()))


def _with_tails(quantiles: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """A number's edges, given the lowest values of the counted bins that stood out."""
    magnitudes = abs(seen[abs(seen) > 2.0**-100])
    if not len(magnitudes):
        return _any_edges()
    low, high = np.floor(np.log2([magnitudes.min(), magnitudes.max()])).astype(int)
    is_signed = seen.min() < 0
    above = _DOUBLINGS_ABOVE_SIGNED if is_signed else _DOUBLINGS_ABOVE
    grid = _half_doublings(low - _DOUBLINGS_BELOW, high + above)
    grid = np.append(-grid if is_signed else 0.0, grid)
    if not is_signed and low >= 0 and 2.0 ** (high + 1) <= _MOST_STEPS:
        quantiles = np.arange(2**low, 2 ** (high + 1) + 1.0)
    if len(quantiles):
        grid = grid[(grid < quantiles[0]) | (grid > quantiles[-1])]
    return np.union1d(grid, quantiles)


def _any_edges() -> np.ndarray:
    grid = _half_doublings(*_ANY_MAGNITUDE)
    return np.concatenate([-grid[::-4], [0.0], grid])


def _half_doublings(first: int, stop: int) -> np.ndarray:
    """1 and 1.5 times each of these powers of 2."""
    return np.outer(2.0 ** np.arange(first, min(stop, 127)), [1.0, 1.5]).ravel()
