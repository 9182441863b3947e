"""Bounding what one protected unit adds to a sum, and training under that bound.

Abadi et al., Deep Learning with Differential Privacy (CCS 2016); McMahan et al., Learning
Differentially Private Recurrent Language Models (ICLR 2018).
"""

from collections.abc import Iterable

import numpy as np

from fl_app.config.settings import Settings
from fl_app.learners.network.cohort import Cohort
from fl_app.learners.network.optimizers import FlatOptimizer
from fl_app.learners.network.trainer import Trainer, Updates
from fl_app.privacy.accounting import Noise
from fl_app.privacy.noise import noised, poisson_sample, secret_seed
from fl_app.tasks.examples import Examples


def bounded_histogram(cells: np.ndarray, units: np.ndarray, size: int) -> np.ndarray:
    """The sum of each unit's histogram, scaled to an L2 norm of 1. A row counts a cell once."""
    cells = np.sort(cells[:, None] if cells.ndim == 1 else cells)
    counted = (cells >= 0) & (np.diff(cells, prepend=-1) != 0)
    pairs, counts = np.unique((units[:, None] * size + cells)[counted], return_counts=True)
    unit, cell = np.divmod(pairs, max(size, 1))
    return np.bincount(cell, counts / np.sqrt(np.bincount(unit, counts**2)[unit]), size)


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
    count = max(noised(np.array([len(sizes)]), noise.size_multiplier)[0], noise.size_multiplier)
    current, trainable = weights.copy(), trainer.layout.trainable
    optimizer = FlatOptimizer(current[:trainable], settings.client)
    for _ in range(noise.steps):
        units = poisson_sample(len(sizes), noise.rate)
        batch = Cohort(units, starts[units], sizes[units], np.ones_like(units))
        chunks = trainer.gradients(current, examples, batch, seed=secret_seed(), round=0)
        total = clipped_sum(chunks, clip, len(weights))[:trainable]
        gradient = noised(total, noise.multiplier * clip) / (noise.rate * count)
        gradient += settings.strategy.proximal * (current - weights)[:trainable]
        optimizer.step(gradient.astype(np.float32))
    return current - weights, count


def tapered(before: np.ndarray, after: np.ndarray, round_: int, rounds: int) -> np.ndarray:
    """The last round is the model, so the steps shrink over the second half and noise evens out."""
    return before + min(1.0, 2 * (rounds - round_ + 1) / rounds) * (after - before)
