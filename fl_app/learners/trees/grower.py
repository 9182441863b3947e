"""The server's half of a round: split the open nodes, and choose the next ones.

Growing one tree at a time would take an exchange for each level of each tree. Here a tree starts in
every round, so several grow at once, each at its own depth. A child adds its step to its parent's
value straight away, and the next round's gradients already reflect it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from fl_app.learners.loss import on_grid
from fl_app.learners.trees.forest import ROOT, Forest
from fl_app.learners.trees.histograms import Block
from fl_app.learners.trees.settings import TreeSettings
from fl_app.learners.trees.splitting import Objective, Splits, split_categories, split_ordered
from fl_app.tasks.encoders.bins import BINS

# No child moves further in one round. Newton's step is far too long where the hessian is tiny.
_LONGEST_STEP = 2.0
_BATCH_NUMBERS = 2**13  # a larger batch would not stay in the processor's cache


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


class _Batch(NamedTuple):
    """The histograms of m pairs of an open node and a feature, padded to one width."""

    node: np.ndarray  # (m,): its place among the open nodes
    feature: np.ndarray  # (m,)
    merged: np.ndarray  # (m, BINS): see `Block`
    sums: np.ndarray  # (2, outputs, m, width)

    @classmethod
    def of(cls, histograms: list[tuple[Block, np.ndarray]]) -> Self:
        blocks, parts = zip(*histograms, strict=True)
        counts = [len(block.nodes) for block in blocks]
        sums = np.zeros((*parts[0].shape[:2], sum(counts), max(block.width for block in blocks)))
        for part, stop in zip(parts, accumulate(counts), strict=True):
            _, _, count, width = part.shape
            sums[:, :, stop - count : stop, :width] = part
        return cls(
            node=np.concatenate([block.nodes for block in blocks]),
            feature=np.repeat([block.feature for block in blocks], counts),
            merged=np.repeat([block.merged for block in blocks], counts, axis=0),
            sums=sums,
        )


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
        parents = nodes.take(made)
        feature = feature[made]
        sums = splits.sums[:, :, made]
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
        step_bounds = (nodes.bounds - values[:, :1]) / self.rate
        batches = self._batches(histograms)
        found = [self._splits(batch, step_bounds) for batch in batches]
        gains = np.full((count, len(self.ordered)), -np.inf)
        for batch, splits in zip(batches, found, strict=True):
            gains[batch.node, batch.feature] = np.fmax(splits.gain, -np.inf)  # without NaN

        feature = gains.argmax(axis=1)
        goes_right = np.zeros((count, BINS), bool)
        sums = np.zeros((2, outputs, count, 2))
        for batch, splits in zip(batches, found, strict=True):
            wins = np.flatnonzero(feature[batch.node] == batch.feature)
            goes_right[batch.node[wins]] = splits.goes_right[wins[:, None], batch.merged[wins]]
            sums[:, :, batch.node[wins]] = splits.sums[:, :, wins]
        return feature, Splits(gains.max(axis=1), goes_right, sums)

    def _batches(self, histograms: Iterable[tuple[Block, np.ndarray]]) -> list[_Batch]:
        """Small histograms that are split in the same way go together, to save NumPy's calls."""
        batches = []
        alike = defaultdict(list)
        for block, sums in sorted(histograms, key=lambda histogram: histogram[0].width):
            # Empty bins at the end change no cut, but they would count as categories.
            width = None if self.ordered[block.feature] else block.width
            kind = width, self.directions[block.feature]
            alike[kind].append((block, sums))
            if len(alike[kind]) * sums.size >= _BATCH_NUMBERS:
                batches.append(alike.pop(kind))
        return [_Batch.of(members) for members in [*batches, *alike.values()]]

    def _splits(self, batch: _Batch, step_bounds: np.ndarray) -> Splits:
        objective = Objective(self.settings)
        if self.directions.any():
            objective = Objective(self.settings, *step_bounds[batch.node].T[:, :, None])
        feature = batch.feature[0]
        if self.ordered[feature]:
            return split_ordered(batch.sums, objective, self.directions[feature])
        return split_categories(batch.sums, objective)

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
