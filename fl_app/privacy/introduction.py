"""What a site may say about its data before the first sum, and what that costs under DP.

Names pass a Gaussian threshold: Gopi et al., Differentially Private Set Union (ICML 2020).
"""

from statistics import NormalDist

import numpy as np

from fl_app.config.settings import Dp
from fl_app.data.labels import MAX_CLASSES
from fl_app.privacy.accounting import Release, multiplier_for
from fl_app.privacy.noise import bounded_histogram, noised

_EPSILON_SHARE = 0.2  # what one release would spend alone; composed, it costs 3% more noise
_DELTA_SHARE = 1e-4


def names_releases(dp: Dp) -> list[Release]:
    """The cost of `common_names`, which reads training and held-out rows alike."""
    release = Release(_multiplier(dp), delta=dp.delta * _DELTA_SHARE)
    return [release, release._replace(held_out=True)] if dp.name == "record" else [release]


def clients_release(dp: Dp) -> Release:
    """The cost of a site's noised number of clients."""
    return Release(_multiplier(dp))


def common_names(codes: np.ndarray, units: np.ndarray, one_each: bool, dp: Dp) -> np.ndarray:
    """The codes that enough units hold. `codes` and `units` are (N,), and -1 is no name.

    `one_each` says that no unit can have more than one name, which lowers the threshold.
    """
    release = names_releases(dp)[0]
    counts = bounded_histogram(codes, units, int(codes.max(initial=-1)) + 1)
    held = np.flatnonzero(counts)
    # A name that only one unit holds has a count of at most 1.
    chance = release.delta / (1 if one_each else MAX_CLASSES)
    threshold = 1 - release.multiplier * NormalDist().inv_cdf(chance)
    return held[noised(counts[held], release.multiplier) > threshold]


def _multiplier(dp: Dp) -> float:
    assert dp.epsilon
    return multiplier_for(dp.epsilon * _EPSILON_SHARE, dp.delta)
