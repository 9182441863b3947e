"""Boosting under DP, with trees whose splits are drawn at random (Maddock et al., CCS 2022).

Choosing splits from noised histograms would spend the budget on thousands of cells. Here a round
only asks for the sums in the leaves of a few new trees.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.learners.trees import loops
from fl_app.learners.trees.boosting import TreeLearner
from fl_app.learners.trees.forest import ROOT, Forest
from fl_app.learners.trees.margins import Margins, margins_at
from fl_app.learners.trees.tree_options import TreeSettings
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Sensitivity, Shapes, Sum
from fl_app.protocol.shard import Shard
from fl_app.randomness import generator
from fl_app.targets.losses import LogLoss, prior_margins, probabilities
from fl_app.tasks.encoders.bins import BINS, Feature, features_of

HESSIAN_SCALE = 3.33  # the largest at which a row's gradient and hessian keep a norm of 1

TREES_PER_ROUND = 10
_PRIOR_HESSIAN = 5.0  # deviations of the noise; it shrinks the leaves that noise would rule
_LONGEST_STEP = 2.0
_EXPLORING = 0.2  # the share of the splits whose feature is drawn without regard to past gains


@dataclass(frozen=True, eq=False)
class LeafSums(Query):
    """Gradients and scaled hessians under `forest`, by the node of `trees` in which a row ends."""

    forest: Arrays
    trees: Arrays  # a second forest, whose values do not matter

    def shapes(self, plan: Plan) -> Shapes:
        outputs = plan.schema.target.outputs
        return {"sums": (2, outputs, 2 * len(Forest.of(self.trees)))}

    def sensitivity(self, plan: Plan) -> Sensitivity:
        # A row ends in one node of each tree.
        return Sensitivity(plan.protection.clip * math.sqrt(len(Forest.of(self.trees).entrances)))

    def compute(self, shard: Shard) -> Arrays:
        rows = shard.rows(Split.TRAIN)
        margins = margins_at(shard, rows, Forest.of(self.forest))
        loss = shard.plan.schema.target.loss
        gradients = loss.gradients(margins.values, shard.examples.labels[rows])
        derivatives = np.concatenate([gradients, HESSIAN_SCALE * loss.hessians(gradients)])
        # Crafted values can overflow for chosen rows, and a NaN would show that one is there.
        derivatives = np.nan_to_num(derivatives)
        norms = np.linalg.norm(derivatives, axis=0)
        derivatives *= shard.protection.clip_factors(norms)
        # The rows of one protected unit share its bound.
        _, unit, sizes = np.unique(shard.units(rows), return_inverse=True, return_counts=True)
        derivatives /= sizes[unit]

        sums = np.zeros((len(derivatives), 2 * len(Forest.of(self.trees))))
        for leaves in self.leaves(margins):
            for total, values in zip(sums, derivatives, strict=True):
                total += np.bincount(leaves, values, len(total))
        return {"sums": sums.reshape(2, len(gradients), -1)}

    def leaves(self, margins: Margins) -> np.ndarray:
        """(trees, N): the node in which each row ends."""
        trees = Forest.of(self.trees)
        trees.check(len(margins.bins), len(margins.values))
        nodes = np.repeat(trees.entrances[:, None], margins.bins.shape[1], axis=1)
        unused = np.zeros_like(margins.values)
        loops.descend(trees.routes, margins.bins, nodes, trees.depth(), unused)
        return nodes


class _NodeSums(NamedTuple):
    """The federation's noised totals."""

    gradient: np.ndarray  # (outputs, nodes)
    hessian: np.ndarray  # (outputs, nodes)
    deviation: float  # of the noise in a leaf's gradient


