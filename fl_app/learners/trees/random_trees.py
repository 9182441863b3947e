"""Trees whose splits are drawn at random (Maddock et al., CCS 2022).

Under DP they learn how columns interact, from nothing but the sums in their leaves.
"""

from typing import NamedTuple, Self

import numpy as np

from fl_app.learners.trees.forest import ROOT, Forest
from fl_app.tasks.encoders.bins import BINS, OTHER, Feature

TREES = 10  # a round
_DEPTH = 4
LEAVES = 2**_DEPTH


class RandomTrees(NamedTuple):
    """Full trees, listed level by level. The children of split s are `TREES` + 2s and the next."""

    feature: np.ndarray  # (splits,)
    goes_right: np.ndarray  # (splits, BINS) bool

    @classmethod
    def draw(
        cls,
        features: list[Feature],
        chances: np.ndarray,
        weights: list[np.ndarray],
        random: np.random.Generator,
    ) -> Self:
        """Features by their `chances`, and the bins at which numbers are cut by their `weights`."""
        chosen = random.choice(len(features), TREES * (LEAVES - 1), p=chances)
        goes_right = np.zeros((len(chosen), BINS), bool)
        for rule, place in zip(goes_right, chosen, strict=True):
            feature, own = features[place], weights[place]
            if not feature.ordered:
                rule[random.permutation(feature.bins)[::2]] = True
                continue
            between = np.minimum(own[:-1], own[1:])
            between[OTHER] = own[OTHER]
            first_right = 1 + random.choice(len(between), p=between / between.sum())
            rule[first_right:] = True
            rule[OTHER] = first_right > 1 and random.random() < 0.5
        return cls(chosen, goes_right)

    def leaves(self, bins: np.ndarray) -> np.ndarray:
        """(TREES, N) the leaf, from 0 up, in which each row of (features, N) bins ends."""
        rows = np.arange(bins.shape[1])
        leaves = np.empty((TREES, len(rows)), np.uint8)
        goes_right = self.goes_right.astype(bool)
        for tree in range(TREES):
            split = np.full(len(rows), tree)
            for _ in range(_DEPTH):
                split = TREES + 2 * split + goes_right[split, bins[self.feature[split], rows]]
            leaves[tree] = split - TREES * (LEAVES - 1) - tree * LEAVES
        return leaves

    def added_to(self, forest: Forest, values: np.ndarray, covers: np.ndarray) -> Forest:
        """The forest with these trees, from the (outputs, all leaves) values and their weights."""
        splits = len(self.feature)
        by_node = np.zeros((2 * splits, forest.outputs))
        by_node[-len(covers) :] = values.T
        levels = [covers]
        for _ in range(_DEPTH - 1):
            levels.insert(0, levels[0][0::2] + levels[0][1::2])
        left, right = np.concatenate(levels).reshape(-1, 2).T
        parent = 2 * len(forest) + np.arange(splits) - TREES
        parent[:TREES] = ROOT
        value, right_share = by_node.reshape(splits, 2, -1), right / (left + right)
        return forest.with_splits(parent, self.feature, self.goes_right, value, right_share)
