"""Sums of the rows' derivatives by node and bin, for several features in one pass.

A pass over the rows costs the same however many cells it fills. So features with few bins share
one table of all their combinations, from which each feature's own sums follow.
"""

import math
from typing import NamedTuple

import numpy as np

from fl_app.learners.trees import loops

_ROWS_PER_CELL = 4  # with fewer, reading a shared table costs more than the pass that it saves
_MOST_CELLS = 2**14  # more would not stay in the processor's cache


class Axis(NamedTuple):
    """One axis of a table."""

    places: np.ndarray  # (N,) unsigned: each row's place along it
    length: int


def two_way_sums(nodes: Axis, features: list[Axis], derivatives: np.ndarray) -> list[np.ndarray]:
    """For each feature, the (outputs, nodes, bins) sums of the (outputs, N) `derivatives`."""
    most_cells = min(derivatives.shape[1] // _ROWS_PER_CELL, _MOST_CELLS)
    lengths = [feature.length for feature in features]
    sums = {}
    for group in _groups(lengths, most_cells // nodes.length):
        table = _table([features[member] for member in group] + [nodes], derivatives)
        for member in group:
            # (outputs, this feature, the later features, nodes)
            table = table.reshape(len(derivatives), lengths[member], -1, nodes.length)
            sums[member] = np.einsum("obln->onb", table)
            table = table.sum(axis=1)
    return [sums[member] for member in range(len(features))]


def _groups(lengths: list[int], most: int) -> list[list[int]]:
    """Places in `lengths`, in few groups whose lengths multiply to at most `most` if they can."""
    groups: list[list[int]] = []
    products: list[int] = []
    for member in np.argsort(lengths)[::-1].tolist():
        for number, product in enumerate(products):
            if product * lengths[member] <= most:
                groups[number].append(member)
                products[number] *= lengths[member]
                break
        else:
            groups.append([member])
            products.append(lengths[member])
    return groups


def _table(axes: list[Axis], derivatives: np.ndarray) -> np.ndarray:
    """(outputs, cells): the sums for every combination of places, the last axis running fastest."""
    first, *others = axes
    size = math.prod(axis.length for axis in axes)
    narrowest = np.uint16 if size < 2**16 else np.uint32
    cells: np.ndarray = first.places.astype(narrowest)
    for axis in others:
        cells *= axis.length
        cells += axis.places
    sums = np.zeros((len(derivatives), size), complex)
    loops.accumulate(sums, cells, derivatives)
    return sums
