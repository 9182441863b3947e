"""The weights of C clients while they train side by side, with their optimiser state.

Clients with more steps come first, so those that still train are always a prefix of every array.
"""

import numpy as np
import torch

from fl_app.learners.network.arrays import (
    Array,
    add_at,
    empty,
    namespace,
    squared_norms,
    take,
    to_device,
)
from fl_app.learners.network.cohort import TrainingJob
from fl_app.learners.network.optimizers import FlatOptimizer, clip_coefficients
from fl_app.learners.network.stacked.network import StackedNetwork
from fl_app.learners.network.updates import Dense, SparseRows

TEXT_BLOCK = 4096  # texts that are scanned at a time


class ClientEmbeddings:
    """Each client's copy of those embedding rows that can change: usually its own words' only.

    All the copies lie in one (rows, embedding_width) array, in the order of the clients.
    """

    def __init__(self, network: StackedNetwork, job: TrainingJob, device: torch.device) -> None:
        self._indices = network.embedding_indices
        self._job = job
        held = _held_words(job, network.vocabulary)
        pairs = np.flatnonzero(held)
        self._clients, self._words = np.divmod(pairs, network.vocabulary)
        self.slots = np.empty(held.shape, np.int64)  # (C, vocabulary): where each row lies
        self.slots.put(pairs, np.arange(len(pairs)))

        self._start = to_device(self._held_rows(network.embedding_of(job.start)), device)
        self._corrections = None
        if job.corrections is not None:
            corrections = self._held_rows(network.embedding_of(job.corrections))
            self._corrections = to_device(corrections, device)
        self.values = empty(self._start, *self._start.shape)
        self.values[:] = self._start
        self._gradient = empty(self._start, *self._start.shape)
        self._optimizer = FlatOptimizer(self.values, job.client)

    def keep_first(self, clients: int) -> None:
        """From now on, train only the first so many clients."""
        count = int(self._clients.searchsorted(clients))
        self._optimizer.keep_first(count)
        self._gradient = self._gradient[:count]

    def corrected(self, gradient: SparseRows) -> SparseRows:
        """The loss's gradient plus the proximal term and the correction, for every held row."""
        mu = self._job.mu
        if not mu and self._corrections is None:
            return gradient
        total = self._gradient
        count = len(total)
        namespace(total).subtract(self.values[:count], self._start[:count], out=total)
        total *= mu
        if self._corrections is not None:
            total += self._corrections[:count]
        add_at(total, self.slots[gradient.clients, gradient.words], gradient.values)
        return SparseRows(self._indices, self._clients[:count], self._words[:count], total)

    def step(self, gradient: SparseRows) -> None:
        """Descend along what `corrected` gave."""
        if gradient.values is self._gradient:  # it already covers every held row
            self._optimizer.step(self._gradient)
            return
        client = self._job.client
        slots = self.slots[gradient.clients, gradient.words]
        if client.optimizer == "sgd" and not (client.momentum or client.weight_decay):
            # Plain SGD leaves a row without a gradient where it is.
            add_at(self.values, slots, -client.lr * gradient.values)
            return
        self._gradient[:] = 0
        add_at(self._gradient, slots, gradient.values)
        self._optimizer.step(self._gradient)

    def changes(self) -> SparseRows:
        """Trained minus starting rows. This ends the training."""
        self.values -= self._start
        return SparseRows(self._indices, self._clients, self._words, self.values)

    def _held_rows(self, embedding: np.ndarray) -> np.ndarray:
        """From one embedding for all the clients, or from one for each."""
        if embedding.ndim == 2:
            return embedding.take(self._words, axis=0)
        return embedding[self._clients, self._words]


def _held_words(job: TrainingJob, vocabulary: int) -> np.ndarray:
    """(C, vocabulary) mask of the embedding rows that each client needs a copy of."""
    if job.moves_every_weight:
        return np.ones((len(job.cohort), vocabulary), bool)
    held = np.zeros((len(job.cohort), vocabulary), bool)
    held[:, 0] = True  # padding
    for members, rows in job.cohort.rows(TEXT_BLOCK):
        held[members[:, None], job.examples.inputs[rows]] = True
    return held


class Stack:
    """C copies of a model. One step of training is `layers.forward`, then `step`."""

    def __init__(self, network: StackedNetwork, job: TrainingJob, device: torch.device) -> None:
        clients = len(job.cohort)
        self._network = network
        self._job = job
        self._embeddings = ClientEmbeddings(network, job, device) if network.vocabulary else None

        # The matrices. Each array is (C, matrix_size), but a shared start has only one row.
        self._start = to_device(network.matrices_of(job.start), device)
        self._corrections = None
        if job.corrections is not None:
            self._corrections = to_device(network.matrices_of(job.corrections), device)
        self._weights = empty(self._start, clients, network.matrix_size)
        self._weights[:] = self._start
        self._gradient = empty(self._start, clients, network.matrix_size)
        self._optimizer = FlatOptimizer(self._weights, job.client)
        self.keep_first(clients)

    def keep_first(self, clients: int) -> None:
        """From now on, train only the first so many clients."""
        self.active = clients
        self._optimizer.keep_first(clients)
        self._gradient = self._gradient[:clients]
        self._matrix_gradients = self._network.split(self._gradient)
        weights = self._weights[:clients]
        embeddings = self._embeddings
        if embeddings:
            embeddings.keep_first(clients)
            self.layers = self._network.bind(weights, embeddings.values, embeddings.slots)
        else:
            self.layers = self._network.bind(weights)

    def step(self, grad_logits: Array) -> None:
        """Descend from the loss's gradient (classes, active, rows) for the last pass's logits."""
        xp = namespace(grad_logits)
        job = self._job
        active = self.active

        embedding_gradient = self.layers.backward(grad_logits)
        for layer, out in zip(self.layers.with_matrix, self._matrix_gradients, strict=True):
            xp.matmul(layer.grad_output.swapaxes(0, 1), layer.inputs.swapaxes(0, 1).mT, out=out)

        if job.mu:
            self._gradient += job.mu * (self._weights[:active] - self._start[:active])
        if self._corrections is not None:
            self._gradient += self._corrections[:active]
        if self._embeddings:
            embedding_gradient = self._embeddings.corrected(embedding_gradient)
        if job.client.clip:
            self._clip(embedding_gradient, job.client.clip)

        self._optimizer.step(self._gradient)
        if self._embeddings:
            self._embeddings.step(embedding_gradient)

    def changes(self) -> list[Dense | SparseRows]:
        """Trained minus starting weights. This ends the training."""
        self._weights -= self._start
        matrices = Dense(self._network.matrix_indices, self._weights)
        return [matrices, self._embeddings.changes()] if self._embeddings else [matrices]

    def _clip(self, embedding_gradient: SparseRows | None, limit: float) -> None:
        """Shorten each client's whole gradient, in place, to a norm of at most `limit`."""
        squares = squared_norms(self._gradient)
        if embedding_gradient:
            squares += embedding_gradient.squared_norms(self.active)
        if (squares <= limit**2).all():
            return
        factors = clip_coefficients(squares, limit)[:, None]
        self._gradient *= factors
        if embedding_gradient:
            rows = embedding_gradient.values
            rows *= take(factors, embedding_gradient.clients)
