"""Telling apart large numbers that lie close together, such as card issuers' 457183 and 457189.

The counts behind the bins keep about four digits of a number. Where many rows fall into one
interval that could hold several whole numbers, the parties count its parts, and then those of the
parts that are crowded in turn.
"""

from typing import NamedTuple, Self

import numpy as np

from fl_app.tasks.encoders.column_cells import Kind

ZOOMS = 3  # further counts at most, each of which gives two or three more digits
PARTS = 256
_MIN_ROWS = 20


class Crowded(NamedTuple):
    """One column's intervals that are still to be counted, and the edges found so far."""

    column: int
    min_rows: float  # of an interval that is worth counting
    starts: list[float]  # ascending
    widths: list[float]
    edges: list[float]

    @classmethod
    def among(
        cls, column: int, starts: np.ndarray, ends: np.ndarray, rows: np.ndarray, bins: int
    ) -> Self:
        """The intervals that hold more rows than one of so many bins would."""
        min_rows = max(_MIN_ROWS, rows.sum() / bins)
        return cls(column, float(min_rows), [], [], [])._with_intervals(starts, ends - starts, rows)

    @property
    def size(self) -> int:
        """The length of its histogram."""
        return PARTS * len(self.starts)

    def parts_of(self, cells: np.ndarray) -> np.ndarray:
        """(N,): each cell's place in the histogram, or -1."""
        starts, widths = np.array(self.starts), np.array(self.widths)
        interval = (starts.searchsorted(cells["value"], side="right") - 1).clip(0)
        share = (cells["value"] - starts[interval]) / widths[interval]
        is_inside = (cells["kind"] == Kind.NUMBER) & (share >= 0) & (share < 1)
        parts = np.where(is_inside, PARTS * (interval + share), -1)
        return parts.astype(np.int64)

    def refined(self, counts: np.ndarray, min_count: float) -> Self:
        """With an edge between the occupied parts of each interval, and its crowded parts."""
        widths = np.repeat(self.widths, PARTS) / PARTS
        starts = np.repeat(self.starts, PARTS) + widths * (np.arange(len(counts)) % PARTS)
        occupied = np.flatnonzero(counts >= max(1, min_count))
        lower, upper = occupied[:-1], occupied[1:]
        middles = (starts[lower] + widths[lower] + starts[upper]) / 2
        edges = middles[lower // PARTS == upper // PARTS].tolist()
        return self._replace(edges=self.edges + edges)._with_intervals(starts, widths, counts)

    def _with_intervals(self, starts: np.ndarray, widths: np.ndarray, rows: np.ndarray) -> Self:
        kept = (rows >= self.min_rows) & (widths > 1)
        return self._replace(starts=starts[kept].tolist(), widths=widths[kept].tolist())
