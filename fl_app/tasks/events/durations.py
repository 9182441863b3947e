"""A duration, learnt as classes of about equally many events.

Durations are counted on a fixed grid of cells. Neighbouring cells make up a class, and the
predicted chances of the classes give a median and an interval.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from fl_app.tasks.events.log import DAY

_CLASSES = 32
_PER_DOUBLING = 16
# In days. The first cell holds zero alone, and the second the rest below a second. From there
# each is 4% longer than the last, up to 60 years.
EDGES = np.append([0, 0], 2 ** (np.arange(495) / _PER_DOUBLING)) / DAY
CELLS = len(EDGES) - 1
INTERVAL = 0.1, 0.9

# What stands for the classes until the parties have counted, as in `inspect`.
_SPANS = {
    "under a minute": 1 / 1440,
    "minutes": 1 / 24,
    "hours": 1,
    "days": 7,
    "weeks": 30,
    "months": np.inf,
}
SPAN_NAMES = tuple(_SPANS)


def spans(days: np.ndarray) -> pd.Categorical:
    """Each duration in a word, or a blank for NaN."""
    codes = np.searchsorted(list(_SPANS.values()), days, side="right")
    return pd.Categorical.from_codes(np.where(np.isnan(days), -1, codes), pd.Index(SPAN_NAMES))


def cells_of(days: np.ndarray) -> np.ndarray:
    """Each duration's cell of the grid, or -1 for NaN."""
    cells = np.searchsorted(EDGES[1:-1], days)
    return np.where(np.isnan(days), -1, cells)


def median(counts: np.ndarray) -> float:
    """In days, of the durations in a histogram over the grid or over equal groups of its cells."""
    reached = np.append(0, counts.cumsum())
    cell = max(1, int(np.searchsorted(reached, reached[-1] / 2)))
    edges = EDGES[:: CELLS // len(counts)]
    return float(
        np.interp(reached[-1] / 2, reached[cell - 1 : cell + 1], edges[cell - 1 : cell + 1])
    )


@dataclass(frozen=True)
class DurationClasses:
    """The classes that a federation's histogram of durations gives."""

    counts: tuple[float, ...]  # for each cell of the grid
    starts: tuple[int, ...]  # the first cell of each class

    @classmethod
    def of(cls, counts: np.ndarray) -> Self:
        """From a histogram over the grid or over equal groups of its cells."""
        group = CELLS // len(counts)
        counts = np.repeat(counts / group, group)
        quantiles = np.searchsorted(_shares_below(counts), np.arange(_CLASSES) / _CLASSES)
        # Zero is a class of its own. With the last cell there are at least three.
        starts = np.union1d(quantiles.clip(max=CELLS - 1), [0, 1, CELLS - 1])
        return cls(tuple(counts.round(2).tolist()), tuple(starts.tolist()))

    @property
    def names(self) -> tuple[str, ...]:
        """Each class by its longest duration."""
        limits = EDGES[list(self.starts[1:])]
        return (*(f"up to {days:.3g} days" for days in limits), "longer")

    def indices(self, days: np.ndarray) -> np.ndarray:
        """Each duration's class, or -1 for NaN."""
        return np.searchsorted(self.starts, cells_of(days), side="right") - 1

    def quantile(self, chances: np.ndarray, level: float) -> np.ndarray:
        """(N,) days, from the chances (N, classes). Within a class, durations lie as counted."""
        reached = chances.cumsum(axis=1)
        chosen = (reached >= level).argmax(axis=1)
        rows = np.arange(len(chances))
        within = 1 - (reached[rows, chosen] - level) / chances[rows, chosen]
        bounds = self._below[[*self.starts, CELLS]]
        return np.interp(bounds[chosen] + within * np.diff(bounds)[chosen], self._below, EDGES)

    @cached_property
    def _below(self) -> np.ndarray:
        return _shares_below(np.array(self.counts))


def _shares_below(counts: np.ndarray) -> np.ndarray:
    """(CELLS + 1,): the share of the durations below each edge, strictly rising."""
    reached = np.append(0, (counts + 1e-6).cumsum())
    return reached / reached[-1]
