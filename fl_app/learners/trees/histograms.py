"""One round's question to the nodes: gradients and hessians by open node, feature and bin."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fl_app.learners.loss import on_grid, row_weights
from fl_app.learners.trees import loops
from fl_app.learners.trees.forest import ROOT, Forest
from fl_app.learners.trees.margins import Margins, training_margins
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Shapes
from fl_app.protocol.shard import Shard
from fl_app.randomness import mix, uniform
from fl_app.tasks.encoders.bins import BINS, OTHER, Feature
from fl_app.threads import map_in_threads

# A round merges neighbouring bins, which saves most of the bytes. It merges more of them where
# many features or classes would take an open node beyond its share.
_MAX_BINS = 64
_MIN_BINS = 8
_BINS_PER_NODE = 1024
_MARGINS_AT_ONCE = 2**15
_SPARSE_SHARE = 0.7  # of the rows; leaving out a bin with fewer costs more than it saves
_PARTS_A_ROW = 40  # gradients and hessians by feature, in a row of a usual table
_CELLS_A_TREE = 2**9  # bins times lanes; more would not stay in the processor's nearest cache
_LANES_A_TREE = 64
_ROWS_A_CELL = 16  # with fewer, adding the lanes up would take longer than they save
_LOTS = 16  # of features, for the threads to share


class Block(NamedTuple):
    """The histograms of one feature."""

    feature: int
    merged: np.ndarray  # (BINS,) uint8: the histogram's bin for each of the feature's bins
    width: int  # the histogram's bins
    nodes: np.ndarray  # the places, among the open nodes, of those that may split on the feature


class _Sample(NamedTuple):
    """The n rows that a round sums."""

    places: np.ndarray  # (n,) uint32, among the node's training rows
    derivatives: np.ndarray  # (n, 2 * outputs): the weighted gradients, then the hessians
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
        rows, margins = training_margins(shard, Forest.of(self.forest))
        sample = self._sample(shard, rows, margins)
        loops.count_round(margins.bins.size * len(margins.values))
        add_up = self._compiled_sums if loops.worth_compiling(len(rows)) else self._sums
        return {
            "histograms": add_up(margins, sample).reshape(2, len(margins.values), -1),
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
        slots = np.stack([self._slots(tree, margins, places) for tree in trees])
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

    def _slots(self, tree: int, margins: Margins, places: np.ndarray) -> np.ndarray:
        """(n,) uint16: the place in `nodes` of each row's node in a tree, or else `len(nodes)`."""
        forest = margins.forest
        assert forest is not None
        own = np.flatnonzero(self.trees == tree)
        slot_of = np.full(2 * len(forest) + 1, len(self.nodes), np.uint16)
        slot_of[self.nodes[own]] = own
        if tree == len(forest.entrances):
            return np.full(len(places), slot_of[ROOT])
        return slot_of.take(margins.nodes_in(tree).take(places))

    def _sample(self, shard: Shard, rows: np.ndarray, margins: Margins) -> _Sample:
        # Whether a row is drawn depends on the round and on its bins, wherever it is held.
        hashes = margins.hashes if self.certain_from else None
        multiplier = mix(shard.plan.settings.seed, self.number) | np.uint64(1)
        loss = shard.plan.schema.target.loss
        at_once = _MARGINS_AT_ONCE // len(margins.values) + 1

        def sample_from(first: int) -> _Sample:
            some = slice(first, first + at_once)
            gradients = loss.gradients(margins.values[:, some], shard.examples.labels[rows[some]])
            errors = loss.errors(gradients)
            weights = row_weights(shard, rows[some], self.factors)
            if hashes is None:
                drawn = np.arange(len(errors))
            else:
                chances = weights * errors / self.certain_from
                drawn = np.flatnonzero(uniform(hashes[some] * multiplier) < chances)
                weights = weights[drawn] / np.minimum(chances[drawn], 1.0)
                gradients, errors = gradients.take(drawn, axis=1), errors[drawn]
            derivatives = on_grid(weights * np.concatenate([gradients, loss.hessians(gradients)]))
            error = on_grid(weights * errors).sum()
            total_loss = on_grid(weights * loss.values(errors)).sum()
            places = (first + drawn).astype(np.uint32)
            return _Sample(places, np.ascontiguousarray(derivatives.T), error, total_loss)

        firsts = range(0, max(1, len(rows)), at_once)
        parts = map_in_threads(sample_from, firsts, margins.values.size)
        return _Sample(
            places=np.concatenate([part.places for part in parts]),
            derivatives=np.concatenate([part.derivatives for part in parts]),
            error=sum(part.error for part in parts),
            loss=sum(part.loss for part in parts),
        )

    def _sums(self, margins: Margins, sample: _Sample) -> np.ndarray:
        """(2 * outputs, cells): the blocks' histograms, end to end."""
        cells = 1 + self.cells(margins, sample.places)  # so that other nodes add to a spare cell
        sums = [
            np.bincount(cells.ravel(), np.tile(values, len(cells)), 1 + self._size)[1:]
            for values in sample.derivatives.T
        ]
        return np.array(sums, float)

    def _compiled_sums(self, margins: Margins, sample: _Sample) -> np.ndarray:
        """As `_sums`, feature by feature."""
        from fl_app.learners.trees import compiled
        from fl_app.learners.trees.lanes import Lanes

        features, count = len(margins.bins), len(self.nodes)
        if (self.uses.shape, self.merged.shape) != ((count, features), (features, BINS)):
            raise ValueError("The histograms do not fit this node's features.")
        rows, parts = sample.derivatives.shape
        # With several outputs, an addition is over before the next row's begins.
        cells_a_tree = min(_CELLS_A_TREE, rows // _ROWS_A_CELL) if parts == 2 else 0
        most_lanes = min(_LANES_A_TREE, int(cells_a_tree // np.median(self._widths)))
        lanes = Lanes.deal(self.nodes, self.trees, margins, sample.places, most_lanes)
        summands = compiled.Summands(sample.places, *lanes, sample.derivatives)
        trees = np.unique(self.trees)

        # The rows in a feature's usual bin are not visited, since the totals give their sums.
        usual, shares = margins.usual
        skips = shares >= (_SPARSE_SHARE if parts == 2 else _SPARSE_SHARE / 4)
        if skips.any():
            one_bin, all_trees = np.zeros(BINS, np.uint8), np.arange(len(trees))
            totals = np.empty((parts, count))
            table = compiled.sum_all_rows(summands, margins.bins[0], one_bin, all_trees)
            compiled.join_lanes(table, lanes.bounds, np.arange(count), totals, 0)
            row_at = np.full(margins.bins.shape[1], -1, np.int32)
            row_at[sample.places] = np.arange(rows)

        tree_uses = self.uses.T.astype(bool) @ (self.trees[:, None] == trees)
        firsts = np.cumsum([0, *(len(block.nodes) * block.width for block in self.blocks)]).tolist()
        sums = np.empty((parts, self._size))

        def sum_block(block: Block, first: int) -> None:
            feature, merged, width, nodes = block
            inputs = summands, margins.bins[feature], merged, tree_uses[feature].nonzero()[0]
            if skips[feature]:
                table = compiled.sum_some_rows(*inputs, margins.unusual_rows(feature), row_at)
            else:
                table = compiled.sum_all_rows(*inputs)
            compiled.join_lanes(table, lanes.bounds, nodes, sums, first)
            if skips[feature]:
                compiled.add_rest(totals, nodes, width, merged[usual[feature]], sums, first)

        def sum_lot(lot: int) -> None:
            for block, first in zip(self.blocks[lot::_LOTS], firsts[lot:-1:_LOTS], strict=True):
                sum_block(block, first)

        map_in_threads(sum_lot, range(_LOTS), rows * features * parts // _PARTS_A_ROW)
        return sums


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
