"""What training hands back: a vector per client, each stretch of it in its most compact form."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fl_app.learners.network.arrays import (
    Array,
    add_at,
    beside,
    computing,
    squared_norms,
    to_numpy,
)


@dataclass(frozen=True)
class Dense:
    places: np.ndarray | slice  # the n positions in the flat vector
    values: Array  # (c, n)

    def squared_norms(self, clients: int) -> Array:
        return squared_norms(self.values)

    def add_to(self, total: np.ndarray, factors: np.ndarray) -> None:
        factors, values = _nonzero(factors, self.values)
        total[self.places] += to_numpy(factors @ values)


@dataclass(frozen=True)
class Outer:
    """One row's gradient for a matrix is an outer product, which need never be formed.

    Goodfellow, "Efficient Per-Example Gradient Computations", 2015.
    """

    places: np.ndarray  # (outputs * inputs,)
    left: Array  # (c, outputs)
    right: Array  # (c, inputs)

    def squared_norms(self, clients: int) -> Array:
        return (self.left * self.left).sum(1) * (self.right * self.right).sum(1)

    def add_to(self, total: np.ndarray, factors: np.ndarray) -> None:
        factors, left, right = _nonzero(factors, self.left, self.right)
        total[self.places] += to_numpy((left.mT * factors) @ right).ravel()


@dataclass(frozen=True)
class SparseRows:
    """Some rows of an embedding; the others are zero. No (owner, word) pair repeats."""

    places: slice
    owners: np.ndarray  # (rows,)
    words: np.ndarray  # (rows,)
    values: Array  # (rows, embedding)

    def squared_norms(self, clients: int) -> Array:
        sums = np.bincount(self.owners, to_numpy(squared_norms(self.values)), clients)
        return beside(self.values, sums.astype(np.float32))

    def add_to(self, total: np.ndarray, factors: np.ndarray) -> None:
        factors = factors[self.owners]
        kept, values = _nonzero(factors, self.values)
        table = total[self.places].reshape(-1, values.shape[1])
        add_at(table, self.words[factors != 0], to_numpy(values * kept[:, None]))


@dataclass(frozen=True)
class Updates:
    """The weight changes, or the gradients, of one chunk of c clients."""

    members: np.ndarray  # (c,) positions in the cohort
    losses: np.ndarray  # (c,) mean loss over the rows trained on
    size: int
    parts: Sequence[Dense | Outer | SparseRows]

    def norms(self) -> np.ndarray:
        """(c,) L2 norms, non-finite where the update is."""
        with computing():
            squares = sum(part.squared_norms(len(self.members)) for part in self.parts)
            return np.sqrt(to_numpy(squares))

    def weighted_sum(self, factors: np.ndarray) -> np.ndarray:
        """(size,) sum of factor * update. A factor of 0 keeps out even a NaN."""
        total = np.zeros(self.size, np.float32)
        with computing():
            for part in self.parts:
                part.add_to(total, factors.astype(np.float32))
        return total

    def dense(self) -> np.ndarray:
        """(c, size)"""
        return np.stack([self.weighted_sum(self.members == member) for member in self.members])


def _nonzero(factors: np.ndarray, *arrays: Array) -> list[Array]:
    """The factors that are not 0, and those rows of each array."""
    if factors.all():
        return [beside(arrays[0], factors), *arrays]
    kept = np.flatnonzero(factors)
    return [beside(arrays[0], factors[kept]), *(array[beside(array, kept)] for array in arrays)]
