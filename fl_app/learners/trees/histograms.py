"""One round's question to the nodes: gradients and hessians by open node, feature and bin.

A pass over the rows costs the same however many cells it fills. So features with few bins share
one table of all their combinations, from which each feature's own sums follow.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fl_app.data.splits import Split
from fl_app.learners.loss import on_grid, row_weights
from fl_app.learners.trees import loops
from fl_app.learners.trees.forest import ROOT, Forest
from fl_app.learners.trees.margins import Margins, margins_at
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Shapes
from fl_app.protocol.shard import Shard
from fl_app.randomness import mix, uniform
from fl_app.tasks.encoders.bins import BINS, OTHER, Feature

_ROWS_PER_CELL = 4  # with fewer, reading a shared table costs more than the pass that it saves
_MAX_CELLS = 2**14  # more would not stay in the processor's cache

# A round merges neighbouring bins, which saves most of the bytes. It merges more of them where
# many features or classes would take an open node beyond its share.
_MAX_BINS = 64
_MIN_BINS = 8
_BINS_PER_NODE = 1024
_ROWS_AT_ONCE = 2**15
_SMALL_TABLE_VALUES = (
    2**15
)  # in a table whose histograms take less time than NumPy's calls for them


class Axis(NamedTuple):
    """One axis of a table."""

    places: np.ndarray  # (N,) unsigned: each row's place along it
    length: int


def two_way_sums(nodes: Axis, features: list[Axis], derivatives: np.ndarray) -> list[np.ndarray]:
    """For each feature, the (outputs, nodes, bins) sums of the (outputs, N) `derivatives`."""
    most_cells = min(derivatives.shape[1] // _ROWS_PER_CELL, _MAX_CELLS)
    lengths = [feature.length for feature in features]
    sums = {}
    for group in _joint_groups(lengths, most_cells // nodes.length):
        table = _joint_histogram([features[member] for member in group] + [nodes], derivatives)
        for member in group:
            # (outputs, this feature, the later features, nodes)
            table = table.reshape(len(derivatives), lengths[member], -1, nodes.length)
            sums[member] = np.einsum("obln->onb", table)
            table = table.sum(axis=1)
    return [sums[member] for member in range(len(features))]


def _joint_groups(lengths: list[int], most: int) -> list[list[int]]:
    """Places in `lengths`, in few groups whose lengths multiply to at most `most` if they can."""
    groups: list[list[int]] = []
    products: list[int] = []
    for member in np.argsort(lengths)[::-1].tolist():
        for number, product in enumerate(products):
            if product * lengths[member] <= most:
                groups[number].append(member)
                products[number] *= lengths[member]
                break
        else:
            groups.append([member])
            products.append(lengths[member])
    return groups


def _joint_histogram(axes: list[Axis], derivatives: np.ndarray) -> np.ndarray:
    """(outputs, cells): the sums for every combination of places, the last axis running fastest."""
    first, *others = axes
    size = math.prod(axis.length for axis in axes)
    narrowest = np.uint16 if size < 2**16 else np.uint32
    cells: np.ndarray = first.places.astype(narrowest)
    for axis in others:
        cells *= axis.length
        cells += axis.places
    sums = np.zeros((len(derivatives), size), complex)
    loops.accumulate(sums, cells, derivatives)
    return sums


class Block(NamedTuple):
    """The histograms of one feature."""

    feature: int
    merged: np.ndarray  # (BINS,) uint8: the histogram's bin for each of the feature's bins
    width: int  # the histogram's bins
    nodes: np.ndarray  # the places, among the open nodes, of those that may split on the feature


class _Sample(NamedTuple):
    """The n rows that a round sums."""

    places: np.ndarray  # (n,), among the node's training rows
    derivatives: np.ndarray  # (outputs, n): weighted gradients, plus i times the hessians
    error: float
    loss: float


@dataclass(frozen=True, eq=False)
class Histograms(Query):
    """It holds the whole forest, so that a node which has lost its cache can still answer."""

    number: int  # of the round
    forest: Arrays
    nodes: np.ndarray  # (n,): the open nodes; ROOT stands for the tree that starts
    trees: np.ndarray  # (n,): their trees, numbered from the forest's oldest
    uses: np.ndarray  # (n, features) bool: the features on which each may split
    merged: np.ndarray  # (features, BINS): see `Block`
    factors: np.ndarray  # (classes,): see `class_factors`
    # Rows with a smaller weighted error than this are sampled, in proportion to it.
    certain_from: float

    @cached_property
    def blocks(self) -> list[Block]:
        """The parts of the answer, in their order."""
        merged = self.merged.astype(np.uint8)
        widths = self._widths.tolist()
        return [
            Block(feature, merged[feature], widths[feature], self.uses[:, feature].nonzero()[0])
            for feature in np.flatnonzero(self.uses.any(axis=0)).tolist()
        ]

    def by_block(self, histograms: np.ndarray) -> Iterator[tuple[Block, np.ndarray]]:
        """Each block with its (2, outputs, nodes, bins) sums: the gradients, then the hessians."""
        first = 0
        for block in self.blocks:
            stop = first + len(block.nodes) * block.width
            yield block, histograms[..., first:stop].reshape(2, -1, len(block.nodes), block.width)
            first = stop

    def shapes(self, plan: Plan) -> Shapes:
        outputs = plan.schema.target.outputs
        return {"histograms": (2, outputs, self._size), "error": (1,), "loss": (1,)}

    def compute(self, shard: Shard) -> Arrays:
        rows = shard.rows(Split.TRAIN)
        margins = margins_at(shard, rows, Forest.of(self.forest))
        sample = self._sample(shard, rows, margins)
        is_small = len(sample.places) * len(margins.bins) <= _SMALL_TABLE_VALUES
        sums = self._sums_at_once(margins, sample) if is_small else self._sums(margins, sample)
        return {
            "histograms": np.stack([sums.real, sums.imag]),
            "error": np.array([sample.error]),
            "loss": np.array([sample.loss]),
        }

    def cells(self, margins: Margins, places: np.ndarray) -> np.ndarray:
        """(k, n): where in the histograms each of n rows adds, or -1 if its node is not open.

        k counts the pairs of a feature and a tree that may split on it.
        """
        uses = self.uses.T.astype(bool)  # (features, open nodes)
        sizes = uses * self._widths[:, None]
        starts = np.full((len(uses), len(self.nodes) + 1), -BINS)
        starts[:, :-1][uses] = (sizes.cumsum() - sizes.ravel())[uses.ravel()]

        trees = np.unique(self.trees)
        everyone = np.arange(len(self.nodes))
        slots = np.stack([self._slots_among(everyone, tree, margins, places) for tree in trees])
        feature, tree = (uses @ (self.trees[:, None] == trees)).nonzero()
        bins = np.take_along_axis(self.merged.astype(np.uint8), margins.bins[:, places], axis=1)
        firsts = starts.take(slots[tree] + starts.shape[1] * feature[:, None])
        return np.maximum(firsts + bins[feature], -1)

    @cached_property
    def _widths(self) -> np.ndarray:
        """(features,): the bins of each one's histogram."""
        return self.merged.astype(np.uint8).max(axis=1).astype(np.int64) + 1

    @cached_property
    def _size(self) -> int:
        return int(np.count_nonzero(self.uses, axis=0) @ self._widths)

    def _slots_among(
        self, some: np.ndarray, tree: int, margins: Margins, places: np.ndarray
    ) -> np.ndarray:
        """The place in `nodes[some]` of each row's node in a tree, or `len(some)` for another."""
        forest = margins.forest
        assert forest is not None
        slot_of = np.full(2 * len(forest) + 1, len(some), np.min_scalar_type(len(some)))
        slot_of[self.nodes[some]] = np.arange(len(some))
        starting = len(forest.entrances)
        if tree == starting:
            return np.full(len(places), slot_of[ROOT])
        return slot_of.take(margins.nodes[tree - starting].take(places))

    def _sample(self, shard: Shard, rows: np.ndarray, margins: Margins) -> _Sample:
        # Whether a row is drawn depends on the round and on its bins, wherever it is held.
        hashes = margins.hashes if self.certain_from else None
        multiplier = mix(shard.plan.settings.seed, self.number) | np.uint64(1)
        loss = shard.plan.schema.target.loss

        def sample_from(first: int) -> _Sample:
            some = slice(first, first + _ROWS_AT_ONCE)
            gradients = loss.gradients(margins.values[:, some], shard.examples.labels[rows[some]])
            errors = loss.errors(gradients)
            weights = row_weights(shard, rows[some], self.factors)
            drawn = np.arange(len(errors))
            if hashes is not None:
                chances = weights * errors / self.certain_from
                drawn = np.flatnonzero(uniform(hashes[some] * multiplier) < chances)
                weights = weights[drawn] / np.minimum(chances[drawn], 1.0)
                gradients, errors = gradients.take(drawn, axis=1), errors[drawn]
            derivatives = np.empty(gradients.shape, complex)
            derivatives.real = on_grid(weights * gradients)
            derivatives.imag = on_grid(weights * loss.hessians(gradients))
            error = on_grid(weights * errors).sum()
            total_loss = on_grid(weights * loss.values(errors)).sum()
            return _Sample(first + drawn, derivatives, error, total_loss)

        firsts = range(0, max(1, len(rows)), _ROWS_AT_ONCE)
        parts = loops.map_in_threads(sample_from, firsts, len(rows))
        return _Sample(
            places=np.concatenate([part.places for part in parts]),
            derivatives=np.concatenate([part.derivatives for part in parts], axis=1),
            error=sum(part.error for part in parts),
            loss=sum(part.loss for part in parts),
        )

    def _sums_at_once(self, margins: Margins, sample: _Sample) -> np.ndarray:
        """As `_sums`, in far fewer calls but with more work for each row."""
        cells = self.cells(margins, sample.places)
        sums = np.zeros((len(sample.derivatives), self._size + 1), complex)  # the last is for -1
        for output_sums, values in zip(sums, sample.derivatives, strict=True):
            np.add.at(output_sums, cells.ravel(), np.tile(values, len(cells)))
        return sums[:, :-1]

    def _sums(self, margins: Margins, sample: _Sample) -> np.ndarray:
        """(outputs, cells) complex: the blocks' histograms, end to end."""
        outputs, rows = sample.derivatives.shape

        def axis_of(block: Block) -> Axis:
            bins = margins.bins[block.feature].take(sample.places)
            return Axis(block.merged.take(bins), block.width)

        features = [block.feature for block in self.blocks]
        axes = dict(zip(features, loops.map_in_threads(axis_of, self.blocks, rows), strict=True))
        sums = {
            block.feature: np.zeros((outputs, len(self.nodes), block.width), complex)
            for block in self.blocks
        }

        def sum_tree(tree: int) -> None:
            own = np.flatnonzero(self.trees == tree)
            slots = Axis(self._slots_among(own, tree, margins, sample.places), len(own) + 1)
            used = np.flatnonzero(self.uses[own].any(axis=0)).tolist()
            found = two_way_sums(slots, [axes[feature] for feature in used], sample.derivatives)
            for feature, histograms in zip(used, found, strict=True):
                sums[feature][:, own] = histograms[:, :-1]

        loops.map_in_threads(sum_tree, np.unique(self.trees).tolist(), rows)
        parts = [sums[block.feature][:, block.nodes].reshape(outputs, -1) for block in self.blocks]
        return np.concatenate(parts, axis=1)


