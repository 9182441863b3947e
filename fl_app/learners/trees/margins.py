"""What a node keeps between rounds, so that a round moves each row by one level only."""

import zlib
from functools import cached_property

import numpy as np

from fl_app.data.splits import Split
from fl_app.learners.trees import loops
from fl_app.learners.trees.forest import Forest
from fl_app.learners.trees.tree_options import TreeSettings
from fl_app.protocol.shard import Shard
from fl_app.randomness import mix


class Margins:
    """Some rows' margins under a forest, and their nodes in its newest trees.

    `follow` gives the same result whatever was followed before, so this may be lost at any time.
    """

    def __init__(self, bins: np.ndarray, newest: int) -> None:
        """`bins` is (N, features). At most the `newest` trees still grow."""
        self.bins = np.ascontiguousarray(bins.T)
        self.newest = newest
        self.forest: Forest | None = None
        self.values = np.zeros((0, len(bins)))  # (outputs, N)
        self.nodes = np.zeros((0, len(bins)), np.int32)  # (newest trees, N)

    @cached_property
    def hashes(self) -> np.ndarray:
        """(N,) uint64 that depend on a row's bins alone, wherever the row is held."""
        hashes = np.zeros(self.bins.shape[1], np.uint64)
        for bins, multiplier in zip(self.bins, mix(np.arange(len(self.bins))), strict=True):
            hashes += bins * multiplier
        return mix(hashes)

    def follow(self, forest: Forest) -> None:
        """Bring `values` and `nodes` up to date with a forest."""
        # If this is interrupted, the next call starts afresh.
        earlier, self.forest = self.forest, None
        if earlier is not None and forest.extends(earlier):
            known_trees = len(earlier.entrances)
            levels = forest.depth(since=len(earlier))
            nodes = self.nodes
        else:
            known_trees = max(0, len(forest.entrances) - self.newest)
            levels = forest.depth()
            self.values = loops.margins_of(forest, self.bins, levels, known_trees)
            nodes = self.nodes[:0]
        entering = np.repeat(forest.entrances[known_trees:, None], self.bins.shape[1], axis=1)
        nodes = np.concatenate([nodes, entering])
        loops.descend(forest.routes, self.bins, nodes, levels, self.values)
        self.nodes = nodes[-self.newest :]
        self.forest = forest


def margins_at(shard: Shard, rows: np.ndarray, forest: Forest) -> Margins:
    """The up-to-date margins of these rows of a node."""

    def make() -> Margins:
        depth = TreeSettings.of(shard.plan.settings.model).max_depth
        return Margins(shard.examples.inputs[rows], newest=depth)

    bounds = shard.population.bounds[Split.TRAIN]
    loops.declare_training_rows(bounds[-1] - bounds[0])
    checksum = zlib.crc32(np.ascontiguousarray(rows).data)
    margins = shard.cached(f"margins of {len(rows)} rows {checksum}", make)
    forest.check(len(margins.bins), shard.plan.schema.target.outputs)
    margins.follow(forest)
    return margins
