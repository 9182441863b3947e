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
from fl_app.tasks.encoders.bins import BINS

_ROWS_FOR_USUAL = 1000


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
        self._nodes = np.zeros((newest, len(bins)), np.int32)  # see `nodes_in`
        self._unusual_rows: dict[int, np.ndarray] = {}

    @cached_property
    def hashes(self) -> np.ndarray:
        """(N,) uint64 that depend on a row's bins alone, wherever the row is held."""
        hashes = np.zeros(self.bins.shape[1], np.uint64)
        for bins, multiplier in zip(self.bins, mix(np.arange(len(self.bins))), strict=True):
            hashes += bins * multiplier
        return mix(hashes)

    @cached_property
    def usual(self) -> tuple[np.ndarray, np.ndarray]:
        """(features,): about each one's most common bin, and the share of the rows in it."""
        some = self.bins[:, :: self.bins.shape[1] // _ROWS_FOR_USUAL + 1]
        counts = np.array([np.bincount(bins, minlength=BINS) for bins in some])
        return counts.argmax(axis=1), counts.max(axis=1) / max(1, some.shape[1])

    def unusual_rows(self, feature: int) -> np.ndarray:
        """The ascending uint32 places of the rows outside a feature's `usual` bin."""
        if feature not in self._unusual_rows:
            usual = int(self.usual[0][feature])
            places = np.flatnonzero(self.bins[feature] != usual)
            self._unusual_rows[feature] = places.astype(np.uint32)
        return self._unusual_rows[feature]

    def nodes_in(self, tree: int) -> np.ndarray:
        """(N,): each row's node in one of the newest trees. A new tree takes the oldest's place."""
        return self._nodes[tree % self.newest]

    def follow(self, forest: Forest) -> None:
        """Bring the values and the nodes up to date with a forest."""
        # If this is interrupted, the next call starts afresh.
        earlier, self.forest = self.forest, None
        if earlier is not None and forest.extends(earlier):
            known_trees = len(earlier.entrances)
            levels = forest.depth(since=len(earlier))
            loops.descend(forest.routes, self.bins, self._nodes[:known_trees], levels, self.values)
        else:
            known_trees = max(0, len(forest.entrances) - self.newest)
            levels = forest.depth()
            self.values = loops.margins_of(forest, self.bins, levels, known_trees)
        for tree in range(known_trees, len(forest.entrances)):
            nodes = self.nodes_in(tree)
            nodes[:] = forest.entrances[tree]
            loops.descend(forest.routes, self.bins, nodes[None], levels, self.values)
        self.forest = forest


def margins_at(shard: Shard, rows: np.ndarray, forest: Forest) -> Margins:
    """The up-to-date margins of these rows of a node."""
    checksum = zlib.crc32(np.ascontiguousarray(rows).data)
    return _followed(shard, rows, forest, f"margins of {len(rows)} rows {checksum}")


def training_margins(shard: Shard, forest: Forest) -> tuple[np.ndarray, Margins]:
    """A node's training rows and their up-to-date margins, without a checksum in every round."""
    rows = shard.cached("training rows", lambda: shard.rows(Split.TRAIN))
    return rows, _followed(shard, rows, forest, "margins of the training rows")


def _followed(shard: Shard, rows: np.ndarray, forest: Forest, name: str) -> Margins:
    def make() -> Margins:
        depth = TreeSettings.of(shard.plan.settings.model).max_depth
        inputs = np.asarray(shard.examples.inputs)
        by_feature = np.empty((inputs.shape[1], len(rows)), inputs.dtype)
        for feature, bins in enumerate(inputs.T):  # which is how a table's bins lie in memory
            by_feature[feature] = bins[rows]
        return Margins(by_feature.T, newest=depth)

    margins = shard.cached(name, make)
    features, outputs = len(margins.bins), shard.plan.schema.target.outputs
    forest.check(features, outputs)
    bounds = shard.population.bounds[Split.TRAIN]
    loops.declare_training((bounds[-1] - bounds[0]) * features * outputs)
    margins.follow(forest)
    return margins