def draw_features(
    trees: np.ndarray, features: int, fraction: float, random: np.random.Generator
) -> np.ndarray:
    """`Histograms.uses` for open nodes of these `trees`. A tree's nodes share them."""
    distinct, tree_of_node = np.unique(trees, return_inverse=True)
    uses = np.tile(np.arange(features) < fraction * features, (len(distinct), 1))
    return random.permuted(uses, axis=1)[tree_of_node]


def merge_bins(features: list[Feature], histograms: int, random: np.random.Generator) -> np.ndarray:
    """`Histograms.merged`, if an open node has so many `histograms`.

    The merged bins start at a random offset, so that every cut is open to some rounds.
    """
    most = min(_MAX_BINS, max(_MIN_BINS, _BINS_PER_NODE // histograms))
    lasts = np.array([[feature.bins - 1] for feature in features])
    ordered = np.array([[feature.ordered] for feature in features])
    strides = np.where(ordered, np.ceil(lasts / most), 1).astype(np.int64).clip(min=1)
    offsets = (random.random(strides.shape) * strides).astype(np.int64)
    bins = np.minimum(np.arange(BINS), lasts)
    merged = (1 + (bins - 1 + offsets) // strides).astype(np.uint8)
    merged[:, OTHER] = OTHER
    return merged
