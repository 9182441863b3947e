"""Where the boxes and arrows of a directed graph go, in layers from top to bottom.

Sugiyama, Tagawa and Toda, "Methods for Visual Understanding of Hierarchical System Structures",
1981. An arrow gets a point in every layer that it crosses, which keeps it clear of the boxes.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import pairwise

import numpy as np
from scipy.optimize import isotonic_regression

Arrow = tuple[str, str]
# Widths in inches.
BOX = 1.75
_LABEL = 0.72  # of an arrow
_LINE = 0.16  # an arrow that passes by
_SWEEPS = 12


@dataclass(frozen=True)
class Layout:
    """Places as (inches across, layer). Boxes lie in even layers and labels in odd ones."""

    boxes: dict[str, tuple[float, int]]
    routes: dict[Arrow, np.ndarray]  # (points, 2) from box to box; the label is at the second


def lay_out(arrows: Sequence[Arrow], top: str, bottom: str) -> Layout:
    """`arrows` come in order of importance, and the first ones are the likeliest to point down."""
    layers: dict[Hashable, int] = {name: 2 * rank for name, rank in _ranks(arrows, top, bottom)}
    names = list(map(str, layers))
    widths: dict[Hashable, float] = dict.fromkeys(names, BOX)
    chains = {}
    for source, target in arrows:
        step = 1 if layers[target] > layers[source] else -1
        points: list[Hashable] = []
        for layer in range(layers[source] + step, layers[target], step):
            point = source, target, layer
            layers[point] = layer
            widths[point] = _LINE if points else _LABEL
            points.append(point)
        chains[source, target] = [source, *points, target]

    across = _spread(layers, widths, list(chains.values()))
    return Layout(
        boxes={name: (across[name], layers[name]) for name in names},
        routes={
            arrow: np.array([(across[point], layers[point]) for point in chain])
            for arrow, chain in chains.items()
        },
    )


def _ranks(arrows: Sequence[Arrow], top: str, bottom: str) -> list[tuple[str, int]]:
    """Each box lies below all that point to it, but for the arrows that would close a cycle."""
    above: dict[str, set[str]] = {name: set() for arrow in arrows for name in arrow}
    for source, target in _from_the_top(arrows, top):
        if target in above[source]:
            continue
        for name, others in above.items():
            if name == target or target in others:
                others |= above[source] | {source}
    for name, others in above.items():
        if name == bottom:
            others |= above.keys() - {bottom}
        elif name != top and top in above:
            others.add(top)
    ranks: dict[str, int] = {}
    for name in TopologicalSorter(above).static_order():
        ranks[name] = 1 + max((ranks[other] for other in above[name]), default=-1)
    return sorted(ranks.items())


def _from_the_top(arrows: Sequence[Arrow], top: str) -> Iterator[Arrow]:
    """The arrows in their order, but each only once its source has been reached, if it can be."""
    waiting = list(arrows)
    reached = {top}
    while waiting:
        arrow = next((arrow for arrow in waiting if arrow[0] in reached), waiting[0])
        waiting.remove(arrow)
        reached.update(arrow)
        yield arrow


def _spread(
    layers: dict[Hashable, int], widths: dict[Hashable, float], chains: list[list[Hashable]]
) -> dict[Hashable, float]:
    """Move each point, layer by layer, as near to its neighbours as the others leave room for."""
    neighbours = defaultdict(list)
    members = defaultdict(list)
    for chain in chains:
        for first, second in pairwise(chain):
            neighbours[first].append(second)
            neighbours[second].append(first)
    for point, layer in layers.items():
        members[layer].append(point)

    across = dict.fromkeys(layers, 0.0)
    for sweep in range(2 * _SWEEPS):
        direction = -1 if sweep % 2 else 1
        for layer in sorted(members)[::direction]:
            wanted = {}
            for point in members[layer]:
                # Following one side alone untangles the arrows; following both straightens them.
                behind = [n for n in neighbours[point] if layers[n] == layer - direction]
                followed = behind if behind and sweep < _SWEEPS else neighbours[point]
                wanted[point] = float(np.mean([across[other] for other in followed]))
            row = sorted(members[layer], key=wanted.__getitem__)
            room = np.array([widths[point] for point in row])
            packed = room.cumsum() - room / 2
            shifts = isotonic_regression([wanted[point] for point in row] - packed).x
            across.update(zip(row, (packed + shifts).tolist(), strict=True))
    return across
