"""Finding how a numeric label is distributed, from histograms that zoom in on where it lies."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Sensitivity, Shapes
from fl_app.protocol.shard import Shard
from fl_app.targets.quantity import Quantity
from fl_app.tasks.numeric_labels import LARGEST_LABEL, QUANTITY

NOISED_COUNTS = 2
_EXACT_COUNTS = 4  # at most
_SMALLEST = 2.0**-60  # a smaller label is taken for 0
_EXACT_BINS, _NOISED_BINS = 4096, 24  # that each further count divides the occupied ones into
_RESOLVED_SHARE = 0.01  # of the deviation: the width of a typical row's bin that is fine enough


@dataclass(frozen=True, eq=False)
class CountLabels(Query):
    """The training rows whose label lies in each of some disjoint, ascending bins."""

    starts: np.ndarray  # (bins,)
    stops: np.ndarray  # (bins,)

    def shapes(self, plan: Plan) -> Shapes:
        return {"rows": (len(self.starts),)}

    def compute(self, shard: Shard) -> Arrays:
        rows = shard.rows(Split.TRAIN)
        numbers = shard.population.rows[QUANTITY][rows]
        bins = np.searchsorted(self.starts, numbers, side="right") - 1
        bins[numbers >= self.stops[bins]] = -1
        return {"rows": shard.protection.histogram(bins, shard.units(rows), len(self.starts))}

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(1.0)


def find_quantity(count: Callable[[Query], Arrays], exact: bool, remedy: str) -> Quantity:
    """`count` gives a query's totals, with zeros for what noise alone could have filled."""
    octaves = 2.0 ** np.arange(np.log2(_SMALLEST), np.log2(LARGEST_LABEL) + 1)
    edges = np.concatenate([-octaves[::-1], octaves])
    bins = CountLabels(edges[:-1], edges[1:])
    counts = count(bins)["rows"]
    if not counts.any():
        raise UserError(f"The noise hides the label's size; finding it takes {remedy}.")
    for _ in range((_EXACT_COUNTS if exact else NOISED_COUNTS) - 1):
        parts = (_EXACT_BINS if exact else _NOISED_BINS) // int(np.count_nonzero(counts))
        if parts < 2:
            break
        finer = _divided(bins, counts, parts)
        finer_counts = count(finer)["rows"]
        if finer_counts.sum() < 0.9 * counts.sum():  # the noise hides too many of them
            break
        bins, counts = finer, finer_counts
        if _is_resolved(bins, counts):
            break
    if not exact and np.count_nonzero(counts) == 1:
        log.warning(
            "Under dp nearly all labels look alike, so the shared model may learn little. If they "
            "vary by only a small part of their size, subtract a typical one from all."
        )
    if not exact:  # few and wide bins, over which the labels are taken to be spread evenly
        parts = _EXACT_BINS // len(counts) + 1
        bins, counts = _divided(bins, counts, parts), np.repeat(counts[counts > 0], parts)
    return Quantity.of(_middles(bins), counts)


def _divided(bins: CountLabels, counts: np.ndarray, parts: int) -> CountLabels:
    """Each occupied bin in so many equal parts."""
    edges = np.linspace(bins.starts[counts > 0], bins.stops[counts > 0], parts + 1, axis=1)
    return CountLabels(edges[:, :-1].ravel(), edges[:, 1:].ravel())


def _middles(bins: CountLabels) -> np.ndarray:
    middles = (bins.starts + bins.stops) / 2
    return np.where(abs(middles) < _SMALLEST, 0.0, middles)


def _is_resolved(bins: CountLabels, counts: np.ndarray) -> bool:
    """Not so for labels such as a million and a bit, which still share a few bins."""
    width = np.average(bins.stops - bins.starts, weights=counts)
    variance = np.cov(_middles(bins), aweights=counts, ddof=0)
    return bool(width < _RESOLVED_SHARE * variance**0.5)
