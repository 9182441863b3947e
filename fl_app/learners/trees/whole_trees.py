"""Boosting for one party with many classes, which adds a whole tree in every round.

Histograms cost as much again for each class. Here a tree's shape comes from the labels, and a row
weighs as much as it is still got wrong. Only the nodes' values take the gradients of all classes.
A shape is no sum over rows, so a federation cannot train this way.
"""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.learners.loss import row_weights
from fl_app.learners.trees import loops
from fl_app.learners.trees.boosting import TreeLearner
from fl_app.learners.trees.forest import ROOT, Forest
from fl_app.learners.trees.tree_options import TreeSettings
from fl_app.learners.trees.tree_shapes import Sample, Shape, grow_shape, node_sums
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Shapes, Sum
from fl_app.protocol.shard import Shard
from fl_app.randomness import generator
from fl_app.targets.losses import as_logits
from fl_app.tasks.encoders.bins import features_of

_MOST_TREES = 80  # further ones add far more to the model's size than to its quality
_ROWS_A_TREE = 50_000
_ROWS_AT_ONCE = 50_000  # whose margins are held in double precision
_LONGEST_STEP = 3.0  # Newton's step is far too long where the hessian is tiny
_PATIENCE = 5
_USUAL = {"learning_rate": 0.15, "max_depth": 16, "reg_lambda": 4.0, "feature_fraction": 0.3}
_LEAVES = (48, 256)  # for few rows or noisy labels, and for labels that follow many rules


class WholeTreeLearner(TreeLearner):
    """It goes by `learning_rate`, `max_depth`, `num_leaves`, `reg_lambda`, `feature_fraction`."""

    @classmethod
    def recipes_alone(cls, settings: Settings, rows: int) -> list[Settings]:
        models = [settings.model.but(**_USUAL, num_leaves=leaves) for leaves in _LEAVES]
        return [settings.but(model=model, patience=_PATIENCE) for model in models]

    def round(self, state: Arrays, ask: Sum, number: int) -> Arrays:
        if "factors" not in state:
            state = state | self._first_totals(state, ask)
        forest = Forest.of(state)
        splits = ask(NextTree(number, forest.arrays(), state["factors"]))
        splits["goes_right"] = splits["goes_right"].astype(bool)
        return state | forest.with_splits(**splits).arrays() | {"round": np.array([number])}

    def logits(self, state: Arrays, shard: Shard, rows: np.ndarray) -> np.ndarray:
        margins = _margins_at(shard, rows, Forest.of(state))
        return as_logits(margins.values, self.schema.target.width)

    def converged(self, state: Arrays) -> bool:
        return "round" in state and state["round"].item() >= _MOST_TREES


@dataclass(frozen=True, eq=False)
class NextTree(Query):
    """The arguments of `Forest.with_splits` that add one tree."""

    number: int  # of the round
    forest: Arrays
    factors: np.ndarray  # (classes,): see `class_factors`

    def shapes(self, plan: Plan) -> Shapes:
        raise UserError("Whole trees are no sums, so only a party by itself can train them.")

    def compute(self, shard: Shard) -> Arrays:
        settings = TreeSettings.of(shard.plan.settings.model)
        schema, forest = shard.plan.schema, Forest.of(self.forest)
        random = generator(shard.plan.settings.seed, "whole trees", self.number)
        rows = shard.rows(Split.TRAIN)
        loops.declare_training(loops.MANY_VALUES)  # the shapes load Numba anyway
        margins = _margins_at(shard, rows, forest)
        bins, values = margins.bins, margins.values
        if len(rows) > _ROWS_A_TREE:
            drawn = np.sort(random.permutation(len(rows))[:_ROWS_A_TREE])
            rows, bins, values = rows[drawn], bins.take(drawn, axis=1), values.take(drawn, axis=1)

        loss, labels = schema.target.loss, shard.examples.labels[rows]
        weights = row_weights(shard, rows, self.factors)
        gradients = loss.gradients(values, labels).astype(np.float32, copy=False)
        sample = Sample(
            bins=bins,
            ordered=np.array([feature.ordered for feature in features_of(schema)]),
            labels=labels.astype(np.uint32),
            weights=weights * loss.errors(gradients),
            classes=schema.target.width,
        )
        shape = grow_shape(sample, settings, random)

        gradient_sums, hessian_sums = (
            node_sums(shape, derivatives * weights.astype(np.float32))
            for derivatives in (gradients, loss.hessians(gradients))
        )
        steps = _steps(shape, gradient_sums, hessian_sums, settings)
        return _splits(shape, settings.learning_rate * steps, first=len(forest))


