"""Where the compiled loops add a row's derivatives, within a bin.

An addition to a cell must wait for the one before it. So a node that holds many of the rows, such
as a root, has several lanes in which its rows take turns, and which are added up in the end.
"""

from typing import NamedTuple, Self

import numpy as np

from fl_app.learners.trees import compiled
from fl_app.learners.trees.forest import ROOT
from fl_app.learners.trees.margins import Margins
from fl_app.threads import map_in_threads

_MOST_LANES = 2**16


class Lanes(NamedTuple):
    """The open nodes' lanes, and after them spare ones for the rows of all other nodes."""

    of_rows: np.ndarray  # (trees, n) uint16, for the trees that have open nodes, oldest first
    bounds: np.ndarray  # (open nodes + 1,): where each one's lanes start, and then the spare ones
    total: int

    @classmethod
    def deal(
        cls, nodes: np.ndarray, trees: np.ndarray, margins: Margins, places: np.ndarray, most: int
    ) -> Self:
        """For the n rows at `places`. Each tree's open `nodes` share up to `most` lanes."""
        forest = margins.forest
        assert forest is not None
        distinct, tree_of_node, sizes = np.unique(trees, return_inverse=True, return_counts=True)
        counts = _power_of_two(most // sizes)[tree_of_node]
        bounds = np.append(0, counts.cumsum())
        spare = int(_power_of_two(np.array(most)))
        total = int(bounds[-1]) + spare
        if total > _MOST_LANES or distinct[0] < 0 or distinct[-1] > len(forest.entrances):
            raise ValueError("The open nodes do not fit the forest.")
        of_rows = np.empty((len(distinct), len(places)), np.uint16)

        def deal_in(place: int) -> None:
            own = np.flatnonzero(tree_of_node == place)
            firsts = np.full(len(forest.routes.left) + 1, bounds[-1], np.uint16)
            masks = np.full(len(firsts), spare - 1, np.uint16)
            firsts[nodes[own]] = bounds[own]
            masks[nodes[own]] = counts[own] - 1
            if distinct[place] == len(forest.entrances):
                turns = np.arange(len(places), dtype=np.uint32) & masks[ROOT]
                of_rows[place] = firsts[ROOT] + turns
            else:
                reached = margins.nodes_in(distinct[place])
                compiled.find_lanes(reached, places, firsts, masks, of_rows[place])

        map_in_threads(deal_in, range(len(distinct)), len(places))
        return cls(of_rows, bounds, total)


def _power_of_two(numbers: np.ndarray) -> np.ndarray:
    """The largest that is no larger than each number, or 1."""
    return 1 << np.log2(numbers.clip(min=1)).astype(np.int64)
