"""The inner loops of `loops`, compiled by Numba.

Indices are made unsigned, since Numba would otherwise test each for being negative.
"""

import numba
import numpy as np
from numpy import uint32

from fl_app.learners.trees.forest import Routes

# The rows that go down a tree side by side. Their steps do not wait for each other.
_ROWS_AT_ONCE = 512


@numba.njit(nogil=True)
def descend(
    routes: Routes,
    bins: np.ndarray,
    nodes: np.ndarray,
    levels: int,
    margins: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """`loops.descend` for the rows from `first` to before `stop`."""
    feature, rule, left, value, goes_right = routes
    for start in range(first, stop, _ROWS_AT_ONCE):
        rows = range(np.uint64(start), np.uint64(min(start + _ROWS_AT_ONCE, stop)))
        for tree in range(len(nodes)):
            for output in range(len(margins)):
                for row in rows:
                    margins[output, row] -= value[output, uint32(nodes[tree, row])]
            for _ in range(levels):
                for row in rows:
                    node = uint32(nodes[tree, row])
                    bin_ = bins[uint32(feature[node]), row]
                    nodes[tree, row] = left[node] + goes_right[uint32(rule[node]) + bin_]
            for output in range(len(margins)):
                for row in rows:
                    margins[output, row] += value[output, uint32(nodes[tree, row])]


@numba.njit(nogil=True)
def add_at(sums: np.ndarray, cells: np.ndarray, values: np.ndarray) -> None:
    """As `np.add.at`, for one-dimensional arrays and unsigned `cells`."""
    for row in range(len(cells)):
        sums[cells[row]] += values[row]
