"""Exact TreeSHAP (Lundberg et al., 2020), in one pass down each tree and one back up.

Let each feature of a row be known with chance t. A feature's Shapley value is the integral over t
of how fast the expected margin grows with its own chance (Owen, 1972). That is a polynomial, which
a few Gauss-Legendre points integrate exactly. The passes are those of Linear TreeShap (Yu et al.,
2022).

On the path to a node, a feature's splits let a share `cover` of the training rows through. The
row *passes* (1) if they all let it through, or else not (0). The feature's *factor* is then
`(1 - t) * cover + t * passes`, and the chance of reaching the node is the product of the factors.
"""

from typing import NamedTuple

import numpy as np

from fl_app.learners.trees.compiled import kernel
from fl_app.learners.trees.forest import ROOT, Forest
from fl_app.threads import map_in_threads

_ROWS_AT_ONCE = 256  # side by side in vector instructions, and within the processor's cache
_LEAST_SHARE = 1e-9  # so that no factor is zero


class Tree(NamedTuple):
    """Tables by node. Node 0 is the root, and parents come before their children."""

    parent: np.ndarray
    earlier: np.ndarray  # the nearest ancestor that a split on the same feature made, or the root
    feature: np.ndarray  # of the split that made the node
    admits: np.ndarray  # (nodes, BINS): 1 for the bins that the split sends here
    left: np.ndarray  # the first of its two children, or 0 for a leaf
    value: np.ndarray  # (nodes, outputs)
    # Both are (nodes, points, 3), to be multiplied by 1, by the `passes` of `earlier`, by its own.
    ratio: np.ndarray  # of its feature's factor to that at `earlier`
    credit: np.ndarray  # its feature's part in the expected value of the leaves below


