"""What training hands back: a vector for each of c clients, in parts that are stored compactly.

Every part can give the clients' squared norms, add their weighted sum to a flat vector, and write
itself into a (c, size) matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fl_app.learners.network.arrays import (
    Array,
    add_at,
    convert,
    limited_threads,
    namespace,
    squared_norms,
    to_numpy,
)

Squares = Callable[[Array], Array]  # from (n, k) values to each row's (n,) sum of squares


@dataclass(frozen=True)
class Dense:
    """A part with every value spelled out."""

    indices: np.ndarray | slice  # its n positions in the flat vector
    values: Array  # (c, n)

    def squared_norms(self, clients: int, squares: Squares = squared_norms) -> Array:
        return squares(self.values)

    def add_to(self, total: np.ndarray, factors: np.ndarray) -> None:
        factors, values = _without_zero_factors(factors, self.values)
        total[self.indices] += to_numpy(factors @ values)

    def write_to(self, matrix: np.ndarray) -> None:
        matrix[:, self.indices] = to_numpy(self.values)


@dataclass(frozen=True)
class Outer:
    """One row's gradient for a matrix is an outer product, which need never be formed.

    Goodfellow, "Efficient Per-Example Gradient Computations", 2015.
    """

    indices: np.ndarray  # (outputs * inputs,) positions in the flat vector
    left: Array  # (c, outputs)
    right: Array  # (c, inputs)

    def squared_norms(self, clients: int, squares: Squares = squared_norms) -> Array:
        return squares(self.left) * squares(self.right)

    def add_to(self, total: np.ndarray, factors: np.ndarray) -> None:
        factors, left, right = _without_zero_factors(factors, self.left, self.right)
        total[self.indices] += to_numpy((left.mT * factors) @ right).ravel()

    def write_to(self, matrix: np.ndarray) -> None:
        products = self.left[:, :, None] * self.right[:, None, :]
        matrix[:, self.indices] = to_numpy(products).reshape(len(matrix), -1)


@dataclass(frozen=True)
class OuterSums:
    """As `Outer`, for clients of several rows: each one's matrix is a sum of outer products."""

    indices: np.ndarray  # (outputs * inputs,) positions in the flat vector
    left: Array  # (outputs, c, rows)
    right: Array  # (inputs, c, rows)

    def squared_norms(self, clients: int, squares: Squares = squared_norms) -> Array:
        return self.spelled_out().squared_norms(clients, squares)

    def bounds(self) -> Array:
        """(c,) upper bounds on `squared_norms`, which cost far less."""
        einsum = namespace(self.left).einsum
        left, right = (einsum("icr,icr->c", side, side) for side in (self.left, self.right))
        return left * right

    def add_to(self, total: np.ndarray, factors: np.ndarray) -> None:
        by_client = self.left.swapaxes(0, 1), self.right.swapaxes(0, 1)
        factors, left, right = _without_zero_factors(factors, *by_client)
        left = (left.swapaxes(0, 1) * factors[:, None]).reshape(len(self.left), -1)
        right = right.swapaxes(0, 1).reshape(len(self.right), -1)
        total[self.indices] += to_numpy(left @ right.mT).ravel()

    def write_to(self, matrix: np.ndarray) -> None:
        self.spelled_out().write_to(matrix)

    def spelled_out(self) -> Dense:
        """Each client's matrix."""
        matrices = self.left.swapaxes(0, 1) @ self.right.swapaxes(0, 1).mT
        return Dense(self.indices, matrices.reshape(len(matrices), -1))


@dataclass(frozen=True)
class SparseRows:
    """Some rows of an embedding; the others are zero. No (client, word) pair repeats."""

    indices: slice  # the whole embedding's positions in the flat vector
    clients: np.ndarray  # (rows,)
    words: np.ndarray  # (rows,)
    values: Array  # (rows, embedding)

    def squared_norms(self, clients: int, squares: Squares = squared_norms) -> Array:
        by_row = squares(self.values)
        on_cpu = to_numpy(by_row)
        by_client = np.bincount(self.clients, on_cpu, clients)
        return convert(by_client.astype(on_cpu.dtype), like=by_row)

    def add_to(self, total: np.ndarray, factors: np.ndarray) -> None:
        row_factors = factors[self.clients]
        words = self.words[row_factors != 0]
        row_factors, values = _without_zero_factors(row_factors, self.values)
        embedding = total[self.indices].reshape(-1, values.shape[1])
        add_at(embedding, words, to_numpy(values * row_factors[:, None]))

    def write_to(self, matrix: np.ndarray) -> None:
        embeddings = matrix[:, self.indices].reshape(len(matrix), -1, self.values.shape[1])
        embeddings[self.clients, self.words] = to_numpy(self.values)


Part = Dense | Outer | OuterSums | SparseRows


@dataclass(frozen=True)
class Updates:
    """The weight changes, or the gradients, of one chunk of c clients."""

    members: np.ndarray  # (c,) positions in the cohort
    losses: np.ndarray  # (c,) mean loss over the rows trained on
    size: int  # of the flat vector
    parts: Sequence[Part]

    def spelled_out(self) -> "Updates":
        """The same updates without `OuterSums`, whose sum may round to more than their norm."""
        with limited_threads():
            parts = [p.spelled_out() if isinstance(p, OuterSums) else p for p in self.parts]
        return replace(self, parts=parts)

    def finite(self) -> np.ndarray:
        """(c,) False where an update holds a NaN, or is too large to have a norm."""
        clients = len(self.members)
        with limited_threads():
            total = sum(
                part.bounds() if isinstance(part, OuterSums) else part.squared_norms(clients)
                for part in self.parts
            )
        return np.isfinite(to_numpy(total))

    def norms(self, exact: bool = False) -> np.ndarray:
        """(c,) L2 norms, non-finite where the update is.

        `exact` ones are computed in float64, in which no square underflows or overflows.
        """
        squares = _exact_squares if exact else squared_norms
        with limited_threads():
            total = sum(part.squared_norms(len(self.members), squares) for part in self.parts)
            return np.sqrt(to_numpy(total))

    def weighted_sum(self, factors: np.ndarray) -> np.ndarray:
        """(size,) sum of factor * update, for (c,) factors. A factor of 0 keeps out even a NaN."""
        total = np.zeros(self.size, np.float32)
        with limited_threads():
            for part in self.parts:
                part.add_to(total, factors.astype(np.float32))
        return total

    def dense(self) -> np.ndarray:
        """(c, size) every client's whole vector."""
        matrix = np.zeros((len(self.members), self.size), np.float32)
        with limited_threads():
            for part in self.parts:
                part.write_to(matrix)
        return matrix


def _exact_squares(rows: Array) -> np.ndarray:
    rows = to_numpy(rows)
    return np.einsum("ij,ij->i", rows, rows, dtype=np.float64)


def _without_zero_factors(factors: np.ndarray, *arrays: Array) -> list[Array]:
    """The factors that are not 0, and those rows of each array."""
    like = arrays[0]
    if factors.all():
        return [convert(factors, like), *arrays]
    kept = np.flatnonzero(factors)
    rows = convert(kept, like)
    return [convert(factors[kept], like), *(array[rows] for array in arrays)]
