"""The effects of a feature's bins: estimating them from noised sums, and laying them out as trees.

The prior is a Gaussian process. Its variance is estimated for each feature, so one that says
nothing beyond the noise fades out.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fl_app.learners.trees.forest import ROOT, Forest
from fl_app.tasks.encoders.bins import BINS, OTHER, Feature

FIRST_VARIANCE = 0.03
_VARIANCES = np.array([0.003, 0.03, 0.3, 3.0])
# The prior of ordered bins has a part of each bin's own and a smooth part, whose correlation falls
# to 1 / e over `_REACH` of the bins.
_OWN, _SMOOTH, _REACH = 0.2, 2.0, 0.7


class Evidence(NamedTuple):
    """Running means of the noised sums of some bins. The first three are (outputs, bins)."""

    effects: np.ndarray
    hessians: np.ndarray
    residuals: np.ndarray  # the negated gradients, less what the steps since have explained
    noise: np.ndarray  # (bins,) the variance that is left in those means

    def of_bins(self, span: slice) -> "Evidence":
        """That of one feature."""
        return Evidence(*(array[..., span] for array in self))

    @property
    def curvatures(self) -> np.ndarray:
        """The hessians, kept away from zero by as much as the noise could have moved them."""
        return self.hessians.clip(min=0) + np.sqrt(self.noise) / 2

    @property
    def effect_size(self) -> float:
        """The root mean square of the effects over the rows."""
        return float(np.sqrt(np.average(self.effects**2, weights=self.curvatures)))

    def posterior_means(self, feature: Feature, variances: np.ndarray) -> np.ndarray:
        """(outputs, bins) under priors of these (outputs,) variances."""
        prior = variances[:, None, None] * self._prior(feature)
        return (prior @ np.linalg.solve(prior + self._errors, self._observed))[..., 0]

    def prior_variances(self, feature: Feature) -> np.ndarray:
        """(outputs,) the geometric mean of some variances, weighted by marginal likelihood."""
        covariances = _VARIANCES[:, None, None, None] * self._prior(feature) + self._errors
        misfits = (self._observed * np.linalg.solve(covariances, self._observed)).sum(axis=(2, 3))
        likelihoods = -(misfits + np.linalg.slogdet(covariances).logabsdet) / 2
        weights = np.exp(likelihoods - likelihoods.max(axis=0))
        return np.exp(np.log(_VARIANCES) @ weights / weights.sum(axis=0))

    @property
    def _observed(self) -> np.ndarray:
        """(outputs, bins, 1) where a Newton step without a prior would put the effects."""
        return (self.effects + self.residuals / self.curvatures)[..., None]

    @property
    def _errors(self) -> np.ndarray:
        """(outputs, bins, bins) the covariance of `_observed`, from sampling and from noise."""
        variances = (self.curvatures + self.noise) / self.curvatures**2
        return variances[..., None] * np.eye(len(self.noise))

    def _prior(self, feature: Feature) -> np.ndarray:
        """(outputs, bins, bins) for effects whose mean over the rows is 0, as the bias has that."""
        kernel = np.eye(feature.bins)
        if feature.ordered:
            places = np.arange(OTHER + 1, feature.bins)
            smooth = np.exp(-abs(places[:, None] - places) / (_REACH * feature.bins))
            kernel[1:, 1:] = _OWN * kernel[1:, 1:] + _SMOOTH * smooth
        shares = self.curvatures / self.curvatures.sum(axis=1, keepdims=True)
        with_mean = shares @ kernel
        of_mean = (with_mean * shares).sum(axis=1)
        return kernel - with_mean[:, None] - with_mean[:, :, None] + of_mean[:, None, None]


class EffectTrees:
    """For each feature a tree that halves its bins until each has a leaf."""

    def __init__(self, features: list[Feature]) -> None:
        sizes = [feature.bins for feature in features]
        firsts = np.cumsum([0, *sizes])
        self.spans = [slice(first, stop) for first, stop in pairwise(firsts)]
        self.feature_of_bin = np.repeat(np.arange(len(sizes)), sizes)

        splits: list[tuple[int, int, int, int]] = []
        pending = [(ROOT, span.start, span.stop) for span in self.spans]
        for parent, first, stop in pending:  # which grows meanwhile
            if stop - first > 1:
                middle, left = (first + stop) // 2, 2 * len(splits)
                splits.append((parent, first, middle, stop))
                pending += [(left, first, middle), (left + 1, middle, stop)]
        table = np.array(splits)
        self._parents, self._bounds = table[:, 0], table[:, 1:]
        self._features = self.feature_of_bin[self._bounds[:, 0]]
        first_right = self._bounds[:, 1] - firsts[self._features]
        self._goes_right = np.arange(BINS) >= first_right[:, None]

    def added_to(self, forest: Forest, effects: np.ndarray, covers: np.ndarray) -> Forest:
        """The forest with these trees, from (outputs, bins) effects and the bins' weights."""
        is_leaf = np.diff(self._bounds) == 1
        values = effects.T[self._bounds[:, :2]] * is_leaf[..., None]
        left, right = np.diff(np.append(0, covers.cumsum())[self._bounds]).T
        parents = np.where(self._parents == ROOT, ROOT, self._parents + 2 * len(forest))
        right_share = (right / (left + right)).clip(0.001, 0.999)
        return forest.with_splits(parents, self._features, self._goes_right, values, right_share)
