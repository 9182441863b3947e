"""The server's half of a round: split the open nodes, and choose the next ones.

Growing one tree at a time would take an exchange for each level of each tree. Here a tree starts in
every round, so several grow at once, each at its own depth. A child adds its step to its parent's
value straight away, and the next round's gradients already reflect it.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from fl_app.learners.loss import on_grid
from fl_app.learners.trees.forest import ROOT, Forest
from fl_app.learners.trees.histograms import Block
from fl_app.learners.trees.settings import TreeSettings
from fl_app.learners.trees.splitting import Objective, Splits, split_categories, split_ordered
from fl_app.tasks.encoders.bins import BINS

# No child moves further in one round. Newton's step is far too long where the hessian is tiny.
_LONGEST_STEP = 2.0


@dataclass(frozen=True, eq=False)
class OpenNodes:
    """The n nodes that the next round may split."""

    node: np.ndarray  # (n,); ROOT for the tree that starts
    tree: np.ndarray  # (n,)
    depth: np.ndarray  # (n,)
    bounds: np.ndarray  # (n, 2): monotone constraints keep all values below a node within them

    @classmethod
    def root(cls, forest: Forest) -> Self:
        """The root of a forest's next tree."""
        tree = len(forest.entrances)
        largest = np.finfo(np.float32).max
        return cls(
            np.array([ROOT]), np.array([tree]), np.array([0]), np.array([[-largest, largest]])
        )

    @classmethod
    def of(cls, state: dict[str, np.ndarray]) -> Self:
        """From a learner's state."""
        return cls(*(state[f"open_{field.name}"] for field in fields(cls)))

    def arrays(self) -> dict[str, np.ndarray]:
        """As part of a learner's state."""
        return {f"open_{field.name}": getattr(self, field.name) for field in fields(self)}

    def take(self, places: np.ndarray) -> Self:
        """Some of the nodes."""
        return type(self)(*(array[places] for array in self.arrays().values()))

    def joined(self, other: Self) -> Self:
        """These nodes and then the others."""
        pairs = zip(self.arrays().values(), other.arrays().values(), strict=True)
        return type(self)(*map(np.concatenate, pairs))


@dataclass(frozen=True, eq=False)
class Grower:
    """Grows each open tree by one level."""

    settings: TreeSettings
    ordered: np.ndarray  # (features,) bool; the others hold categories
    directions: np.ndarray  # (features,): 1 or -1 where the model must rise or fall, else 0
    rate: float  # the share of Newton's step that a child takes

    def grow(
        self, forest: Forest, nodes: OpenNodes, histograms: Iterable[tuple[Block, np.ndarray]]
    ) -> tuple[Forest, OpenNodes]:
        """The forest with the nodes' best splits, and the open nodes of the next round."""
        values = np.zeros((len(nodes.node), forest.outputs))
        inner = nodes.node != ROOT
        values[inner] = forest.value.reshape(-1, forest.outputs)[nodes.node[inner]]
        feature, splits = self._best_splits(nodes, values, histograms)

        made = np.flatnonzero(splits.gain > self.settings.min_split_gain + 1e-9)
        parents, feature, sums = nodes.take(made), feature[made], splits.sums[:, :, made]
        steps = self.rate * Objective(self.settings).step(sums).transpose(1, 2, 0)
        child_values = on_grid(values[made, None] + steps.clip(-_LONGEST_STEP, _LONGEST_STEP))
        child_values = child_values.clip(*parents.bounds.T[:, :, None, None])
        hessians = sums[1].sum(axis=0)
        grown = forest.with_splits(
            parent=parents.node,
            feature=feature,
            goes_right=splits.goes_right[made],
            value=child_values,
            right_share=hessians[:, 1] / hessians.sum(axis=1),
        )

        children = OpenNodes(
            node=np.arange(2 * len(forest), 2 * len(grown)),
            tree=parents.tree.repeat(2),
            depth=parents.depth.repeat(2) + 1,
            bounds=_child_bounds(parents.bounds, child_values[..., 0], self.directions[feature]),
        )
        staying = children.take(self._staying_open(children, hessians.ravel()))
        return grown, staying.joined(OpenNodes.root(grown))

    def _best_splits(
        self, nodes: OpenNodes, values: np.ndarray, histograms: Iterable[tuple[Block, np.ndarray]]
    ) -> tuple[np.ndarray, Splits]:
        """Each node's best feature, and its split over the feature's own bins."""
        count, outputs = values.shape
        feature = np.zeros(count, np.int64)
        best = Splits(
            np.full(count, -np.inf), np.zeros((count, BINS), bool), np.zeros((2, outputs, count, 2))
        )
        step_bounds = (nodes.bounds - values[:, :1]) / self.rate
        for block, sums in histograms:
            objective = Objective(self.settings)
            if self.directions.any():
                objective = Objective(self.settings, *step_bounds[block.nodes].T[:, :, None])
            if self.ordered[block.feature]:
                found = split_ordered(sums, objective, self.directions[block.feature])
            else:
                found = split_categories(sums, objective)
            wins = np.flatnonzero(found.gain > best.gain[block.nodes])
            places = block.nodes[wins]
            feature[places] = block.feature
            best.gain[places] = found.gain[wins]
            best.goes_right[places] = found.goes_right[wins][:, block.merged]
            best.sums[:, :, places] = found.sums[:, :, wins]
        return feature, best

    def _staying_open(self, children: OpenNodes, hessians: np.ndarray) -> np.ndarray:
        """The places of each tree's heaviest children, as many as their level may split."""
        order = np.lexsort((-hessians, children.tree))
        trees = children.tree[order]
        rank = np.arange(len(order)) - np.searchsorted(trees, trees)
        quotas = splits_by_level(self.settings.num_leaves, self.settings.max_depth)
        within_quota = rank < np.append(quotas, 0)[children.depth[order]]
        divisible = hessians[order] >= 2 * self.settings.min_child_weight
        return order[within_quota & divisible]


def splits_by_level(leaves: int, depth: int) -> np.ndarray:
    """(depth,): how many nodes each level may split. The levels share the leaves evenly."""
    quotas = []
    remaining, available = leaves - 1, 1
    for levels_left in range(depth, 0, -1):
        quotas.append(min(available, math.ceil(remaining / levels_left)))
        remaining -= quotas[-1]
        available = 2 * quotas[-1]
    return np.array(quotas)


def _child_bounds(bounds: np.ndarray, values: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """(2n, 2). Under a constraint, the (n, 2) children's descendants may not pass their mean."""
    children = np.stack([bounds, bounds], axis=1)
    middle = on_grid(values.mean(axis=1))
    rising, falling = directions > 0, directions < 0
    children[rising, 0, 1] = children[rising, 1, 0] = middle[rising]
    children[falling, 0, 0] = children[falling, 1, 1] = middle[falling]
    return children.reshape(-1, 2)
