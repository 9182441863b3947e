"""The shape of an extremely randomised tree (Geurts, Ernst and Wehenkel, 2006), compiled by Numba.

A node tries one random cut in each of some features, and takes that which leaves the least entropy
in its rows' weighted labels. A row then costs the same however many classes there are.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint32

from fl_app.learners.trees.compiled import kernel
from fl_app.learners.trees.tree_options import TreeSettings
from fl_app.tasks.encoders.bins import BINS

_SMALLEST_LEAF = 3  # rows
_CATEGORY_SMOOTHING = 2.0  # a weight, which moves rare categories to the middle of the order
_LEAST_GAIN = 1e-6  # less may be rounding


class Sample(NamedTuple):
    """The N rows from which a tree grows."""

    bins: np.ndarray  # (features, N) uint8
    ordered: np.ndarray  # (features,) bool: False for categories
    labels: np.ndarray  # (N,) uint32
    weights: np.ndarray  # (N,) float64
    classes: int


class Shape(NamedTuple):
    """Tables by node. Node 0 is the root, and split s makes the nodes 2s + 1 and 2s + 2."""

    rows: np.ndarray  # (N,) uint32, in such an order that each node's rows stand together
    first: np.ndarray  # where the node's rows start in `rows`
    stop: np.ndarray
    parent: np.ndarray
    feature: np.ndarray  # of the node's best cut, whether or not it was made
    goes_right: np.ndarray  # (nodes, BINS) bool, likewise


def grow_shape(sample: Sample, settings: TreeSettings, random: np.random.Generator) -> Shape:
    """A tree that always splits the leaf with the most to gain. It may be a root alone."""
    size = 2 * settings.num_leaves - 1
    rows = np.arange(len(sample.labels), dtype=uint32)
    first, stop, parent, feature = np.zeros((4, size), np.int64)
    shape = Shape(rows, first, stop, parent, feature, np.zeros((size, BINS), bool))
    nodes = _grow(sample, shape, settings.max_depth, settings.feature_fraction, random)
    return Shape(rows, *(table[:nodes] for table in shape[1:]))


def node_sums(shape: Shape, values: np.ndarray) -> np.ndarray:
    """(nodes, K): the sums of the sample's (K, N) values over each node's rows."""
    sums = np.zeros((len(values), len(shape.parent)))
    _sum_nodes(shape, values, np.zeros(len(shape.rows), uint32), sums)
    return sums.T


@kernel
def _sum_nodes(shape: Shape, values: np.ndarray, leaves: np.ndarray, sums: np.ndarray) -> None:
    nodes = len(shape.parent)
    for node in range(nodes):  # a row's last node is its leaf
        for row in shape.rows[shape.first[node] : shape.stop[node]]:
            leaves[row] = node
    for part in range(len(values)):
        for row in range(len(leaves)):
            sums[part, leaves[row]] += values[part, row]
        for node in range(nodes - 1, 0, -1):
            sums[part, shape.parent[node]] += sums[part, node]


@kernel
def _grow(
    sample: Sample, shape: Shape, max_depth: int, fraction: float, random: np.random.Generator
) -> int:
    """Fill the shape's tables, and return how many nodes it has."""
    size = len(shape.parent)
    gains, depths = np.zeros(size), np.zeros(size)
    shape.stop[0] = len(shape.rows)
    tried, nodes = 0, 1
    while nodes < size:
        for node in range(tried, nodes):
            if depths[node] < max_depth:
                gains[node] = _best_cut(sample, shape, node, fraction, random)
        tried = nodes

        best = 0
        for node in range(nodes):
            if gains[node] > gains[best]:
                best = node
        if gains[best] < _LEAST_GAIN:
            break
        gains[best] = 0
        middle = _partition(sample, shape, best)
        shape.first[nodes], shape.stop[nodes] = shape.first[best], middle
        shape.first[nodes + 1], shape.stop[nodes + 1] = middle, shape.stop[best]
        for child in range(nodes, nodes + 2):
            shape.parent[child] = best
            depths[child] = depths[best] + 1
        nodes += 2
    return nodes


@kernel
def _partition(sample: Sample, shape: Shape, node: int) -> int:
    """Put the node's rows that go left first, and return where the others start."""
    bins, rows = sample.bins[shape.feature[node]], shape.rows
    middle = shape.first[node]
    for place in range(shape.first[node], shape.stop[node]):
        row = rows[place]
        if not shape.goes_right[node, bins[row]]:
            rows[place] = rows[middle]
            rows[middle] = row
            middle += 1
    return middle


