"""Noise and secret sampling. Both come from the operating system, never from `seed`."""

import os

import numpy as np

from fl_app.randomness import uniform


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