class _RandomSplits(NamedTuple):
    """Full trees, listed level by level, so that their leaves are the last nodes."""

    feature: np.ndarray  # (n,)
    goes_right: np.ndarray  # (n, BINS)

    @property
    def levels(self) -> np.ndarray:
        """(n,): each split's level, with the roots at 0."""
        return np.log2(np.arange(len(self.feature)) // TREES_PER_ROUND + 1).astype(int)

    def added_to(self, forest: Forest, value: np.ndarray, right_share: np.ndarray) -> Forest:
        """The forest with these trees; see `Forest.with_splits`."""
        parent = 2 * len(forest) + np.arange(len(self.feature)) - TREES_PER_ROUND
        parent[:TREES_PER_ROUND] = ROOT
        return forest.with_splits(parent, self.feature, self.goes_right, value, right_share)


class PrivateTreeLearner(TreeLearner):
    """The state is a forest, and what each feature's splits have gained."""

    @classmethod
    def check(cls, settings: Settings) -> None:
        if TreeSettings.of(settings.model).monotone_constraints:
            raise UserError("The random trees of dp cannot keep model.monotone_constraints.")

    def round(self, state: Arrays, sum: Sum, number: int) -> Arrays:
        return _private_round(self.plan, state, sum, number)


def _private_round(plan: Plan, state: Arrays, sum: Sum, number: int) -> Arrays:
    """The state after a round. `gains` and `tries` add up each feature's past splits."""
    settings = TreeSettings.of(plan.settings.model)
    features = features_of(plan.schema)
    forest = Forest.of(state)
    random = generator(plan.settings.seed, "random trees", number)
    gains = state.get("gains", np.zeros(len(features)))
    tries = state.get("tries", np.zeros(len(features)))
    chances = _chances(features, gains / (tries + 1))
    if "gains" not in state and not len(forest):
        # The first round finds the classes' shares, for which stumps add the least noise.
        sums = _ask(plan, forest, _draw(features, chances, 1, random), sum)
        return state | Forest.empty(_bias(sums)).arrays() | {"gains": gains, "tries": tries}

    depth = min(settings.max_depth, int(math.log2(settings.num_leaves)))
    splits = _draw(features, chances, depth, random)
    gradient, hessian, deviation = _ask(plan, forest, splits, sum)
    hessian = hessian.clip(min=0)
    damped = hessian + _PRIOR_HESSIAN * deviation + settings.reg_lambda
    steps = (-gradient / damped).clip(-_LONGEST_STEP, _LONGEST_STEP)
    rate = min(settings.learning_rate, 2 / TREES_PER_ROUND)
    values = rate * steps.T.reshape(-1, 2, forest.outputs)
    covers = hessian.sum(axis=0).reshape(-1, 2) + 1
    forest = splits.added_to(forest, values, covers[:, 1] / covers.sum(axis=1))

    leaves_below = 2.0 ** (depth - splits.levels)
    found = _gains(gradient, damped, variance=deviation**2 * leaves_below / 2)
    gains = gains + np.bincount(splits.feature, found, len(features))
    tries = tries + np.bincount(splits.feature, leaves_below / 2**depth, len(features))
    return state | forest.arrays() | {"gains": gains, "tries": tries}


def _ask(plan: Plan, forest: Forest, splits: _RandomSplits, sum: Sum) -> _NodeSums:
    """One exchange. An inner node gets the sums of its leaves."""
    count = len(splits.feature)
    no_values = np.zeros((count, 2, forest.outputs))
    trees = splits.added_to(Forest.empty(np.zeros(forest.outputs)), no_values, np.zeros(count))
    query = LeafSums(forest.arrays(), trees.arrays())
    leaves = count + TREES_PER_ROUND
    levels = [sum(query)["sums"][..., -leaves:]]
    for _ in range(splits.levels.max()):
        levels.insert(0, levels[0][..., 0::2] + levels[0][..., 1::2])
    gradient, hessian = np.concatenate(levels, axis=-1)
    deviation = plan.deviation(query.sensitivity(plan).norm)
    return _NodeSums(gradient, hessian / HESSIAN_SCALE, deviation)


def _bias(stumps: _NodeSums) -> np.ndarray:
    """(outputs,): the margins of the classes' shares, from sums at margins of zero."""
    chances = probabilities(np.zeros((len(stumps.gradient), 1)))
    rows = np.mean(stumps.hessian / LogLoss().hessians(chances)) * 2
    totals = rows * chances[:, 0] - stumps.gradient.mean(axis=1) * 2
    if len(totals) == 1:
        totals = np.append(rows - totals, totals)
    # A class that the noise hides is taken to be about as large as the noise.
    return prior_margins(totals.clip(min=stumps.deviation / 2))


def _chances(features: list[Feature], mean_gains: np.ndarray) -> np.ndarray:
    """How likely each feature is to be drawn. The gains come from noised sums, so this is free."""
    varies = np.array([bool(feature.edges or feature.levels) for feature in features])
    even = varies / varies.sum() if varies.any() else np.full(len(features), 1 / len(features))
    merits = np.sqrt(mean_gains.clip(min=0))
    if not merits.any():
        return even
    return _EXPLORING * even + (1 - _EXPLORING) * merits / merits.sum()


def _draw(
    features: list[Feature], chances: np.ndarray, depth: int, random: np.random.Generator
) -> _RandomSplits:
    """Numbers are cut at a random edge, and categories are dealt into two halves."""
    count = TREES_PER_ROUND * (2**depth - 1)
    chosen = random.choice(len(features), count, p=chances)
    goes_right = np.zeros((count, BINS), bool)
    for rule, place in zip(goes_right, chosen, strict=True):
        feature = features[place]
        if feature.ordered:
            first_right = 2 + random.integers(len(feature.edges)) if feature.edges else 1
            rule[first_right:] = True
            rule[0] = bool(feature.edges) and random.random() < 0.5  # the blanks
        elif len(feature.levels) == 1:
            rule[1] = True
        else:
            rule[1 + random.permutation(len(feature.levels))[::2]] = True
    return _RandomSplits(chosen, goes_right)


def _gains(gradient: np.ndarray, hessian: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """(splits,): each split's gain, less what noise of this variance in a child adds to it."""
    gradient = gradient.reshape(len(gradient), -1, 2)
    hessian = hessian.reshape(gradient.shape)
    apart = ((gradient**2 - variance[:, None]) / hessian).sum(axis=2)
    together = (gradient.sum(axis=2) ** 2 - 2 * variance) / hessian.sum(axis=2)
    return (apart - together).sum(axis=0)
