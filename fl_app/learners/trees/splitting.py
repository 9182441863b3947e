"""The best split of each open node on one feature, by the gain of XGBoost (Chen and Guestrin).

`sums` always has gradients and hessians on its first axis, outputs on its second and nodes on its
third.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fl_app.learners.trees.settings import TreeSettings
from fl_app.tasks.encoders.bins import OTHER

_FEW_CATEGORIES = 8  # so many split as one against the rest only
_CATEGORY_SMOOTHING = 10.0  # of hessian, which moves rare categories to the middle of the order
_NOISE_GAIN = 2 / np.pi  # what each category adds to the gain of the best set if none matters


class Splits(NamedTuple):
    """One split for each of n nodes."""

    gain: np.ndarray  # (n,); -inf where no split is allowed
    goes_right: np.ndarray  # (n, bins) bool
    sums: np.ndarray  # (2, outputs, n, 2): of the left and the right child


@dataclass(frozen=True)
class Objective:
    """What a child's sums are worth."""

    settings: TreeSettings
    # (n, 1): the range of steps that keeps monotone constraints, or None without any.
    lowest: np.ndarray | None = None
    highest: np.ndarray | None = None

    def step(self, sums: np.ndarray) -> np.ndarray:
        """Newton's step for (2, outputs, n, k) sums, as (outputs, n, k)."""
        gradient, hessian = self._regularised(sums)
        step = -gradient / hessian
        return step if self.lowest is None else step.clip(self.lowest, self.highest)

    def score(self, sums: np.ndarray) -> np.ndarray:
        """(n, k): twice the fall in loss that the step promises."""
        gradient, hessian = self._regularised(sums)
        if self.lowest is None:
            return (gradient * gradient / hessian).sum(axis=0)
        step = self.step(sums)
        return -(step * (2 * gradient + hessian * step)).sum(axis=0)

    def gains(self, right: np.ndarray, total: np.ndarray, direction: int = 0) -> np.ndarray:
        """(n, k), for k candidates given by their right child's sums."""
        left = total - right
        gains = self.score(left) + self.score(right) - self.score(total)
        lighter = np.minimum(left[1].sum(axis=0), right[1].sum(axis=0))
        allowed = lighter >= self.settings.min_child_weight
        if direction:
            allowed &= direction * (self.step(right) - self.step(left))[0] >= 0
        return np.where(allowed, gains, -np.inf)

    def _regularised(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gradient, hessian = sums
        if self.settings.reg_alpha:
            gradient = gradient - gradient.clip(-self.settings.reg_alpha, self.settings.reg_alpha)
        return gradient, hessian + max(self.settings.reg_lambda, 1e-9)


def split_ordered(sums: np.ndarray, objective: Objective, direction: int) -> Splits:
    """The best cut of (2, outputs, n, bins) histograms, with blanks on the better side.

    With a `direction` of 1 or -1, the model may only rise or fall with the feature.
    """
    bins = sums.shape[-1]
    below = np.cumsum(sums, axis=-1)
    total, blank = below[..., -1:], sums[..., :1]
    # Candidate c sends the bins above c right. Candidate bins + c sends the blanks with them.
    right = total - below
    if blank.any():
        right = np.concatenate([right, right + blank], axis=-1)
    gains = objective.gains(right, total, direction)
    best = gains.argmax(axis=1)
    children = _children(right, total, best)

    goes_right = np.arange(bins) > (best % bins)[:, None]
    # Where training has no blanks, they follow most of the rows.
    left_hessian, right_hessian = children[1].sum(axis=0).T
    has_blanks = blank[1].any(axis=(0, 2))
    goes_right[:, OTHER] = np.where(has_blanks, best >= bins, right_hessian > left_hessian)
    return Splits(gains.max(axis=1), goes_right, children)


def split_categories(sums: np.ndarray, objective: Objective) -> Splits:
    """The best category, or set of categories, against the rest."""
    total = sums.sum(axis=-1, keepdims=True)
    gains = objective.gains(sums, total)
    best = gains.argmax(axis=1)
    goes_right = np.arange(sums.shape[-1]) == best[:, None]
    single = Splits(gains.max(axis=1), goes_right, _children(sums, total, best))
    if sums.shape[-1] <= _FEW_CATEGORIES:
        return single
    return _better(single, _split_sets(sums, total, objective))


def _split_sets(sums: np.ndarray, total: np.ndarray, objective: Objective) -> Splits:
    """Order the categories by their step, and cut that order (Fisher, 1958)."""
    gradient, hessian = sums
    surplus = gradient - hessian * total[0] / (total[1] + 1e-9)
    ratios = surplus / (hessian + _CATEGORY_SMOOTHING)
    # With several outputs, the one that the categories tell most about gives the order.
    output = (surplus * ratios).sum(axis=2).argmax(axis=0)
    order = ratios[output, np.arange(len(output))].argsort(axis=1, kind="stable")
    right = np.cumsum(np.take_along_axis(sums, order[None, None], axis=-1), axis=-1)
    gains = objective.gains(right, total)
    best = gains.argmax(axis=1)
    children = _children(right, total, best)

    goes_right = order.argsort(axis=1) <= best[:, None]
    # Categories that the node has not seen follow most of the rows.
    seen = hessian.any(axis=0)
    left_hessian, right_hessian = children[1].sum(axis=0).T
    goes_right = np.where(seen, goes_right, (right_hessian > left_hessian)[:, None])
    return Splits(gains.max(axis=1) - _NOISE_GAIN * seen.sum(axis=1), goes_right, children)


def _children(right: np.ndarray, total: np.ndarray, best: np.ndarray) -> np.ndarray:
    chosen = right[:, :, np.arange(len(best)), best, None]
    return np.concatenate([total - chosen, chosen], axis=-1)


def _better(first: Splits, second: Splits) -> Splits:
    wins = (second.gain > first.gain)[:, None]
    return Splits(
        np.maximum(first.gain, second.gain),
        np.where(wins, second.goes_right, first.goes_right),
        np.where(wins, second.sums, first.sums),
    )
