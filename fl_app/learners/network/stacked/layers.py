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

from fl_app.learners.network.arrays import Array, beside, empty, library
from fl_app.randomness import mix


@dataclass(frozen=True)
class Batch:
    inputs: np.ndarray  # (C, rows, features or tokens)
    noise: np.ndarray | None  # (C, rows) uint32; None turns dropout off


class Layer(Protocol):
    def forward(self, values: Array, batch: Batch) -> Array: ...

    def backward(self, grad_output: Array) -> Array:
        """From the loss's gradient for the last output to that for the last input."""


def by_client(values: Array, matrix: Array) -> Array:
    """View (..., features, C, rows) as the (..., len(matrix), features, columns) it multiplies."""
    return values.reshape(*values.shape[:-2], len(matrix), -1).swapaxes(-2, -3)


class Linear:
    """After `backward`, a client's gradient is its `grad_output` times `inputs` transposed."""

    def __init__(self, matrix: Array, first: bool = False) -> None:
        self.matrix = matrix
        self._first = first

    def forward(self, values: Array, batch: Batch) -> Array:
        xp, matrix = library(values), self.matrix
        self.inputs = xp.concatenate([values, xp.ones_like(values[:1])])
        outputs = empty(values, matrix.shape[1], *values.shape[1:])
        xp.matmul(matrix, by_client(self.inputs, matrix), out=by_client(outputs, matrix))
        return outputs

    def backward(self, grad_output: Array) -> Array:
        self.grad_output = grad_output
        if self._first:
            return None
        xp, matrix = library(grad_output), self.matrix
        before = xp.empty_like(self.inputs[:-1])
        xp.matmul(
            matrix[..., :-1].mT, by_client(grad_output, matrix), out=by_client(before, matrix)
        )
        return before


class Elementwise:
    _derivative: Array

    def backward(self, grad_output: Array) -> Array:
        grad_output *= self._derivative
        return grad_output


class ReLU(Elementwise):
    def forward(self, values: Array, batch: Batch) -> Array:
        xp = library(values)
        self._derivative = xp.greater(values, 0, out=xp.empty_like(values))
        values *= self._derivative
        return values


class SiLU(Elementwise):
    def forward(self, values: Array, batch: Batch) -> Array:
        sigmoid = 1 / (1 + library(values).exp(-values))
        values *= sigmoid
        self._derivative = sigmoid + values * (1 - sigmoid)
        return values


class Dropout(Elementwise):
    """Multiplying a row's hash by a unit's odd hash gives the pair a uniform number."""

    def __init__(self, rate: float, units: np.ndarray) -> None:
        self._hashes = (mix(units).astype(np.uint32) | 1)[:, None, None]
        self._threshold = np.uint32(rate * 2**32)
        self._scale = np.float32(1 / (1 - rate))

    def forward(self, values: Array, batch: Batch) -> Array:
        if batch.noise is not None:
            kept = self._hashes * batch.noise >= self._threshold
            self._derivative = beside(values, kept * self._scale)
            values *= self._derivative
        return values


def cross_entropy(logits: Array, targets: Array) -> tuple[Array, Array]:
    """Each row's loss (C, rows) and its gradient, for one-hot targets (classes, C, rows)."""
    xp = library(logits)
    logits -= xp.amax(logits, 0)
    grad_output = xp.exp(logits)
    totals = grad_output.sum(0)
    grad_output /= totals
    grad_output -= targets
    logits *= targets
    return xp.log(totals) - logits.sum(0), grad_output
