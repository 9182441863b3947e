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

# The rows that go down a tree side by side. Their steps do not wait for each other.
_ROWS_AT_ONCE = 4096
_SUMMED_AT_ONCE = 2**14  # rows, whose derivatives stay in the processor's cache from tree to tree
_SCATTERED_AT_ONCE = 2**10


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile at the first call, and keep the code for later processes if a folder can take it."""
    options: dict[str, Any] = {"nogil": True, "fastmath": {"contract"}}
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
def _child(routes: Routes, bins: np.ndarray, node: int, row: int) -> uint32:
    bin_ = bins[uint32(routes.feature[node]), row]
    return uint32(routes.left[node] + routes.goes_right[uint32(routes.rule[node]) + bin_])


@kernel
def find_lanes(
    nodes: np.ndarray, places: np.ndarray, firsts: np.ndarray, masks: np.ndarray, lanes: np.ndarray
) -> None:
    """Write the (n,) `lanes` of the rows at `places`. A node's rows take turns among its lanes."""
    for row in range(uint64(len(places))):
        node = uint32(nodes[places[row]])
        lanes[row] = firsts[node] + (row & masks[node])


class Summands(NamedTuple):
    """What a round's n rows add to the histograms of every feature. See `Lanes`."""

    places: np.ndarray  # (n,) uint32: among the node's training rows
    lanes: np.ndarray  # (trees, n) uint16
    bounds: np.ndarray  # (open nodes + 1,): where each one's lanes start; then come the spare ones
    lane_count: int
    derivatives: np.ndarray  # (n, 2 * outputs): the gradients, then the hessians


@kernel
def sum_all_rows(
    summands: Summands, bins: np.ndarray, merged: np.ndarray, trees: np.ndarray
) -> np.ndarray:
    """(merged bins, lanes or more, 2 * outputs): one feature's sums in these `trees`."""
    places, lanes, bounds, _, derivatives = summands
    table, start_of = _empty_table(summands, merged)
    cells = table.reshape(-1, table.shape[2])
    parts = range(uint64(cells.shape[1]))
    starts = np.empty(_SUMMED_AT_ONCE, uint32)
    for first in range(0, len(places), _SUMMED_AT_ONCE):
        some = slice(first, first + _SUMMED_AT_ONCE)
        own_places, own_derivatives = places[some], derivatives[some]
        rows = range(uint64(len(own_places)))
        for row in rows:
            starts[row] = start_of[bins[own_places[row]]]
        for tree in trees:
            own_lanes = lanes[tree, some]
            if cells.shape[1] == 2:  # this is where a large table's time goes
                for row in rows:
                    _add_pair(cells, starts[row] + own_lanes[row], own_derivatives, row)
                continue
            for row in rows:
                if own_lanes[row] < bounds[-1]:
                    cell = starts[row] + own_lanes[row]
                    for part in parts:
                        cells[cell, part] += own_derivatives[row, part]
    return table


@kernel
def sum_some_rows(
    summands: Summands,
    bins: np.ndarray,
    merged: np.ndarray,
    trees: np.ndarray,
    places: np.ndarray,
    row_at: np.ndarray,
) -> np.ndarray:
    """`sum_all_rows` for the rows at `places`. `row_at` has their number among the n, or -1."""
    _, lanes, bounds, _, derivatives = summands
    table, start_of = _empty_table(summands, merged)
    cells = table.reshape(-1, table.shape[2])
    parts = range(uint64(cells.shape[1]))
    rows, starts = np.empty(len(places), uint32), np.empty(len(places), uint32)
    count = 0
    for place in places:
        rows[count] = row_at[place]
        starts[count] = start_of[bins[place]]
        count += row_at[place] >= 0
    for first in range(0, count, _SCATTERED_AT_ONCE):
        some = range(uint64(first), uint64(min(first + _SCATTERED_AT_ONCE, count)))
        for tree in trees:
            own_lanes = lanes[tree]
            if cells.shape[1] == 2:
                for at in some:
                    _add_pair(cells, starts[at] + own_lanes[rows[at]], derivatives, rows[at])
                continue
            for at in some:
                row = rows[at]
                if own_lanes[row] < bounds[-1]:
                    cell = starts[at] + own_lanes[row]
                    for part in parts:
                        cells[cell, part] += derivatives[row, part]
    return table


@kernel
def join_lanes(
    table: np.ndarray, bounds: np.ndarray, nodes: np.ndarray, sums: np.ndarray, first_cell: int
) -> None:
    """Write these nodes' histograms to the (2 * outputs, cells) `sums`, from `first_cell` on."""
    width, _, parts = table.shape
    for place, node in enumerate(nodes):
        lanes = range(uint64(bounds[node]), uint64(bounds[node + 1]))
        first = uint64(first_cell + place * width)
        for bin_ in range(uint64(width)):
            for part in range(uint64(parts)):
                total = 0.0
                for lane in lanes:
                    total += table[bin_, lane, part]
                sums[part, first + bin_] = total


@kernel
def add_rest(
    totals: np.ndarray, nodes: np.ndarray, width: int, bin_: int, sums: np.ndarray, first_cell: int
) -> None:
    """After `join_lanes`, put into one bin what the histograms lack of their nodes' `totals`."""
    for part in range(len(totals)):
        for place, node in enumerate(nodes):
            own = sums[part, first_cell + place * width :][:width]
            own[bin_] += totals[part, node] - own.sum()


@kernel
def _empty_table(summands: Summands, merged: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Zeros for `sum_all_rows`, and the cell at which each of the feature's bins starts."""
    # A bin's lanes take an odd number of cache lines, or all bins would compete for the same few.
    stride = summands.lane_count // 8 * 8 + 12
    start_of = np.empty(len(merged), uint32)
    width = 0
    for bin_ in range(len(merged)):
        start_of[bin_] = merged[bin_] * stride
        width = max(width, merged[bin_] + 1)
    return np.zeros((width, stride, summands.derivatives.shape[1])), start_of


def _pair_addition(_: Any, table: Any, cell: Any, derivatives: Any, row: Any) -> Any:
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


# Numba supplies the first argument, which its type hints do not say.
_add_pair: Callable[..., None] = intrinsic(_pair_addition)