@kernel
def _best_cut(
    sample: Sample, shape: Shape, node: int, fraction: float, random: np.random.Generator
) -> float:
    """Enter the best of the node's random cuts in the shape, and return its gain.

    Features are tried in a random order. Beyond their `fraction` that goes on until one helps.
    """
    rows = shape.rows[shape.first[node] : shape.stop[node]]
    totals = np.zeros(sample.classes)
    for row in rows:
        totals[sample.labels[row]] += sample.weights[row]
    before = _entropy(totals)
    if before < _LEAST_GAIN or len(rows) < 2 * _SMALLEST_LEAF:
        return 0.0

    features = len(sample.bins)
    order = np.arange(features)
    places, sides = np.zeros(BINS), np.zeros((2, sample.classes))
    best = 0.0
    for tried in range(features):
        if tried >= fraction * features and best >= _LEAST_GAIN:
            break
        drawn = tried + int(random.random() * (features - tried))
        feature = order[drawn]
        order[drawn] = order[tried]

        bins = sample.bins[feature]
        lowest, highest = _bin_range(bins, rows)
        if lowest == highest:
            continue
        if sample.ordered[feature]:
            for bin_ in range(BINS):
                places[bin_] = bin_
            cut = lowest + random.random() * (highest - lowest)
        else:
            cut = _cut_categories(sample, bins, rows, totals, places, random)
        right = _sum_sides(sample, bins, rows, places, cut, sides)
        if min(right, len(rows) - right) < _SMALLEST_LEAF:
            continue
        gain = before - _entropy(sides[0]) - _entropy(sides[1])
        if gain > best:
            best = gain
            shape.feature[node] = feature
            for bin_ in range(BINS):
                shape.goes_right[node, bin_] = places[bin_] > cut
    return best


@kernel
def _bin_range(bins: np.ndarray, rows: np.ndarray) -> tuple[int, int]:
    lowest, highest = BINS, 0
    for row in rows:
        lowest = min(lowest, bins[row])
        highest = max(highest, bins[row])
    return lowest, highest


@kernel
def _cut_categories(
    sample: Sample,
    bins: np.ndarray,
    rows: np.ndarray,
    totals: np.ndarray,
    places: np.ndarray,
    random: np.random.Generator,
) -> float:
    """Give the categories (BINS,) `places` on a line, and return a random point among them.

    The classes get random scores, and a category's place is its rows' mean score. So categories
    that lead to the same classes stand together.
    """
    scores = np.zeros(len(totals))
    summed, weight = 0.0, 0.0
    for label in range(len(totals)):
        if totals[label] > 0:
            scores[label] = random.standard_normal()
            summed += scores[label] * totals[label]
            weight += totals[label]
    mean = summed / weight

    weights = np.zeros(BINS)
    for bin_ in range(BINS):
        places[bin_] = 0
    for row in rows:
        places[bins[row]] += sample.weights[row] * (scores[sample.labels[row]] - mean)
        weights[bins[row]] += sample.weights[row]
    lowest, highest = 0.0, 0.0
    for bin_ in range(BINS):
        places[bin_] /= weights[bin_] + _CATEGORY_SMOOTHING
        lowest = min(lowest, places[bin_])
        highest = max(highest, places[bin_])
    return lowest + random.random() * (highest - lowest)


@kernel
def _sum_sides(
    sample: Sample,
    bins: np.ndarray,
    rows: np.ndarray,
    places: np.ndarray,
    cut: float,
    sides: np.ndarray,
) -> int:
    """Write each side's weight by class to `sides` (2, classes), and count the right's rows."""
    for label in range(sample.classes):
        sides[0, label] = sides[1, label] = 0
    right = 0
    for row in rows:
        side = uint32(places[bins[row]] > cut)
        sides[side, sample.labels[row]] += sample.weights[row]
        right += int(side)
    return right


@kernel
def _entropy(weights: np.ndarray) -> float:
    """Of the classes' (classes,) weights, times their sum."""
    total, logs = 0.0, 0.0
    for weight in weights:
        if weight > 0:
            total += weight
            logs += weight * np.log(weight)
    return total * np.log(total) - logs if total > 0 else 0.0
