"""The text model's stacked layers, with the GRU of Cho et al. (2014) in PyTorch's variant.

Shapes follow `layers`. Outside the GRU, the L tokens of B texts lie flat as L * B rows.
"""

import numpy as np

from fl_app.learners.network.arrays import (
    Array,
    add_at,
    beside,
    empty,
    library,
    permuted,
    take,
    zeros,
)
from fl_app.learners.network.stacked.layers import Batch, Linear, by_client
from fl_app.learners.network.updates import SparseRows


class Embedding:
    """Looks up words and projects them for the GRU, each distinct word of a client only once.

    Client c's vector for a word is `table[slots[c, word]]`; without slots, `table[word]`.
    """

    def __init__(
        self, places: slice, table: Array, slots: np.ndarray | None, projection: Linear
    ) -> None:
        self._places, self._table, self._slots = places, table, slots
        self.projection = projection

    def forward(self, values: None, batch: Batch) -> Array:
        """(3 * H, C, L * B)"""
        self._words, self._columns = _distinct(batch.inputs.mT.reshape(len(batch.inputs), -1))
        rows = self._words
        if self._slots is not None:
            rows = self._slots[np.arange(len(rows))[:, None], rows]
        projected = self.projection.forward(permuted(take(self._table, rows), 2, 0, 1), batch)
        return take(projected.reshape(len(projected), -1), self._columns, axis=1)

    def backward(self, grad_output: Array) -> SparseRows:
        sums = zeros(grad_output, len(grad_output), self._words.size)
        add_at(sums, self._columns.ravel(), grad_output.reshape(len(grad_output), -1), axis=1)
        vectors = self.projection.backward(sums.reshape(len(sums), *self._words.shape))
        vectors = permuted(vectors, 1, 2, 0).reshape(self._words.size, -1)
        real = np.flatnonzero(self._words)
        owners = real // self._words.shape[1]
        return SparseRows(self._places, owners, self._words.take(real), take(vectors, real))


def _distinct(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each client's distinct words (C, most), padded with 0, and every token's flat index there."""
    # Sorting words with their positions in the low bits is several times faster than argsort.
    pairs = np.sort(tokens.astype(np.int64) << 32 | np.arange(tokens.size).reshape(tokens.shape))
    ordered, ranks = pairs >> 32, np.zeros_like(pairs)
    np.cumsum(ordered[:, 1:] != ordered[:, :-1], axis=1, out=ranks[:, 1:])
    words = np.zeros((len(tokens), ranks[:, -1].max() + 1), np.int64)
    ranks += words.shape[1] * np.arange(len(tokens))[:, None]
    words.ravel()[ranks] = ordered
    columns = np.empty_like(ranks)
    columns.ravel()[pairs & 0xFFFFFFFF] = ranks
    return words, columns


class GRU:
    """From projected inputs (3 * H, C, L * B) to states (L, H, C, B).

    The loops over time hold as few calls as can be; all else is done for every token at once.
    Like `Linear`, it leaves the two factors of its matrix's gradient in `grad_output` and `inputs`.
    """

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix

    def forward(self, values: Array, batch: Batch) -> Array:
        xp, (clients, texts, length) = library(values), batch.inputs.shape
        size = len(values) // 3
        projected = empty(values, length, 3 * size, clients, texts)
        projected[:] = permuted(values.reshape(3 * size, clients, length, texts), 2, 0, 1, 3)
        recurrent = xp.empty_like(projected)
        states = empty(values, length + 1, size + 1, clients, texts)
        states[0], states[:, -1] = 0, 1
        # A gate is kept as its reciprocal, 1 + exp(-x), and applied by dividing.
        matrix = xp.concatenate([-self.matrix[:, : 2 * size], self.matrix[:, 2 * size :]], 1)
        one = xp.ones_like(recurrent[0, : 2 * size])
        state = states[0, :-1]
        for operand, product, gates, gate_inputs, reset, update, recalled, new, after in zip(
            by_client(states[:-1], matrix),
            by_client(recurrent, matrix),
            recurrent[:, : 2 * size],
            projected[:, : 2 * size],
            recurrent[:, :size],
            recurrent[:, size : 2 * size],
            recurrent[:, 2 * size :],
            projected[:, 2 * size :],
            states[1:, :-1],
            strict=True,
        ):
            xp.matmul(matrix, operand, out=product)
            gates -= gate_inputs
            xp.exp(gates, out=gates)
            gates += one
            recalled /= reset
            new += recalled
            xp.tanh(new, out=new)
            state = xp.subtract(state, new, out=after)
            state /= update
            state += new
        self._projected, self._recurrent, self._states = projected, recurrent, states
        return states[1:, :-1]

    def backward(self, grad_output: Array) -> Array:
        xp, (length, size, clients, texts) = library(grad_output), grad_output.shape
        gates = self._recurrent.reshape(length, 3, size, clients, texts)
        reset, update, recalled = gates.swapaxes(0, 1)
        new = self._projected[:, 2 * size :]
        # Each gate's place now receives the state's derivative by that gate's recurrent term.
        resets, updates = 1 / reset, 1 / update
        by_new = (1 - updates) * (1 - new * new)
        xp.multiply(1 - updates, self._states[1:, :-1] - new, out=update)
        xp.multiply(by_new * recalled, 1 - resets, out=reset)
        xp.multiply(by_new, resets, out=recalled)

        matrix = self.matrix[..., :-1].mT
        carried = zeros(grad_output, size, clients, texts)
        product = by_client(carried, matrix)
        steps = zip(grad_output, gates, by_client(self._recurrent, matrix), updates, strict=True)
        for slope, gate, operand, direct in reversed(list(steps)):
            slope += carried
            gate *= slope
            xp.matmul(matrix, operand, out=product)
            direct *= slope
            carried += direct

        self.grad_output, self.inputs = _flat(self._recurrent), _flat(self._states[:-1])
        return xp.concatenate([self.grad_output[: 2 * size], _flat(by_new * grad_output)])


class Pooling:
    """From states (L, H, C, B) to each text's largest or last real one, (H, C, B)."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def forward(self, values: Array, batch: Batch) -> Array:
        real = np.ascontiguousarray(batch.inputs.transpose(2, 0, 1) != 0)[:, None]
        if self._kind == "last":
            real[:-1] &= ~real[1:]
        self._candidates = values + beside(values, np.where(real, 0, np.float32(-np.inf)))
        self._pooled = library(values).amax(self._candidates, 0)
        return self._pooled * 1  # a copy, since dropout overwrites it

    def backward(self, grad_output: Array) -> Array:
        chosen = library(grad_output).greater_equal(
            self._candidates, self._pooled, out=self._candidates
        )
        chosen *= grad_output / chosen.sum(0)  # ties share the gradient, as in PyTorch
        return chosen


def _flat(steps: Array) -> Array:
    """From (L, features, C, B) to (features, C, L * B)."""
    return permuted(steps, 1, 2, 0, 3).reshape(*steps.shape[1:3], -1)
