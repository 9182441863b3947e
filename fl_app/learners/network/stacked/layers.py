"""Layers that serve C clients in one call, with their backward passes written out.

The idea is from Wang et al., "Horizontally Fused Training Array", MLSys 2021.

Activations have shape (features, C, rows). With features first, a gate is one contiguous block
and a softmax runs over long vectors. A matrix has shape (C, outputs, inputs + 1), with the bias
as its last column, or (1, outputs, inputs + 1) when all the clients share it. A layer may
overwrite its argument, in either direction.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fl_app.learners.network.arrays import Array, convert, empty, namespace
from fl_app.randomness import mix
from fl_app.targets.losses import CURVATURE


@dataclass(frozen=True)
class Batch:
    """What every layer may know of the rows that pass through it."""

    inputs: np.ndarray  # (C, rows, features or tokens)
    dropout_keys: np.ndarray | None  # (C, rows) uint32; None turns dropout off


class Layer(Protocol):
    """A layer remembers of its last forward pass what the backward pass needs."""

    def forward(self, values: Array, batch: Batch) -> Array:
        """From the layer's input to its output."""

    def backward(self, grad_output: Array) -> Array:
        """From the loss's gradient for the output to that for the input."""


def by_client(values: Array, matrix: Array) -> Array:
    """View (..., features, C, rows) as the operand of `matrix @`.

    That is (..., C, features, rows), or (..., 1, features, C * rows) if the matrix is shared.
    """
    grouped = values.reshape(*values.shape[:-2], len(matrix), -1)
    return grouped.swapaxes(-2, -3)


class Linear:
    """After `backward`, a client's gradient is its `grad_output` times `inputs` transposed."""

    def __init__(self, matrix: Array, first: bool = False) -> None:
        """The `first` layer of a network computes no gradient for its input."""
        self.matrix = matrix
        self._first = first

    def forward(self, values: Array, batch: Batch) -> Array:
        xp = namespace(values)
        matrix = self.matrix
        self.inputs = xp.concatenate([values, xp.ones_like(values[:1])])  # a 1 for the bias
        outputs = empty(values, matrix.shape[1], *values.shape[1:])
        xp.matmul(matrix, by_client(self.inputs, matrix), out=by_client(outputs, matrix))
        return outputs

    def backward(self, grad_output: Array) -> Array:
        self.grad_output = grad_output
        if self._first:
            return None
        xp = namespace(grad_output)
        transposed = self.matrix[..., :-1].mT
        grad_input = xp.empty_like(self.inputs[:-1])
        out = by_client(grad_input, transposed)
        xp.matmul(transposed, by_client(grad_output, transposed), out=out)
        return grad_input


class Elementwise:
    """A layer whose forward pass leaves the derivative of each output by its input."""

    _derivative: Array

    def backward(self, grad_output: Array) -> Array:
        grad_output *= self._derivative
        return grad_output


class ReLU(Elementwise):
    """As `nn.ReLU`."""

    def forward(self, values: Array, batch: Batch) -> Array:
        xp = namespace(values)
        self._derivative = xp.greater(values, 0, out=xp.empty_like(values))
        values *= self._derivative
        return values


class SiLU(Elementwise):
    """As `nn.SiLU`."""

    def forward(self, values: Array, batch: Batch) -> Array:
        sigmoid = 1 / (1 + namespace(values).exp(-values))
        values *= sigmoid
        self._derivative = sigmoid + values * (1 - sigmoid)
        return values


class Dropout(Elementwise):
    """As `nn.Dropout`, with masks that follow from the batch's keys.

    A row's key times a unit's odd hash, modulo 2^32, is a uniform number for that row and unit.
    """

    def __init__(self, rate: float, units: np.ndarray) -> None:
        """`units` numbers this layer's features, differently from every other layer's."""
        odd_hashes = mix(units).astype(np.uint32) | 1
        self._hashes = odd_hashes[:, None, None]
        self._threshold = np.uint32(rate * 2**32)
        self._scale = np.float32(1 / (1 - rate))

    def forward(self, values: Array, batch: Batch) -> Array:
        if batch.dropout_keys is not None:
            kept = self._hashes * batch.dropout_keys >= self._threshold
            self._derivative = convert(kept * self._scale, like=values)
            values *= self._derivative
        return values


def cross_entropy(logits: Array, targets: Array) -> tuple[Array, Array]:
    """Each row's loss (C, rows) and its gradient, for one-hot targets (classes, C, rows)."""
    xp = namespace(logits)
    logits -= xp.amax(logits, 0)
    grad_logits = xp.exp(logits)
    totals = grad_logits.sum(0)
    grad_logits /= totals
    grad_logits -= targets
    logits *= targets
    losses = xp.log(totals) - logits.sum(0)
    return losses, grad_logits


def squared_error(logits: Array, targets: Array) -> tuple[Array, Array]:
    """As `cross_entropy`, for a quantity's logits and labels (1, C, rows)."""
    errors = logits - targets
    return CURVATURE / 2 * errors[0] ** 2, CURVATURE * errors
