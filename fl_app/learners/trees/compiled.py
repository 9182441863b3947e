"""The trees' inner loops, compiled by Numba.

Indices are made unsigned, since Numba would otherwise test each for being negative. Nothing here
checks bounds, so the callers must.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy import uint32, uint64

from fl_app.learners.trees.forest import Routes

NO_BIN = -1

# The rows that go down a tree side by side. Their steps do not wait for each other.
_ROWS_AT_ONCE = 4096
_SUMMED_AT_ONCE = 2**14  # rows, whose derivatives stay in the processor's cache from tree to tree


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile at the first call, and keep the code for later processes if a folder can take it."""
    options = {"nogil": True, "fastmath": {"contract"}}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return numba.njit(function, **options)


@kernel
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
    value = routes.value
    before = np.empty(_ROWS_AT_ONCE, uint32)
    for start in range(first, stop, _ROWS_AT_ONCE):
        end = min(start + _ROWS_AT_ONCE, stop)
        rows = range(uint64(end - start))
        for tree in range(len(nodes)):
            reached = nodes[tree, start:end]
            if levels == 1 and len(margins) == 1:  # a usual round, in one pass
                own, values = margins[0, start:end], value[0]
                for row in rows:
                    node = uint32(reached[row])
                    child = _child(routes, bins, node, uint64(start) + row)
                    reached[row] = child
                    own[row] += values[child] - values[node]
                continue
            for row in rows:
                before[row] = reached[row]
            for _ in range(levels):
                for row in rows:
                    reached[row] = _child(routes, bins, uint32(reached[row]), uint64(start) + row)
            for output in range(len(margins)):
                own, values = margins[output, start:end], value[output]
                for row in rows:
                    own[row] += values[uint32(reached[row])] - values[before[row]]


@kernel
def _child(routes: Routes, bins: np.ndarray, node: int, row: int) -> int:
    bin_ = bins[uint32(routes.feature[node]), row]
    return uint32(routes.left[node] + routes.goes_right[uint32(routes.rule[node]) + bin_])


class Summands(NamedTuple):
    """What a round's n rows add to the histograms of every feature."""

    places: np.ndarray  # (n,) uint32: among the node's training rows
    slots: np.ndarray  # (trees, n) uint16: a row's place among the open nodes, or their number
    derivatives: np.ndarray  # (n, 2 * outputs): the gradients, then the hessians
    totals: np.ndarray  # (2 * outputs, open nodes); needed only where a bin is skipped


@kernel
def sum_feature(
    summands: Summands,
    bins: np.ndarray,
    merged: np.ndarray,
    skipped: int,
    nodes: np.ndarray,
    trees: np.ndarray,
    sums: np.ndarray,
    first_cell: int,
) -> None:
    """Write one feature's histograms to the (2 * outputs, cells) `sums`, from `first_cell` on.

    `merged` and `nodes` are those of its `Block`, and `trees` the rows of `slots` that hold these
    nodes. The rows in the merged bin `skipped` are not visited, since the totals give their sums.
    """
    places, slots, derivatives, totals = summands
    parts, count = totals.shape
    width = merged.max() + 1
    # A bin's slots take an odd number of cache lines, or all bins would compete for the same few.
    stride = count // 8 * 8 + 12
    table = np.zeros((width * stride, parts))
    start_of = np.empty(len(merged), uint32)
    for bin_ in range(len(merged)):
        start_of[bin_] = merged[bin_] * stride

    starts, rows = np.empty(_SUMMED_AT_ONCE, uint32), np.empty(_SUMMED_AT_ONCE, uint32)
    for first in range(0, len(places), _SUMMED_AT_ONCE):
        some = slice(first, first + _SUMMED_AT_ONCE)
        own_places = places[some]
        for row in range(uint64(len(own_places))):
            starts[row] = start_of[bins[own_places[row]]]
        if skipped == NO_BIN and parts == 2:
            for tree in trees:
                _add_all(table, starts, slots[tree, some], derivatives[some])
            continue
        kept = 0
        for row in range(uint64(len(own_places))):
            if starts[row] != skipped * stride:
                rows[uint64(kept)] = row
                kept += 1
        for tree in trees:
            _add_rows(table, starts, slots[tree, some], derivatives[some], rows[:kept], count)

    for place, node in enumerate(nodes):
        for part in range(parts):
            rest = totals[part, node]
            own = sums[part, first_cell + place * width :]
            for bin_ in range(width):
                own[bin_] = table[bin_ * stride + node, part]
                rest -= own[bin_]
            if skipped != NO_BIN:
                own[skipped] = rest


@kernel
def _add_rows(
    table: np.ndarray,
    starts: np.ndarray,
    slots: np.ndarray,
    derivatives: np.ndarray,
    rows: np.ndarray,
    no_slot: int,
) -> None:
    """Add the derivatives of these `rows` to the table, at their `starts` plus their `slots`."""
    parts = uint64(derivatives.shape[1])
    if parts == 2:
        for row in rows:
            _add_pair(table, starts[row] + slots[row], derivatives, row)
        return
    for row in rows:
        if slots[row] != no_slot:
            cell = starts[row] + slots[row]
            for part in range(parts):
                table[cell, part] += derivatives[row, part]


@kernel
def _add_all(
    table: np.ndarray, starts: np.ndarray, slots: np.ndarray, derivatives: np.ndarray
) -> None:
    """`_add_rows` for all rows and one output, which is where a large table's time goes.

    It finds four rows' cells before it writes to any, so that the processor need not wait.
    """
    one, four = uint64(1), uint64(4)
    fours = uint64(len(slots)) // four
    for number in range(fours):
        a = number * four
        b = a + one
        c = b + one
        d = c + one
        cell_a, cell_b = starts[a] + slots[a], starts[b] + slots[b]
        cell_c, cell_d = starts[c] + slots[c], starts[d] + slots[d]
        _add_pair(table, cell_a, derivatives, a)
        _add_pair(table, cell_b, derivatives, b)
        _add_pair(table, cell_c, derivatives, c)
        _add_pair(table, cell_d, derivatives, d)
    for row in range(fours * four, uint64(len(slots))):
        _add_pair(table, starts[row] + slots[row], derivatives, row)


@intrinsic
def _add_pair(_: Any, table: Any, cell: Any, derivatives: Any, row: Any) -> Any:
    """`table[cell] += derivatives[row]` for contiguous arrays of two columns, in one instruction.

    Numba would add each number by itself, which takes half as long again.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pair = ir.VectorType(ir.DoubleType(), 2)

        def address(place: int) -> Any:
            array = context.make_array(signature.args[place])(context, builder, arguments[place])
            pairs = builder.bitcast(array.data, pair.as_pointer())
            return builder.gep(pairs, [arguments[place + 1]])

        target, source = address(0), address(2)
        total = builder.fadd(builder.load(target, align=8), builder.load(source, align=8))
        builder.store(total, target, align=8)

    return numba.void(table, numba.uint64, derivatives, numba.uint64), generate
