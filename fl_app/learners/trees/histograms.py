"""One round's question to the nodes: gradients and hessians by open node, feature and bin."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fl_app.data.splits import Split
from fl_app.learners.trees import loops, loss
from fl_app.learners.trees.forest import ROOT, Forest
from fl_app.learners.trees.margins import Margins, margins_at
from fl_app.learners.trees.settings import TreeSettings
from fl_app.learners.weighting import row_weights
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Shapes
from fl_app.protocol.shard import Shard
from fl_app.randomness import generator, mix, uniform
from fl_app.tasks.encoders.bins import BINS, OTHER, Feature, features_of

# A round merges neighbouring bins, which saves most of the bytes. It merges more of them where
# many features or classes would take an open node beyond its share.
_MOST_BINS = 64
_FEWEST_BINS = 8
_BINS_PER_NODE = 1024


class Block(NamedTuple):
    """The histograms of one feature."""

    feature: int
    ordered: bool
    merged: np.ndarray  # (BINS,) uint8: the histogram's bin for each of the feature's bins
    width: int  # the histogram's bins
    nodes: np.ndarray  # the places, among the open nodes, of those that may split on the feature


def plan_blocks(plan: Plan, number: int, trees: np.ndarray) -> list[Block]:
    """What round `number` sums for open nodes of these `trees`. It depends on the seed alone."""
    features = features_of(plan.schema)
    random = generator(plan.settings.seed, "histograms", number)
    chosen = math.ceil(TreeSettings.of(plan.settings.model).feature_fraction * len(features))
    distinct, tree_of_node = np.unique(trees, return_inverse=True)
    uses = np.tile(np.arange(len(features)) < chosen, (len(distinct), 1))
    uses = random.permuted(uses, axis=1)[tree_of_node]
    outputs = loss.output_count(len(plan.schema.classes))
    bins = min(_MOST_BINS, max(_FEWEST_BINS, _BINS_PER_NODE // (chosen * outputs)))
    blocks = []
    for place, feature in enumerate(features):
        merged = _merged_bins(feature, bins, random.random())
        nodes = np.flatnonzero(uses[:, place])
        if len(nodes):
            blocks.append(Block(place, feature.ordered, merged, int(merged.max()) + 1, nodes))
    return blocks


def by_block(histograms: np.ndarray, blocks: list[Block]) -> Iterator[np.ndarray]:
    """Each block's part of an answer, as (2, outputs, nodes, bins): gradients, then hessians."""
    first = 0
    for block in blocks:
        stop = first + len(block.nodes) * block.width
        yield histograms[..., first:stop].reshape(2, -1, len(block.nodes), block.width)
        first = stop


@dataclass(frozen=True, eq=False)
class Histograms(Query):
    """It holds the whole forest, so that a node which has lost its cache can still answer."""

    number: int  # of the round
    forest: Arrays
    nodes: np.ndarray  # (n,): the open nodes; ROOT stands for the tree that starts
    trees: np.ndarray  # (n,): their trees, numbered from the forest's oldest
    factors: np.ndarray  # (classes,): see `class_factors`
    # Rows with a smaller weighted error than this are sampled, in proportion to it.
    certain_from: float

    def shapes(self, plan: Plan) -> Shapes:
        blocks = plan_blocks(plan, self.number, self.trees)
        cells = sum(len(block.nodes) * block.width for block in blocks)
        outputs = loss.output_count(len(plan.schema.classes))
        return {"histograms": (2, outputs, cells), "error": (1,), "loss": (1,)}

    def compute(self, shard: Shard) -> Arrays:
        rows = shard.rows(Split.TRAIN)
        forest = Forest.of(self.forest)
        margins = margins_at(shard, rows, forest)
        gradients = loss.gradients(margins.values, shard.examples.labels[rows])
        errors = loss.errors(gradients)
        weights = row_weights(shard, rows, self.factors)

        sample: np.ndarray | slice = slice(None)
        if self.certain_from:
            chances = weights * errors / self.certain_from
            sample = np.flatnonzero(self._draws(shard, margins) < chances)
            weights = weights[sample] / np.minimum(chances[sample], 1.0)
            gradients, errors = gradients[:, sample], errors[sample]
        derivatives = np.empty(gradients.shape, complex)
        derivatives.real = loss.on_grid(weights * gradients)
        derivatives.imag = loss.on_grid(weights * loss.hessians(gradients))

        sums = self._sums(shard.plan, forest, margins, sample, derivatives)
        return {
            "histograms": np.stack([sums.real, sums.imag]),
            "error": loss.on_grid(weights * errors).sum(keepdims=True),
            "loss": loss.on_grid(weights * loss.losses(errors)).sum(keepdims=True),
        }

    def _draws(self, shard: Shard, margins: Margins) -> np.ndarray:
        """(N,) numbers in [0, 1) that depend on the round and on what a row holds."""
        multiplier = mix(shard.plan.settings.seed, self.number) | np.uint64(1)
        return uniform(margins.hashes * multiplier)

    def _sums(
        self,
        plan: Plan,
        forest: Forest,
        margins: Margins,
        sample: np.ndarray | slice,
        derivatives: np.ndarray,
    ) -> np.ndarray:
        """(outputs, cells) complex: the blocks' histograms, end to end."""
        # A row's slot in a tree is its node's place among the open nodes, or else one beyond.
        closed = len(self.nodes)
        slot_of = np.full(2 * len(forest) + 1, closed, np.int32)
        slot_of[self.nodes] = np.arange(closed)
        slots = {}
        for tree in np.unique(self.trees).tolist():
            if tree == len(forest.entrances):
                slots[tree] = np.full(derivatives.shape[1], slot_of[ROOT])
            else:
                slots[tree] = slot_of.take(margins.nodes[tree - len(forest.entrances)][sample])

        blocks = plan_blocks(plan, self.number, self.trees)
        sums = loops.histograms(
            [block.merged.take(margins.bins[block.feature][sample]) for block in blocks],
            [[slots[tree] for tree in set(self.trees[block.nodes].tolist())] for block in blocks],
            derivatives,
            [(closed + 1, block.width) for block in blocks],
        )
        asked = [own[:, block.nodes] for own, block in zip(sums, blocks, strict=True)]
        return np.concatenate([own.reshape(len(own), -1) for own in asked], axis=1)


def _merged_bins(feature: Feature, most: int, offset: float) -> np.ndarray:
    """The `offset` in [0, 1) changes from round to round, so that every cut can be reached."""
    bins = np.minimum(np.arange(BINS), feature.bins - 1)
    if feature.ordered:
        stride = math.ceil((feature.bins - 1) / most)
        bins = 1 + (bins - 1 + int(offset * stride)) // stride
        bins[OTHER] = OTHER
    return bins.astype(np.uint8)