class Explainer:
    """Each feature's part in a forest's margins."""

    def __init__(self, forest: Forest) -> None:
        roots = _first_splits(forest)
        self._trees: list[Tree] = []
        self._mean = forest.bias.astype(float)
        for root in np.unique(roots):
            tree, mean = _tree(forest, np.flatnonzero(roots == root))
            self._trees.append(tree)
            self._mean += mean

    def contributions(self, bins: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Values (N, features) and mean margins (N,), for bins (N, features) and outputs (N,)."""
        values = np.zeros(bins.shape)

        def explain_from(first: int) -> None:
            rows = slice(first, first + _ROWS_AT_ONCE)
            by_feature = np.ascontiguousarray(bins[rows].T, np.uint8)
            found = np.zeros(by_feature.shape)
            for tree in self._trees:
                _add_tree(*tree, by_feature, outputs[rows], found)
            values[rows] = found.T

        work = len(bins) * len(self._trees)
        map_in_threads(explain_from, range(0, len(bins), _ROWS_AT_ONCE), work)
        return values, self._mean[outputs]


@kernel
def _add_tree(
    parent: np.ndarray,
    earlier: np.ndarray,
    feature: np.ndarray,
    admits: np.ndarray,
    left: np.ndarray,
    value: np.ndarray,
    ratio: np.ndarray,
    credit: np.ndarray,
    bins: np.ndarray,
    outputs: np.ndarray,
    found: np.ndarray,
) -> None:
    """Add the values of a `Tree` to `found`, which like `bins` is (features, N)."""
    nodes, points, _ = ratio.shape
    rows = len(outputs)
    passes = np.empty((nodes, rows))
    # On the way down the chance of reaching a node, and then the expected value of its leaves.
    sums = np.empty((nodes, points, rows))
    for row in range(rows):
        passes[0, row] = 1
        for point in range(points):
            sums[0, point, row] = 1

    for node in range(1, nodes):
        above, before, column = parent[node], earlier[node], feature[node]
        for row in range(rows):
            passes[node, row] = passes[before, row] * admits[node, bins[column, row]]
        for point in range(points):
            a, b, c = ratio[node, point, 0], ratio[node, point, 1], ratio[node, point, 2]
            for row in range(rows):
                step = a + b * passes[before, row] + c * passes[node, row]
                sums[node, point, row] = sums[above, point, row] * step

    leaf = np.empty(rows)
    for node in range(nodes - 1, 0, -1):
        child, before, column = left[node], earlier[node], feature[node]
        if not child:
            for row in range(rows):
                leaf[row] = value[node, outputs[row]]
        for point in range(points):
            b, c = credit[node, point, 1], credit[node, point, 2]  # the first is always 0
            for row in range(rows):
                if child:
                    below = sums[child, point, row] + sums[child + 1, point, row]
                else:
                    below = sums[node, point, row] * leaf[row]
                sums[node, point, row] = below
                found[column, row] += below * (b * passes[before, row] + c * passes[node, row])


def _tree(forest: Forest, splits: np.ndarray) -> tuple[Tree, np.ndarray]:
    """The tree of these ascending splits, and its (outputs,) mean over the training rows."""
    nodes = np.append(ROOT, 2 * splits[:, None] + np.arange(2))
    split_nodes = nodes.searchsorted(forest.parent[splits])
    parent = np.append(0, split_nodes.repeat(2))
    feature = np.append(0, forest.feature[splits].repeat(2))
    left = np.zeros(len(nodes), np.int64)
    left[split_nodes] = np.arange(1, len(nodes), 2)
    goes_right = np.unpackbits(forest.rules[forest.rule[splits]], axis=1, bitorder="little")
    right_share = forest.right_share[splits].astype(float).clip(_LEAST_SHARE, 1 - _LEAST_SHARE)
    share = _by_node(1 - right_share, right_share)
    value = _by_node(*forest.value[splits].astype(float).swapaxes(0, 1))

    earlier = np.zeros(len(nodes), np.int64)
    reach, cover = np.ones((2, len(nodes)))
    features_above: list[dict[int, int]] = [{}]  # for each node, the last that each feature made
    for node in range(1, len(nodes)):
        path = features_above[parent[node]]
        earlier[node] = path.get(feature[node], 0)
        features_above.append(path | {feature[node]: node})
        reach[node] = reach[parent[node]] * share[node]
        cover[node] = cover[earlier[node]] * share[node]

    ratio, credit = _coefficients(cover, cover[earlier], max(map(len, features_above)))
    admits = _by_node(1 - goes_right, goes_right)
    # Numba tests every signed index for being negative.
    parent, earlier, feature, left = np.array([parent, earlier, feature, left], np.uint32)
    tree = Tree(parent, earlier, feature, admits, left, value, ratio, credit)
    return tree, reach[left == 0] @ value[left == 0]


def _coefficients(
    cover: np.ndarray, before: np.ndarray, features: int
) -> tuple[np.ndarray, np.ndarray]:
    """`Tree.ratio` and `Tree.credit`, for paths with at most so many distinct features."""
    points, weights = np.polynomial.legendre.leggauss((features + 1) // 2)
    t = (points + 1) / 2
    cover, before = cover[:, None], before[:, None]
    ratios, credits = [], []
    for passed, passes in (0, 0), (1, 0), (1, 1):
        factor = (1 - t) * cover + t * passes
        former = (1 - t) * before + t * passed
        ratios.append(factor / former)
        credits.append(weights / 2 * ((passes - cover) / factor - (passed - before) / former))
    ratio, credit = np.diff(np.stack([ratios, credits]), axis=1, prepend=0).transpose(0, 2, 3, 1)
    return ratio.copy(), credit.copy()


def _by_node(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """From arrays by split. The root gets zeros."""
    both = np.stack([left, right], axis=1).reshape(-1, *left.shape[1:])
    return np.insert(both, 0, 0, axis=0)


def _first_splits(forest: Forest) -> np.ndarray:
    """(S,): the first split of each split's tree."""
    roots = np.arange(len(forest))
    for _ in range(forest.depth()):
        parents = forest.parent[roots]
        roots = np.where(parents == ROOT, roots, parents // 2)
    return roots
