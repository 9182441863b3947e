"""Bounding what one protected unit adds to a sum, and training under that bound.

Abadi et al., Deep Learning with Differential Privacy (CCS 2016); McMahan et al., Learning
Differentially Private Recurrent Language Models (ICLR 2018).
"""

import secrets
from collections.abc import Iterable

import numpy as np

from fl_app.privacy.accounting import Noise
from fl_app.privacy.noise import gaussian, poisson_sample
from fl_app.settings import Settings
from fl_app.tasks.examples import Examples
from fl_app.training.cohort import Cohort
from fl_app.training.optimizers import FlatOptimizer
from fl_app.training.trainer import Trainer, Updates


def bounded_histogram(cells: np.ndarray, units: np.ndarray, size: int) -> np.ndarray:
    """A histogram in which each unit's distinct cells together have an L2 norm of 1."""
    cells = cells.reshape(len(units), -1) if len(units) else cells.reshape(0, 1)
    unit, cell = np.divmod(np.unique((units[:, None] * size + cells)[cells >= 0]), size)
    return np.bincount(cell, np.bincount(unit)[unit] ** -0.5, size)


def clipped_sum(chunks: Iterable[Updates], clip: float, size: int) -> np.ndarray:
    """The sum of vectors shortened to at most `clip`. One that is not finite counts as zero."""
    total = np.zeros(size)
    for chunk in chunks:
        norms = chunk.norms()
        total += chunk.weighted_sum(np.where(np.isfinite(norms), clip / np.fmax(norms, clip), 0))
    return total


def private_sgd(
    trainer: Trainer,
    weights: np.ndarray,
    examples: Examples,
    bounds: np.ndarray,
    settings: Settings,
    noise: Noise,
) -> tuple[np.ndarray, float]:
    """One client's update and its noised size. Unit i owns rows bounds[i] to bounds[i + 1]."""
    starts, sizes, clip = bounds[:-1], np.diff(bounds), settings.dp.clip
    count = max(len(sizes) + gaussian(1, noise.size_multiplier)[0], noise.size_multiplier)
    current, trainable = weights.copy(), trainer.layout.trainable
    optimizer = FlatOptimizer(current[:trainable], settings.client)
    for _ in range(noise.steps):
        units = poisson_sample(len(sizes), noise.rate)
        batch = Cohort(units, starts[units], sizes[units], np.ones_like(units))
        # Dropout, too, is secret: a known mask would tie one unit's gradient to who else is there.
        chunks = trainer.gradients(current, examples, batch, seed=secrets.randbits(32), round=0)
        total = clipped_sum(chunks, clip, len(weights))[:trainable]
        gradient = (total + gaussian(trainable, noise.multiplier * clip)) / (noise.rate * count)
        gradient += settings.strategy.proximal * (current - weights)[:trainable]
        optimizer.step(gradient.astype(np.float32))
    return current - weights, count
