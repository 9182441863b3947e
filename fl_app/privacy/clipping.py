"""Bounding what one protected unit adds to a sum."""

import numpy as np


def bounded_histogram(
    cells: np.ndarray, units: np.ndarray, size: int, norm: float = 1.0
) -> np.ndarray:
    """(size,) the sum of each unit's histogram, shortened to an L2 norm of at most `norm`.

    `cells` is (N,) or (N, k), with -1 for none, and `units` is (N,). A row counts a cell once.
    """
    cells = np.sort(cells[:, None] if cells.ndim == 1 else cells)
    # A cell beyond `size`, from a crafted model or schema, would be taken for another unit's.
    inside = (cells >= 0) & (cells < size)
    counted = inside & (np.diff(cells, prepend=-1) != 0)
    pairs = units.astype(np.int64)[:, None] * size + cells
    distinct, counts = np.unique(pairs[counted], return_counts=True)
    unit, cell = np.divmod(distinct, max(size, 1))
    norms = np.sqrt(np.bincount(unit, counts**2))
    return np.bincount(cell, counts * clip_factors(norms, norm)[unit], size)


def clip_factors(norms: np.ndarray, clip: float) -> np.ndarray:
    """What shortens each vector to at most `clip`. A vector that is not finite gets 0."""
    return np.where(np.isfinite(norms), clip / np.fmax(norms, clip), 0.0)
