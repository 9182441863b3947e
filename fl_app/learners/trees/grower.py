"""The server's half of a round: find each open node's best split, and choose the next nodes.

`sums` always has gradients and hessians on its first axis, outputs on its second and nodes on its
third.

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
from fl_app.learners.trees.tree_options import TreeSettings
from fl_app.tasks.encoders.bins import BINS, OTHER

_MAX_ONE_AGAINST_REST = 8  # so many split as one against the rest only
_CATEGORY_SMOOTHING = 10.0  # of hessian, which moves rare categories to the middle of the order
_NOISE_GAIN = 2 / np.pi  # what each category adds to the gain of the best set if none matters

# No child moves further in one round. Newton's step is far too long where the hessian is tiny.
_LONGEST_STEP = 2.0
_BATCH_NUMBERS = 2**13  # a larger batch would not stay in the processor's cache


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
    if sums.shape[-1] <= _MAX_ONE_AGAINST_REST:
        return single
    return _better_splits(single, _split_sets(sums, total, objective))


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


def _better_splits(first: Splits, second: Splits) -> Splits:
    wins = (second.gain > first.gain)[:, None]
    return Splits(
        np.maximum(first.gain, second.gain),
        np.where(wins, second.goes_right, first.goes_right),
        np.where(wins, second.sums, first.sums),
    )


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
