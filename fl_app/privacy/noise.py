"""Noise and secret sampling. Both come from the operating system, never from `seed`."""

import os

import numpy as np

from fl_app.randomness import uniform


def secret_uniform(size: int) -> np.ndarray:
    return uniform(np.frombuffer(os.urandom(8 * size), np.uint64))


def gaussian(size: int, deviation: float) -> np.ndarray:
    """Normal noise by the Box-Muller transform."""
    lengths, turns = secret_uniform(2 * ((size + 1) // 2)).reshape(2, -1)
    radius, angle = deviation * np.sqrt(-2 * np.log1p(-lengths)), 2 * np.pi * turns
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:size]


def poisson_sample(units: int, rate: float) -> np.ndarray:
    """The units that take part, each independently with probability `rate`."""
    return np.flatnonzero(secret_uniform(units) < rate)
