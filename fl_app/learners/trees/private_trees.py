"""Trees under DP: an additive model, with one tree for each feature and a leaf for each bin.

Choosing splits from noised histograms would spend the budget on thousands of cells. Here every
round asks for the same sums by feature and bin, so their noise evens out over the rounds, and a
prior keeps the effects of neighbouring bins alike where the noise is large. Where the rows are many
enough, the later rounds add random trees, which learn how columns interact.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from fl_app.config.settings import Settings, resolve
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.learners.trees.bin_effects import FIRST_VARIANCE, EffectTrees, Evidence
from fl_app.learners.trees.boosting import TreeLearner
from fl_app.learners.trees.forest import Forest
from fl_app.learners.trees.margins import Margins, margins_at
from fl_app.learners.trees.random_trees import LEAVES, TREES, RandomTrees
from fl_app.learners.trees.tree_options import TreeSettings
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Sensitivity, Shapes, Sum
from fl_app.protocol.shard import Shard
from fl_app.randomness import generator
from fl_app.tasks.encoders.bins import features_of
from fl_app.tasks.encoders.column import columns_of

_LONGEST_STEP = 1.0  # of the bias, and of an effect before the learning rate
_LARGEST_EFFECT = 1e30  # so that no sum of effects overflows
_FASTEST_FORGETTING = 0.4  # the largest weight of one round in the running means
_ROUNDS_A_PRIOR = 4  # after so many, the priors and the features' shares are estimated anew
_EVEN_SHARE = 0.3  # of the budget goes to all features alike, and the rest by their effects
# Random trees take over after this share of the rounds, if the hessians add up to so many
# deviations of the noise.
_ADDITIVE_SHARE, _CLEAR_FOR_TREES = 0.3, 40
_FLOORS_FOR_TREES = 60  # and the schema's counts to so many times their floor
_TREE_RATE = 1.8 / TREES  # at most; a round's trees all step at once, and would overshoot from 2 on
_LEAF_PRIOR = 3.0  # deviations of the noise; it shrinks the leaves that noise would rule


@dataclass(frozen=True, eq=False)
class BinSums(Query):
    """`sums` (2, outputs, bins of all features): the gradients and hessians under a model.

    That is `forest` plus `effects`, which change in each round and are faster to read as a table.
    Each feature's sums are multiplied by its scale. Then a unit's whole table is clipped. With
    `trees`, each of those stands in for a feature, and its leaves for the bins.
    """

    forest: Arrays
    shares: np.ndarray  # (features,) of a row's squared norm
    trees: Arrays = field(default_factory=dict)  # `RandomTrees`
    effects: np.ndarray | None = None  # (outputs, bins of all features)

    @property
    def scales(self) -> np.ndarray:
        """(features,) with a norm of 1, whatever the server has sent."""
        shares = np.nan_to_num(self.shares.astype(np.float64)).clip(1e-9, 1)
        return np.sqrt(shares / shares.sum())

    def shapes(self, plan: Plan) -> Shapes:
        return {"sums": (2, plan.schema.target.outputs, sum(self.sizes(plan)))}

    def sizes(self, plan: Plan) -> list[int]:
        """The number of bins of each feature."""
        return [LEAVES] * TREES if self.trees else [one.bins for one in features_of(plan.schema)]

    def bins(self, margins: Margins) -> np.ndarray:
        """(features, N) the bin of each row."""
        return RandomTrees(**self.trees).leaves(margins.bins) if self.trees else margins.bins

    def margin_values(self, margins: Margins, plan: Plan) -> np.ndarray:
        """(outputs, N) under the model, from the rows' margins under `forest`."""
        if self.effects is None:
            return margins.values
        ends = np.cumsum([feature.bins for feature in features_of(plan.schema)])
        # Too short a table must fail whatever the rows are.
        effects = self.effects.astype(np.float64).reshape(len(margins.values), ends[-1])
        tables = np.hsplit(effects.clip(-_LARGEST_EFFECT, _LARGEST_EFFECT), ends[:-1])
        values = margins.values.copy()
        for table, bins in zip(tables, margins.bins, strict=True):
            values += table.take(bins, axis=1)
        return values

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(plan.protection.clip)

    def compute(self, shard: Shard) -> Arrays:
        rows, loss = shard.rows(Split.TRAIN), shard.plan.schema.target.loss
        margins = margins_at(shard, rows, Forest.of(self.forest))
        gradients = loss.gradients(
            self.margin_values(margins, shard.plan), shard.examples.labels[rows]
        )
        # Crafted values can overflow for chosen rows, and a NaN would show that one is there.
        derivatives = np.nan_to_num(np.concatenate([gradients, loss.hessians(gradients)]))
        all_bins = self.bins(margins)
        find_units = partial(_Units.of, shard.units(rows), all_bins)
        units = find_units() if self.trees else shard.cached("units by bin", find_units)
        norms = units.norms(derivatives, self.scales)
        derivatives *= shard.protection.clip_factors(norms)[units.numbers]

        tables = []
        for size, bins, scale in zip(self.sizes(shard.plan), all_bins, self.scales, strict=True):
            table = [np.bincount(bins, values, size) for values in derivatives]
            tables.append(scale * np.array(table))
        return {"sums": np.hstack(tables).reshape(2, len(gradients), -1)}


