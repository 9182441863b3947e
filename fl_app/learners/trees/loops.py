"""Moving rows down trees, and the choice between NumPy and Numba for the inner loops.

Both give the same bits. Numba's loops in `compiled` are many times faster but take half a second
to load, so only large inputs use them, and a process that trains many small models.
"""

import numpy as np

from fl_app.learners.trees.forest import Forest, Routes
from fl_app.threads import map_in_threads

MANY_VALUES = 80_000  # in a training table, which repay Numba's start within `_USUAL_ROUNDS`
_USUAL_ROUNDS = 100
_MANY_SCORED_ROWS = 45_000
_ROWS_A_THREAD = 2**15
_CACHED_NODES = 2**14  # NumPy's arrays of more would not stay in the processor's cache
_NODES_AT_ONCE = 2**23

_values_in_process = 0
_values_summed = 0


def declare_training(values: int) -> None:
    """Give rows times features times outputs for all nodes of a process, which share Numba."""
    global _values_in_process
    _values_in_process = values


def count_round(values: int) -> None:
    """Give rows times features times outputs of the histograms that a node is about to sum."""
    global _values_summed
    _values_summed += values


def worth_compiling(rows: int) -> bool:
    """Whether a loop over so many rows should be Numba's."""
    values = max(_values_in_process, _values_summed // _USUAL_ROUNDS)
    return rows >= _MANY_SCORED_ROWS or values >= MANY_VALUES


def margins_of(
    forest: Forest, bins: np.ndarray, depth: int, trees: int | None = None
) -> np.ndarray:
    """(outputs, N) for (features, N) bins, from all trees or from the first `trees`."""
    margins = np.repeat(forest.bias[:, None].astype(float), bins.shape[1], axis=1)
    entrances = forest.entrances[:trees]
    at_once = max(1, _NODES_AT_ONCE // max(1, bins.shape[1]))
    for first in range(0, len(entrances), at_once):
        nodes = np.repeat(entrances[first : first + at_once, None], bins.shape[1], axis=1)
        descend(forest.routes, bins, nodes, depth, margins)
    return margins


def descend(
    routes: Routes, bins: np.ndarray, nodes: np.ndarray, levels: int, margins: np.ndarray
) -> None:
    """Move each row down each tree, and add the change in its values to its margins.

    `bins` is (features, N). `nodes` (trees, N) and `margins` (outputs, N) are changed in place.
    """
    trees, rows = nodes.shape
    if not worth_compiling(rows):
        loop = _descend
        at_once = max(1, _CACHED_NODES // max(1, trees))
    else:
        from fl_app.learners.trees import compiled

        loop = compiled.descend
        at_once = _ROWS_A_THREAD

    def descend_from(first: int) -> None:
        loop(routes, bins, nodes, levels, margins, first, min(first + at_once, rows))

    map_in_threads(descend_from, range(0, rows, at_once), rows)


def _descend(
    routes: Routes,
    bins: np.ndarray,
    nodes: np.ndarray,
    levels: int,
    margins: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """`descend` for the rows from `first` to before `stop`."""
    flat_bins, row_count = bins.ravel(), np.intp(bins.shape[1])
    row = np.arange(first, stop)
    node = nodes[:, first:stop].astype(np.intp)
    margins[:, first:stop] -= routes.value.take(node, axis=1).sum(axis=1)
    for _ in range(levels):
        bin_ = flat_bins.take(routes.feature.take(node) * row_count + row)
        right = routes.goes_right.take(routes.rule.take(node) + bin_)
        node = (routes.left.take(node) + right).astype(np.intp)
    margins[:, first:stop] += routes.value.take(node, axis=1).sum(axis=1)
    nodes[:, first:stop] = node
