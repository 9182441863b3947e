"""A duration, learnt as classes of about equally many events.

Durations are counted on a fixed grid of cells. Neighbouring cells make up a class, and the
predicted chances of the classes give a median and an interval.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fl_app.data.labels import categorical
from fl_app.jobs.journeys.event_log import DAY

PER_DOUBLING = 16
# In days. The first cell holds zero alone, and the second the rest up to a second. From there
# each is 4% longer than the last, up to 60 years.
EDGES = np.append([0, 0], 2 ** (np.arange(495) / PER_DOUBLING)) / DAY
CELLS = len(EDGES) - 1
DOUBLINGS = CELLS // PER_DOUBLING  # the size of a coarse histogram, whose counts can take noise

_CLASSES = 32
QUANTILES = {"prediction": 0.5, "low": 0.1, "high": 0.9}
# The name of the class that ends with each cell.
_NAMES = [*(f"up to {days:.3g} days" for days in EDGES[1:-1]), "longer"]
_LAST_CELLS = {name: cell for cell, name in enumerate(_NAMES)}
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
    return categorical(np.where(np.isnan(days), -1, codes), SPAN_NAMES)


def cells_of(days: np.ndarray, size: int = CELLS) -> np.ndarray:
    """Each duration's cell in a histogram of `CELLS` or `DOUBLINGS` entries, or -1 for NaN."""
    cells = np.searchsorted(EDGES[1:-1], days) // (CELLS // size)
    return np.where(np.isnan(days), -1, cells)


def median(counts: np.ndarray) -> float:
    """The median in days of a histogram of `CELLS` or `DOUBLINGS` entries; 0 if it is empty."""
    return float(np.interp(0.5, _shares_below(counts), EDGES)) if counts.any() else 0.0


def class_names(counts: np.ndarray) -> tuple[str, ...]:
    """The classes for a histogram: at its quantiles, or one for each entry of a coarse one."""
    if len(counts) == DOUBLINGS:
        lasts = np.arange(PER_DOUBLING - 1, CELLS, PER_DOUBLING)
    else:
        lasts = np.searchsorted(_shares_below(counts)[1:-1], np.arange(1, _CLASSES) / _CLASSES)
    # Zero is a class of its own. With the last two cells there are at least three.
    return tuple(_NAMES[cell] for cell in np.union1d(lasts, [0, CELLS - 2, CELLS - 1]))


def classes_among(names: Sequence[str]) -> tuple[str, ...]:
    """Those of the names that `class_names` can give, the shortest duration first."""
    return tuple(sorted(_LAST_CELLS.keys() & names, key=_LAST_CELLS.__getitem__))


def class_of(days: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Each duration's place among the classes, or -1 for NaN."""
    lasts = [_LAST_CELLS[name] for name in classes]
    return np.where(np.isnan(days), -1, np.searchsorted(lasts, cells_of(days)))


class Estimator:
    """Turns the chances of the classes into days. Within a class, durations lie as counted."""

    def __init__(self, classes: Sequence[str], counts: Sequence[float]) -> None:
        self.below = _shares_below(np.array(counts))
        self.bounds = self.below[[0, *(_LAST_CELLS[name] + 1 for name in classes)]]

    def estimate(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        """The median as `prediction`, and an 80% interval from `low` to `high`; each is (N,)."""
        odds = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
        chances = odds / odds.sum(axis=1, keepdims=True)
        return {name: self._quantile(chances, level) for name, level in QUANTILES.items()}

    def _quantile(self, chances: np.ndarray, level: float) -> np.ndarray:
        reached = chances.cumsum(axis=1)
        rows = np.arange(len(chances))
        chosen = (reached >= level).argmax(axis=1)
        beyond = (reached[rows, chosen] - level) / chances[rows, chosen]
        shares = self.bounds[chosen + 1] - beyond * np.diff(self.bounds)[chosen]
        return np.interp(shares, self.below, EDGES)


def _shares_below(counts: np.ndarray) -> np.ndarray:
    """(CELLS + 1,): the share of the durations below each edge, strictly rising."""
    group = CELLS // len(counts)
    reached = np.append(0, np.repeat(counts / group + 1e-6, group).cumsum())
    return reached / reached[-1]
