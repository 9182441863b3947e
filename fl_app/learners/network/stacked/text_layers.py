"""The text model's stacked layers, with the GRU of Cho et al. (2014) in PyTorch's variant.

Shapes follow `layers`. Each of C clients has B texts of L tokens, and the GRU has H units. Outside
the GRU a client's tokens lie flat, as L * B rows.
"""

import numpy as np

from fl_app.learners.network.arrays import (
    Array,
    add_at,
    convert,
    empty,
    namespace,
    permuted,
    take,
    zeros,
)
from fl_app.learners.network.stacked.layers import Batch, Linear, by_client
from fl_app.learners.network.updates import SparseRows


class Embedding:
    """Looks up words and projects them for the GRU, each distinct word of a client only once.

    Client c's vector for a word is `table[slots[c, word]]`; without slots, `table[word]`.
    `indices` is where the embedding lies in the flat weights.
    """

    def __init__(
        self, indices: slice, table: Array, slots: np.ndarray | None, projection: Linear
    ) -> None:
        self._indices = indices
        self._table = table
        self._slots = slots
        self.projection = projection

    def forward(self, values: None, batch: Batch) -> Array:
        """From the batch's word ids to (3 * H, C, L * B)."""
        clients = len(batch.inputs)
        self._words, self._inverse = _distinct_words(batch.inputs.mT.reshape(clients, -1))
        table_rows = self._words
        if self._slots is not None:
            table_rows = self._slots[np.arange(clients)[:, None], self._words]
        vectors = permuted(take(self._table, table_rows), 2, 0, 1)
        projected = self.projection.forward(vectors, batch)  # (3 * H, C, distinct words)
        return take(projected.reshape(len(projected), -1), self._inverse, axis=1)

    def backward(self, grad_output: Array) -> SparseRows:
        """The gradient for the embedding's rows, since word ids have none."""
        features = len(grad_output)
        clients, distinct = self._words.shape
        by_word = zeros(grad_output, features, clients * distinct)
        add_at(by_word, self._inverse.ravel(), grad_output.reshape(features, -1), axis=1)
        grad_vectors = self.projection.backward(by_word.reshape(features, clients, distinct))
        grad_vectors = permuted(grad_vectors, 1, 2, 0).reshape(clients * distinct, -1)
        real = np.flatnonzero(self._words)  # the padding word does not learn
        return SparseRows(
            self._indices, real // distinct, self._words.take(real), take(grad_vectors, real)
        )