@dataclass
class _Margins:
    """Some rows' margins under a forest, so that a round only adds its own tree's."""

    bins: np.ndarray  # (features, N)
    values: np.ndarray  # (outputs, N) float32
    forest: Forest | None = None

    def follow(self, forest: Forest) -> None:
        earlier, self.forest = self.forest, None  # if this is interrupted, the next starts afresh
        if earlier is not None and forest.extends(earlier):
            added = _later_trees(forest, len(earlier))
        else:
            added = forest
            self.values[:] = 0
        for first in range(0, self.bins.shape[1], _ROWS_AT_ONCE):
            some = slice(first, first + _ROWS_AT_ONCE)
            bins = np.ascontiguousarray(self.bins[:, some])
            self.values[:, some] += loops.margins_of(added, bins, added.depth())
        self.forest = forest


def _margins_at(shard: Shard, rows: np.ndarray, forest: Forest) -> _Margins:
    def make() -> _Margins:
        bins = np.ascontiguousarray(shard.examples.inputs[rows].T)
        return _Margins(bins, np.zeros((forest.outputs, len(rows)), np.float32))

    checksum = zlib.crc32(np.ascontiguousarray(rows).data)
    margins = shard.cached(f"whole trees' margins of {len(rows)} rows {checksum}", make)
    margins.follow(forest)
    return margins


def _later_trees(forest: Forest, first: int) -> Forest:
    """The trees from split number `first` on, which starts one, as a forest without a bias."""
    parent = forest.parent[first:]
    return replace(
        forest,
        bias=np.zeros_like(forest.bias),
        parent=np.where(parent == ROOT, parent, parent - 2 * first),
        feature=forest.feature[first:],
        rule=forest.rule[first:],
        value=forest.value[first:],
        right_share=forest.right_share[first:],
    )


def _steps(
    shape: Shape, gradients: np.ndarray, hessians: np.ndarray, settings: TreeSettings
) -> np.ndarray:
    """(nodes, outputs) Newton's steps from the nodes' sums, each drawn towards its parent's."""
    steps = np.zeros(gradients.shape)
    level = np.flatnonzero(shape.parent == 0)[1:]  # the root is given as its own parent
    while len(level):
        pull = settings.reg_lambda * steps[shape.parent[level]]
        step = (pull - gradients[level]) / (hessians[level] + settings.reg_lambda)
        steps[level] = step.clip(-_LONGEST_STEP, _LONGEST_STEP)
        level = np.flatnonzero(np.isin(shape.parent, level))
    return steps


def _splits(shape: Shape, values: np.ndarray, first: int) -> Arrays:
    """The tree as a forest's splits from number `first` on. `values` is (nodes, outputs)."""
    split_nodes = shape.parent[1::2]
    rows = shape.stop - shape.first
    return {
        "parent": np.where(split_nodes == 0, ROOT, 2 * first + split_nodes - 1),
        "feature": shape.feature[split_nodes],
        "goes_right": shape.goes_right[split_nodes],
        "value": values[1:].reshape(len(split_nodes), 2, values.shape[1]),
        "right_share": rows[2::2] / rows[split_nodes],
    }