class _Units(NamedTuple):
    """Which rows add to the same cell of the same unit's table."""

    numbers: np.ndarray  # (N,) each row's unit, from 0 up
    # For each feature: each row's (unit, bin) pair, and each pair's unit. None for single rows.
    pairs: list[tuple[np.ndarray, np.ndarray]] | None

    @classmethod
    def of(cls, units: np.ndarray, bins: np.ndarray) -> "_Units":
        """From (N,) units and (features, N) bins."""
        distinct, numbers = np.unique(units, return_inverse=True)
        if len(distinct) == len(units):
            return cls(np.arange(len(units)), None)
        pairs = []
        for own_bins in bins:
            codes, pair_of_row = np.unique(numbers << 8 | own_bins, return_inverse=True)
            pairs.append((pair_of_row.astype(np.int32), (codes >> 8).astype(np.int32)))
        return cls(numbers, pairs)

    def norms(self, derivatives: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """(units,) the norm of each one's table, from the rows' (k, N) derivatives."""
        if self.pairs is None:
            return np.linalg.norm(derivatives, axis=0)
        squares = np.zeros(self.numbers.max() + 1)
        for (pair_of_row, unit_of_pair), scale in zip(self.pairs, scales, strict=True):
            by_pair = sum(np.bincount(pair_of_row, values) ** 2 for values in derivatives)
            squares += scale**2 * np.bincount(unit_of_pair, by_pair)
        return np.sqrt(squares)


class PrivateTreeLearner(TreeLearner):
    """The state is a forest, and the evidence behind its features' trees.

    `effects`, `hessians` and `residuals` are (outputs, bins of all features).
    """

    @classmethod
    def check(cls, settings: Settings) -> None:
        if TreeSettings.of(settings.model).monotone_constraints:
            raise UserError("The trees of dp cannot keep model.monotone_constraints.")
        if resolve(settings.task.target).has_cases:
            raise UserError("The trees of dp do not read event logs; use model=mlp, or dp=none.")

    def round(self, state: Arrays, ask: Sum, number: int) -> Arrays:
        if "effects" not in state:
            state = state | self._no_evidence(Forest.of(state))
        if number > _ADDITIVE_SHARE * self.settings.rounds and self._suits_trees(state):
            return self._tree_round(state, ask, number)
        return self._additive_round(state, ask)

    def _suits_trees(self, state: Arrays) -> bool:
        """Whether the leaves of random trees would stand out from the noise."""
        total = state["hessians"].sum() / len(state["shares"]) / len(state["hessians"])
        is_clear = total > _CLEAR_FOR_TREES * self.plan.deviation(self.protection.clip)
        # A few hundred cards have large hessians, yet only the additive model holds up on them.
        counted = max(column.rows for column in columns_of(self.schema).values())
        return bool(is_clear and counted > _FLOORS_FOR_TREES * self.schema.floor)

    def _tree_round(self, state: Arrays, ask: Sum, number: int) -> Arrays:
        covers = Evidence(*(state[name] for name in Evidence._fields)).curvatures.sum(axis=0)
        weights = [np.sqrt(covers[span]) for span in self._effect_trees.spans]
        random = generator(self.settings.seed, "random trees", number)
        trees = RandomTrees.draw(features_of(self.schema), state["shares"], weights, random)
        forest = Forest.of(state)
        query = BinSums(forest.arrays(), np.ones(TREES), trees._asdict())
        gradients, hessians = ask(query)["sums"] * TREES**0.5
        deviation = self.plan.deviation(self.protection.clip) * TREES**0.5
        curvatures = hessians.clip(min=0) + _LEAF_PRIOR * deviation
        steps = (-gradients / curvatures).clip(-2 * _LONGEST_STEP, 2 * _LONGEST_STEP)
        rate = min(self.trees.learning_rate, _TREE_RATE)
        covers = hessians.clip(min=0).sum(axis=0) + deviation
        return state | trees.added_to(forest, rate * steps, covers).arrays()

    def _additive_round(self, state: Arrays, ask: Sum) -> Arrays:
        forest, steps = Forest.of(state), int(state["steps"]) + 1
        earlier = forest.first(int(state["earlier_splits"]))
        # With the bias among the effects, the nodes get the same forest in every round.
        effects = state["effects"].copy()
        effects[:, self._effect_trees.spans[0]] += forest.bias[:, None]
        unbiased = replace(earlier, bias=np.zeros_like(forest.bias))
        query = BinSums(unbiased.arrays(), state["shares"], effects=effects)
        scales = query.scales[self._effect_trees.feature_of_bin]
        gradients, hessians = ask(query)["sums"] / scales
        noise = (self.plan.deviation(self.protection.clip) / scales) ** 2

        shift = _bias_step(gradients, hessians, noise, self._effect_trees.feature_of_bin)
        shift *= max(0.3, 1.1 - steps / 10)
        weight = 1.0 if steps == 1 else min(_FASTEST_FORGETTING, 3 / (steps + 3))
        residuals = -gradients - hessians * shift[:, None]
        state = state | {
            "steps": np.array(steps),
            "hessians": (1 - weight) * state["hessians"] + weight * hessians,
            "residuals": (1 - weight) * state["residuals"] + weight * residuals,
            "noise": (1 - weight) ** 2 * state["noise"] + weight**2 * noise,
        }
        evidence = Evidence(*(state[name] for name in Evidence._fields))
        state = state | self._fit_effects(evidence, state["priors"], steps)
        earlier = replace(earlier, bias=Forest.empty(forest.bias + shift).bias)
        covers = evidence.curvatures.sum(axis=0)
        return state | self._effect_trees.added_to(earlier, state["effects"], covers).arrays()

    @cached_property
    def _effect_trees(self) -> EffectTrees:
        return EffectTrees(features_of(self.schema))

    def _no_evidence(self, earlier: Forest) -> Arrays:
        """The start. The trees of `init=` stay as they are, and the new ones add to them."""
        features, bins = len(features_of(self.schema)), len(self._effect_trees.feature_of_bin)
        zeros = np.zeros((earlier.outputs, bins))
        return dict.fromkeys(("effects", "hessians", "residuals"), zeros) | {
            "noise": np.zeros(bins),
            "priors": np.full((features, earlier.outputs), FIRST_VARIANCE),
            "shares": np.full(features, 1 / features),
            "steps": np.array(0),
            "earlier_splits": np.array(len(earlier)),
        }

    def _fit_effects(self, evidence: Evidence, priors: np.ndarray, steps: int) -> Arrays:
        """A step towards the effects' posterior means. All features take theirs at once."""
        features = features_of(self.schema)
        parts = [evidence.of_bins(span) for span in self._effect_trees.spans]
        if steps % _ROUNDS_A_PRIOR == 0:
            priors = np.array(list(map(Evidence.prior_variances, parts, features)))
        means = np.hstack(list(map(Evidence.posterior_means, parts, features, priors)))
        change = (means - evidence.effects).clip(-_LONGEST_STEP, _LONGEST_STEP)
        change *= self.trees.learning_rate
        fitted = {
            "effects": evidence.effects + change,
            "residuals": evidence.residuals - evidence.curvatures * change,
            "priors": priors,
        }
        sizes = np.array([part.effect_size for part in parts])
        if steps >= _ROUNDS_A_PRIOR and sizes.any():
            fitted["shares"] = _EVEN_SHARE / len(sizes) + (1 - _EVEN_SHARE) * sizes / sizes.sum()
        return fitted


def _bias_step(
    gradients: np.ndarray, hessians: np.ndarray, noise: np.ndarray, feature_of_bin: np.ndarray
) -> np.ndarray:
    """(outputs,) Newton's step. Each feature's bins give the total, with more or less noise."""
    precisions = 1 / np.bincount(feature_of_bin, noise)
    weights = (precisions / precisions.sum())[feature_of_bin]
    curvatures = (hessians @ weights).clip(min=0) + precisions.sum() ** -0.5
    return (-(gradients @ weights) / curvatures).clip(-_LONGEST_STEP, _LONGEST_STEP)