def _distinct_words(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like `np.unique` with `return_inverse`, for each row of (C, tokens).

    Returns the words (C, most distinct), padded with 0, and each token's flat index in them.
    """
    # Sorting words with their positions in the low bits is several times faster than argsort.
    positions = np.arange(tokens.size).reshape(tokens.shape)
    packed = np.sort(tokens.astype(np.int64) << 32 | positions)
    sorted_words = packed >> 32
    sorted_positions = packed & 0xFFFFFFFF

    ranks = np.zeros_like(packed)
    is_new_word = sorted_words[:, 1:] != sorted_words[:, :-1]
    np.cumsum(is_new_word, axis=1, out=ranks[:, 1:])
    most = ranks[:, -1].max() + 1
    ranks += most * np.arange(len(tokens))[:, None]  # now they index the flattened words

    words = np.zeros((len(tokens), most), np.int64)
    words.ravel()[ranks] = sorted_words
    inverse = np.empty_like(ranks)
    inverse.ravel()[sorted_positions] = ranks
    return words, inverse


class GRU:
    """From projected inputs (3 * H, C, L * B) to states (L, H, C, B).

    With x the projected input, h the last state and u = matrix @ h, each in three parts:

        reset = sigmoid(x_r + u_r)          new = tanh(x_n + reset * u_n)
        update = sigmoid(x_z + u_z)         state = new + update * (h - new)

    The loops over time make as few calls as they can, and work in place. Like `Linear`, the layer
    leaves the two factors of its matrix's gradient in `grad_output` and `inputs`.
    """

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix

    def forward(self, values: Array, batch: Batch) -> Array:
        xp = namespace(values)
        clients, texts, length = batch.inputs.shape
        size = len(values) // 3
        x = empty(values, length, 3 * size, clients, texts)
        x[:] = permuted(values.reshape(3 * size, clients, length, texts), 2, 0, 1, 3)
        u = xp.empty_like(x)
        states = empty(values, length + 1, size + 1, clients, texts)
        states[0] = 0
        states[:, -1] = 1  # for the bias

        # To save calls, a gate is kept as its reciprocal, 1 + exp(-x - u), and applied by dividing.
        # So the gates' rows of the matrix are negated.
        matrix = xp.concatenate([-self.matrix[:, : 2 * size], self.matrix[:, 2 * size :]], 1)
        ones = xp.ones_like(u[0, : 2 * size])

        # Views of one time step each, as slicing inside the loop would cost as much as the sums.
        time_steps = zip(
            by_client(states[:-1], matrix),
            by_client(u, matrix),
            u[:, : 2 * size],
            x[:, : 2 * size],
            u[:, :size],
            u[:, size : 2 * size],
            u[:, 2 * size :],
            x[:, 2 * size :],
            states[1:, :-1],
            strict=True,
        )
        previous = states[0, :-1]
        for h, product, gates, x_gates, reset, update, u_new, new, state in time_steps:
            xp.matmul(matrix, h, out=product)
            gates -= x_gates
            xp.exp(gates, out=gates)
            gates += ones  # `reset` and `update` are its halves
            u_new /= reset
            new += u_new
            xp.tanh(new, out=new)
            xp.subtract(previous, new, out=state)
            state /= update
            state += new
            previous = state

        self._gates = u  # now 1 / reset, 1 / update and reset * u_n
        self._new = x[:, 2 * size :]
        self._states = states
        return states[1:, :-1]

    def backward(self, grad_output: Array) -> Array:
        xp = namespace(grad_output)
        length, size, clients, texts = grad_output.shape
        new = self._new
        grad_u = self._gates  # overwritten below
        parts = grad_u.reshape(length, 3, size, clients, texts)
        reset_part, update_part, new_part = parts.swapaxes(0, 1)
        reset = 1 / reset_part
        update = 1 / update_part

        # First, for all the time steps at once, the state's derivative by each part of u.
        by_x_new = (1 - update) * (1 - new * new)
        xp.multiply(1 - update, self._states[1:, :-1] - new, out=update_part)
        xp.multiply(by_x_new * new_part, 1 - reset, out=reset_part)
        xp.multiply(by_x_new, reset, out=new_part)

        # Then back through time. A state's gradient reaches the one before it through u, and
        # directly through the update gate.
        transposed = self.matrix[..., :-1].mT
        carried = zeros(grad_output, size, clients, texts)
        out = by_client(carried, transposed)
        time_steps = zip(grad_output, parts, by_client(grad_u, transposed), update, strict=True)
        for grad_state, derivatives, operand, direct in reversed(list(time_steps)):
            grad_state += carried
            derivatives *= grad_state
            xp.matmul(transposed, operand, out=out)
            direct *= grad_state
            carried += direct

        self.grad_output = _flatten_time(grad_u)
        self.inputs = _flatten_time(self._states[:-1])
        grad_x_gates = self.grad_output[: 2 * size]  # x and u enter a gate alike
        grad_x_new = _flatten_time(by_x_new * grad_output)
        return xp.concatenate([grad_x_gates, grad_x_new])


class Pooling:
    """From states (L, H, C, B) to each text's largest or last real one, (H, C, B)."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def forward(self, values: Array, batch: Batch) -> Array:
        eligible = np.ascontiguousarray(batch.inputs.transpose(2, 0, 1) != 0)[:, None]
        if self._kind == "last":
            eligible[:-1] &= ~eligible[1:]
        penalty = np.where(eligible, 0, np.float32(-np.inf))
        self._candidates = values + convert(penalty, like=values)
        self._pooled = namespace(values).amax(self._candidates, 0)
        return self._pooled * 1  # a copy, since dropout overwrites it

    def backward(self, grad_output: Array) -> Array:
        xp = namespace(grad_output)
        chosen = xp.greater_equal(self._candidates, self._pooled, out=self._candidates)
        chosen *= grad_output / chosen.sum(0)  # ties share the gradient, as in PyTorch
        return chosen


def _flatten_time(steps: Array) -> Array:
    """From (L, features, C, B) to (features, C, L * B)."""
    return permuted(steps, 1, 2, 0, 3).reshape(*steps.shape[1:3], -1)
