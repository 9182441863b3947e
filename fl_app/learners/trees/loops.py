"""The two inner loops: moving rows down trees, and summing gradients by node and bin.

Each is written in NumPy here, and for Numba in `compiled`. Both give the same bits. Numba is
several times faster but takes a second to start, so only large inputs use it.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch

from fl_app.learners.trees.forest import Forest, Routes

Item = TypeVar("Item")
Result = TypeVar("Result")

MANY_ROWS = 45_000  # from so many on, the loops are compiled and run on all cores
_ROWS_A_THREAD = 2**13
_CACHED_NODES = 2**14  # NumPy's arrays of more would not stay in the processor's cache
_NODES_AT_ONCE = 2**23

_rows_in_process = 0


def declare_training_rows(rows: int) -> None:
    """Say how many training rows all nodes of this process hold, as they share Numba's start."""
    global _rows_in_process
    _rows_in_process = rows


def _worth_compiling(rows: int) -> bool:
    return max(rows, _rows_in_process) >= MANY_ROWS


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], rows: int
) -> list[Result]:
    """The function's result for each item, from several threads if the work has many `rows`."""
    if rows < MANY_ROWS:
        return [function(item) for item in items]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(function, items))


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
    if not _worth_compiling(rows):
        loop = _descend
        at_once = max(1, _CACHED_NODES // max(1, trees))
    else:
        from fl_app.learners.trees import compiled

        loop = compiled.descend
        at_once = _ROWS_A_THREAD

    def descend_from(first: int) -> None:
        loop(routes, bins, nodes, levels, margins, first, min(first + at_once, rows))

    map_in_threads(descend_from, range(0, rows, at_once), rows)


def accumulate(sums: np.ndarray, cells: np.ndarray, derivatives: np.ndarray) -> None:
    """Add the (outputs, N) `derivatives` to the (outputs, size) `sums` at the (N,) `cells`.

    They are complex numbers, so that one addition serves the gradient and the hessian.
    """
    add_at: Callable[..., None]
    if not _worth_compiling(len(cells)):
        add_at = np.add.at
        cells = cells.astype(np.intp)
    else:
        from fl_app.learners.trees import compiled

        add_at = compiled.add_at
    for output_sums, values in zip(sums, derivatives, strict=True):
        add_at(output_sums, cells, values)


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
