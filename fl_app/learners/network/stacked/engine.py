"""Training for the built-in models: a chunk of clients shares every call."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from fl_app.config import settings
from fl_app.learners.network.arrays import Array, computing, to_device, to_numpy, zeros
from fl_app.learners.network.cohort import Batches, Cohort
from fl_app.learners.network.stacked.layers import Linear, cross_entropy
from fl_app.learners.network.stacked.network import StackedNetwork
from fl_app.learners.network.stacked.stack import ClientEmbeddings, Stack
from fl_app.learners.network.stacked.text_layers import GRU
from fl_app.learners.network.updates import Dense, Outer, Updates
from fl_app.tasks.examples import Examples, Inputs

# In float32 numbers. On a CPU it is the cache, more than the memory, that limits a chunk.
CHUNK = {"cpu": 2**22, "cuda": 2**27}
INPUT_BLOCK = 2**19
TEXT_BLOCK = 4096  # texts


class StackedEngine:
    def __init__(self, stacked: StackedNetwork, size: int, device: torch.device) -> None:
        self._twin, self._size, self._device = stacked, size, device
        self._budget = CHUNK[device.type]

    def train(
        self,
        weights: np.ndarray,
        examples: Examples,
        cohort: Cohort,
        keys: np.ndarray,
        client: settings.Client,
        mu: float,
    ) -> Iterator[Updates]:
        stacked, (matrices, embedding) = self._twin, self._unpack(weights)
        columns = examples.inputs[cohort.starts[:1]].size
        tokens = columns if stacked.vocabulary else 1
        block = max(1, INPUT_BLOCK // (columns + stacked.classes))
        widths = cohort.widths(client.batch_size)
        words = np.minimum(cohort.sizes * tokens, stacked.vocabulary)
        held = 4 * len(stacked.places) + stacked.vocabulary + words * stacked.embedding
        for members in self._chunks(widths * stacked.activations(tokens), held):
            members = members[np.argsort(-cohort[members].steps(client.batch_size), kind="stable")]
            chunk, table = cohort[members], None
            with computing(numpy_work=widths[members].max() * len(stacked.places)):
                if stacked.vocabulary:
                    used = _used_words(examples.inputs, chunk, stacked.vocabulary)
                    table = ClientEmbeddings(stacked.table, embedding, used, client)
                stack = Stack(stacked, matrices, table, len(chunk), client, mu)
                losses = np.zeros(len(chunk))
                for batches in chunk.schedule(keys[members], client.batch_size, block):
                    sums = self._descend(stack, examples, batches)
                    losses[: len(sums)] += sums
                changes = stack.changes()
            yield Updates(members, losses / (chunk.sizes * chunk.epochs), self._size, changes)

    def gradients(
        self, weights: np.ndarray, examples: Examples, cohort: Cohort, keys: np.ndarray
    ) -> Iterator[Updates]:
        stacked, network = self._twin, self._twin.network(*self._unpack(weights))
        cohort = replace(cohort, epochs=np.ones_like(cohort.sizes))
        tokens = self._tokens(examples.inputs, cohort)
        # The gradient of a single row stays an outer product, and takes no room of its own.
        held = np.where(cohort.sizes * tokens > 1, len(stacked.places), 0)
        passing = cohort.sizes * stacked.activations(tokens)
        for members in self._chunks(passing, held):
            chunk = cohort[members]
            batches = chunk.batches(keys[members], chunk.sizes.max(), np.arange(1))
            with computing():
                inputs, targets, shares = self._gather(examples, batches)
                logits = network.forward(inputs[0], batches.noise[0])
                losses, grad_output = cross_entropy(logits, targets[0])
                rows = network.backward(grad_output * shares[0])
                matrices = list(map(_gradient, stacked.matrices, network.weighted))
                losses = to_numpy((losses * shares[0]).sum(1))
            yield Updates(members, losses, self._size, [*matrices, rows] if rows else matrices)

    def logits(self, weights: np.ndarray, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        stacked, network = self._twin, self._twin.network(*self._unpack(weights))
        ones = np.ones_like(rows)
        passing = stacked.activations(self._tokens(inputs, Cohort(rows, rows, ones, ones)))
        logits = np.empty((len(rows), stacked.classes), np.float32)
        with computing():
            for members in self._chunks(passing, np.zeros_like(passing)):
                found = network.forward(inputs[rows[members][None]], noise=None)
                logits[members] = to_numpy(found)[:, 0].T
        return logits

    def _unpack(self, weights: np.ndarray) -> tuple[Array, Array]:
        """The matrices (1, len(places)) and the embedding, which may be empty."""
        stacked, weights = self._twin, weights.astype(np.float32, copy=False)
        table = weights[stacked.table].reshape(stacked.vocabulary, stacked.embedding)
        return to_device(weights[stacked.places][None], self._device), to_device(
            table, self._device
        )

    def _tokens(self, inputs: Inputs, cohort: Cohort) -> np.ndarray:
        """The length of each member's longest text; a row of numbers is one token."""
        tokens = np.ones(len(cohort), np.int64)
        if self._twin.vocabulary:
            for owners, rows in cohort.rows(TEXT_BLOCK):
                np.maximum.at(tokens, owners, np.count_nonzero(inputs[rows], axis=1))
        return tokens

    def _chunks(self, passing: np.ndarray, held: np.ndarray) -> Iterator[np.ndarray]:
        """Group members of like size, so that each group fits the budget.

        A member needs `held` numbers of its own and `passing` activations, which are padded to
        the largest in its group. Much padding costs more than the calls of another group.
        """
        order = np.argsort(-passing, kind="stable")
        while len(order):
            widest = passing[order[0]]
            members = order[: 1 + self._budget // widest]
            fits = (widest + held[members]).cumsum() <= self._budget
            fits &= (widest - passing[members]).cumsum() <= self._budget // 16
            count = max(1, fits.sum())
            if count < len(order):  # members as narrow as the next group go there unpadded
                count = np.count_nonzero(passing[members] > passing[order[count]]) or count
            chunk, order = order[:count], order[count:]
            yield chunk

    def _gather(self, examples: Examples, batches: Batches) -> tuple[np.ndarray, Array, Array]:
        """Inputs, one-hot targets (steps, classes, C, width), and each row's share of its batch."""
        labels = examples.labels.take(batches.rows)[:, None]
        targets = labels == np.arange(self._twin.classes)[:, None, None]
        shares = batches.real / np.maximum(1, batches.real.sum(2, keepdims=True))
        return (
            examples.inputs[batches.rows],
            to_device(targets.astype(np.float32), self._device),
            to_device(shares.astype(np.float32), self._device),
        )

    def _descend(self, stack: Stack, examples: Examples, batches: Batches) -> np.ndarray:
        """Take the steps, and return each client's summed loss."""
        inputs, targets, shares = self._gather(examples, batches)
        losses = zeros(shares, *shares.shape)
        for step, active in enumerate(batches.active):
            if active != stack.active:
                stack.keep_first(active)
            logits = stack.network.forward(inputs[step, :active], batches.noise[step, :active])
            losses[step, :active], grad_output = cross_entropy(logits, targets[step, :, :active])
            grad_output *= shares[step, :active]
            stack.step(grad_output)
        return (to_numpy(losses) * batches.real).sum((0, 2))


def _used_words(inputs: Inputs, cohort: Cohort, vocabulary: int) -> np.ndarray:
    """(C, vocabulary): which words each client looks up. All do the padding word."""
    used = np.zeros((len(cohort), vocabulary), bool)
    used[:, 0] = True
    for owners, rows in cohort.rows(TEXT_BLOCK):
        used[owners[:, None], inputs[rows]] = True
    return used


def _gradient(places: np.ndarray, layer: Linear | GRU) -> Dense | Outer:
    grad_output, inputs = layer.grad_output.swapaxes(0, 1), layer.inputs.swapaxes(0, 1)
    if grad_output.shape[2] == 1:
        return Outer(places.ravel(), grad_output[..., 0], inputs[..., 0])
    return Dense(places.ravel(), (grad_output @ inputs.mT).reshape(len(grad_output), -1))
