"""Clipping, noise and secret sampling. The operating system draws, never `seed`."""

import os

import numpy as np

from fl_app.randomness import uniform

_NEGLIGIBLE_EXPONENT = 40  # exp(-40) is below the step of a uniform draw


def secret_uniform(size: int) -> np.ndarray:
    """(size,) numbers from 0 up to 1."""
    return uniform(np.frombuffer(os.urandom(8 * size), np.uint64))


def secret_seed() -> int:
    """For dropout and shuffling, whose known draws would tie a unit to its place among others."""
    return int.from_bytes(os.urandom(7))


def gaussian(size: int, deviation: float) -> np.ndarray:
    """Normal noise by the Box-Muller transform."""
    lengths, turns = secret_uniform(2 * ((size + 1) // 2)).reshape(2, -1)
    radius, angle = deviation * np.sqrt(-2 * np.log1p(-lengths)), 2 * np.pi * turns
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:size]


def noised(values: np.ndarray, deviation: float) -> np.ndarray:
    """Values under Gaussian noise, rounded so that the lowest bits do not give them away.

    Mironov, On Significance of the Least Significant Bits for Differential Privacy (CCS 2012).
    """
    step = deviation * 2.0**-16
    return np.rint((values + gaussian(len(values), deviation)) / step) * step


def poisson_sample(units: int, rate: float) -> np.ndarray:
    """The units that take part, each independently with probability `rate`."""
    return np.flatnonzero(secret_uniform(units) < rate)


def bounded_histogram(
    cells: np.ndarray, units: np.ndarray, size: int, norm: float = 1.0
) -> np.ndarray:
    """(size,) the sum of each unit's histogram, shortened to an L2 norm of at most `norm`.

    `cells` is (N,) or (N, k), with -1 for none, and `units` is (N,). A row counts a cell once.
    """
    unit, cell, counts = unit_histograms(cells, units, size)
    norms = np.sqrt(np.bincount(unit, counts**2))
    return np.bincount(cell, counts * clip_factors(norms, norm)[unit], size)


def unit_histograms(
    cells: np.ndarray, units: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The unit, the cell and the count of each entry of the units' histograms that is not 0."""
    cells = np.sort(cells[:, None] if cells.ndim == 1 else cells)
    # A cell beyond `size`, from a crafted model or schema, would be taken for another unit's.
    inside = (cells >= 0) & (cells < size)
    counted = inside & (np.diff(cells, prepend=-1) != 0)
    pairs = units.astype(np.int64)[:, None] * size + cells
    distinct, counts = np.unique(pairs[counted], return_counts=True)
    unit, cell = np.divmod(distinct, max(size, 1))
    return unit, cell, counts


def clip_factors(norms: np.ndarray, clip: float) -> np.ndarray:
    """What shortens each vector to at most `clip`. A vector that is not finite gets 0."""
    return np.where(np.isfinite(norms), clip / np.fmax(norms, clip), 0.0)


def laplace_share(size: int, epsilon: float, share: float) -> np.ndarray:
    """(size,) integers. Draws whose shares add up to 1 sum to discrete Laplace noise.

    That hides a count of 1 with pure `epsilon`. A share is the difference of two Pólya draws
    (Goryczka and Xiong, IEEE TDSC 2017).
    """
    decay = np.exp(-epsilon)
    steps = np.arange(np.ceil(_NEGLIGIBLE_EXPONENT / epsilon))
    ratios = decay * (steps + share) / (steps + 1)
    chances = (1 - decay) ** share * np.cumprod(np.append(1, ratios))
    up, down = np.cumsum(chances).searchsorted(secret_uniform(2 * size), "right").reshape(2, -1)
    return up - down
