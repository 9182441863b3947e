"""Choosing, from noised counts, a bound that leaves nearly all units' histograms as they are.

A bound of 1 would count a card or a case as one row. Counts would then be far too low, and metrics
would be those of the short cases.
"""

import numpy as np

from fl_app.privacy.noise import unit_histograms

NORMS = 2.0 ** np.arange(16)  # the bounds to choose from
_CLEAR = 3.5  # deviations of the noise
_CLIPPED_SHARE = 0.01  # of the units


def count_norms(cells: np.ndarray, units: np.ndarray, size: int) -> np.ndarray:
    """(len(NORMS),) the units by the least bound that holds their histogram. Each adds 1.

    The arguments are those of `bounded_histogram`.
    """
    unit, _, counts = unit_histograms(cells, units, size)
    squares = np.bincount(unit, counts**2)
    places = NORMS[:-1].searchsorted(np.sqrt(squares[squares > 0]))
    return np.bincount(places, minlength=len(NORMS))


def choose_norm(counts: np.ndarray, deviation: float) -> float | None:
    """From a noised total of `count_norms`. None if the noise hides how large the units are."""
    least = _CLEAR * deviation
    clear = np.where(counts > least, counts, 0.0)
    if not clear.any():
        return None
    # A stray cell far above the rest is noise, or else a few units that may be clipped.
    commonest = int(clear.argmax())
    clear[commonest:] *= np.logical_and.accumulate(clear[commonest:] > 0)
    place = int(clear.cumsum().searchsorted((1 - _CLIPPED_SHARE) * clear.sum()))
    if least > 2 * _CLIPPED_SHARE * clear.sum():  # so many may hide in the next cell
        place += 1
    return float(NORMS[min(place, len(NORMS) - 1)])
