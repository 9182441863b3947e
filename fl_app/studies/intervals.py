"""Intervals over seeds that share one data set.

The variance is that of Nadeau and Bengio, Inference for the Generalization Error (2003).
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from fl_app.targets.significance import CONFIDENCE


def interval(
    values: ArrayLike, overlap: float, tests: int = 1, spread: ArrayLike | None = None
) -> dict[str, Any]:
    """The `mean`, `std`, `low` and `high` of (seeds,) values, without those that are NaN.

    `overlap` is the number of test rows over that of training rows. Bonferroni's rule widens the
    interval so that `tests` of them hold together. If `spread` is given, its deviation sets the
    width in place of that of the values.
    """
    defined = _defined(values)
    varied = defined if spread is None else _defined(spread)
    mean = float(defined.mean()) if len(defined) else None
    if mean is None or min(len(defined), len(varied)) < 2:
        return {"mean": mean, "std": None, "low": None, "high": None}
    quantile = stdtrit(len(varied) - 1, 1 - (1 - CONFIDENCE) / (2 * tests))
    reach = float(quantile * varied.std(ddof=1) * (1 / len(varied) + overlap) ** 0.5)
    return {
        "mean": mean,
        "std": float(defined.std(ddof=1)),
        "low": mean - reach,
        "high": mean + reach,
    }


def within(estimate: dict[str, Any], least: float, most: float) -> dict[str, Any]:
    """An `interval` without the values that its quantity cannot take."""
    if estimate["low"] is None:
        return estimate
    return estimate | {"low": max(estimate["low"], least), "high": min(estimate["high"], most)}


def _defined(values: ArrayLike) -> np.ndarray:
    numbers = np.asarray(values, float)
    return numbers[~np.isnan(numbers)]
