"""The inner loops of `loops` for large inputs, compiled by Numba and run on all cores."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numba
import numpy as np
import torch

from fl_app.learners.trees.forest import Routes

# The rows that go down a tree side by side. Their steps do not wait for each other.
_ROWS_AT_ONCE = 512


def descend(
    routes: Routes, bins: np.ndarray, nodes: np.ndarray, levels: int, margins: np.ndarray
) -> None:
    """See `loops.descend`."""
    # Numba checks a signed index for being negative, which takes as long as the step itself.
    tables = [table.view(np.uint32) for table in (routes.feature, routes.rule, routes.left)]
    shared = (*tables, routes.value, routes.goes_right, bins, nodes.view(np.uint32))
    ends = np.linspace(0, bins.shape[1], torch.get_num_threads() + 1).astype(np.int64)
    calls = [(*shared, levels, margins, first, stop) for first, stop in pairwise(ends)]
    _in_threads(_descend, calls)


def accumulate(
    sums: list[np.ndarray],
    bins: list[np.ndarray],
    slots: list[list[np.ndarray]],
    derivatives: np.ndarray,
) -> None:
    """Fill the `sums` of `loops.histograms`."""

    def one_feature(sums: np.ndarray, bins: np.ndarray, slots: list[np.ndarray]) -> None:
        for output_sums, values in zip(sums, derivatives, strict=True):
            for slot in slots:
                _accumulate(output_sums, bins, slot.view(np.uint32), values)

    _in_threads(one_feature, zip(sums, bins, slots, strict=True))


def _in_threads(function: Callable[..., None], calls: Iterable[tuple[Any, ...]]) -> None:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for future in [pool.submit(function, *arguments) for arguments in calls]:
            future.result()


@numba.njit(nogil=True)
def _descend(
    feature: np.ndarray,
    rule: np.ndarray,
    left: np.ndarray,
    value: np.ndarray,
    goes_right: np.ndarray,
    bins: np.ndarray,
    nodes: np.ndarray,
    levels: int,
    margins: np.ndarray,
    first: int,
    stop: int,
) -> None:
    for start in range(first, stop, _ROWS_AT_ONCE):
        rows = range(np.uint64(start), np.uint64(min(start + _ROWS_AT_ONCE, stop)))
        for tree in range(len(nodes)):
            for output in range(len(margins)):
                for row in rows:
                    margins[output, row] -= value[output, nodes[tree, row]]
            for _ in range(levels):
                for row in rows:
                    node = nodes[tree, row]
                    right = goes_right[rule[node] + bins[feature[node], row]]
                    nodes[tree, row] = left[node] + right
            for output in range(len(margins)):
                for row in rows:
                    margins[output, row] += value[output, nodes[tree, row]]


@numba.njit(nogil=True)
def _accumulate(sums: np.ndarray, bins: np.ndarray, slots: np.ndarray, values: np.ndarray) -> None:
    for row in range(len(bins)):
        sums[slots[row], bins[row]] += values[row]
