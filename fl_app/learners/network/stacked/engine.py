"""Training for the built-in models: a chunk of clients shares every call."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from fl_app.learners.network.arrays import Array, limited_threads, to_device, to_numpy, zeros
from fl_app.learners.network.cohort import Batches, Cohort, TrainingJob
from fl_app.learners.network.stacked.layers import Linear, cross_entropy, squared_error
from fl_app.learners.network.stacked.network import BoundLayers, StackedNetwork
from fl_app.learners.network.stacked.stack import TEXT_BLOCK, Stack
from fl_app.learners.network.stacked.text_layers import GRU
from fl_app.learners.network.updates import Outer, OuterSums, Part, Updates
from fl_app.tasks.rows import Examples, Inputs

# The float32 numbers that a chunk of clients may hold. On a CPU the cache sets this limit.
NUMBERS_PER_CHUNK = {"cpu": 2**22, "cuda": 2**27}
INPUT_BLOCK = 2**19  # the numbers in the inputs and targets that are gathered at a time


class Gathered(NamedTuple):
    """The rows of some `Batches`, ready for the layers."""

    inputs: np.ndarray  # (steps, C, width, features or tokens)
    targets: Array  # (steps, classes, C, width) one-hot, or a quantity's label
    shares: Array  # (steps, C, width) each row's weight in its batch's mean; 0 for padding


class StackedEngine:
    """Cuts a cohort into chunks that fit the cache. `Trainer` describes the public methods."""

    def __init__(self, network: StackedNetwork, device: torch.device) -> None:
        self._network = network
        self._device = device
        self._loss = squared_error if network.classes == 1 else cross_entropy
        self._budget = NUMBERS_PER_CHUNK[device.type]

    def train(self, job: TrainingJob) -> Iterator[Updates]:
        """One `Updates` for each chunk."""
        # A client that takes one step needs no weights of its own, which cost far more.
        brief = job.cohort.steps(job.client.batch_size) == 1
        brief &= job.first_step_is_gradient and not self._network.vocabulary
        for chosen, train in (brief, self._train_one_step), (~brief, self._train_stacked):
            members = np.flatnonzero(chosen)
            if len(members):
                for updates in train(job[members]):
                    yield replace(updates, members=members[updates.members])

    def _train_one_step(self, job: TrainingJob) -> Iterator[Updates]:
        return self._gradients(job.start, job.examples, job.cohort, job.keys, -job.client.lr)

    def _train_stacked(self, job: TrainingJob) -> Iterator[Updates]:
        network = self._network
        cohort = job.cohort
        columns = job.examples.inputs[cohort.starts[:1]].size
        block = max(1, INPUT_BLOCK // (columns + network.classes))
        widths = cohort.widths(job.client.batch_size)
        steps = cohort.steps(job.client.batch_size)

        tokens = columns if network.vocabulary else 1
        activations = widths * network.activations(tokens)
        for members in self._chunks(activations, self._training_state(job, tokens)):
            members = members[np.argsort(-steps[members], kind="stable")]
            chunk = job[members]
            losses = np.zeros(len(members))
            with limited_threads(numpy_work=widths[members].max() * network.matrix_size):
                stack = Stack(network, chunk, self._device)
                for batches in chunk.cohort.schedule(chunk.keys, job.client.batch_size, block):
                    sums = self._take_steps(stack, job.examples, batches)
                    losses[: len(sums)] += sums
                changes = stack.changes()
            rows_seen = chunk.cohort.sizes * chunk.cohort.epochs
            yield Updates(members, losses / rows_seen, network.size, changes)

    def gradients(
        self, weights: np.ndarray, examples: Examples, cohort: Cohort, keys: np.ndarray
    ) -> Iterator[Updates]:
        """One `Updates` for each chunk, in which all of a member's rows are one batch."""
        return map(Updates.spelled_out, self._gradients(weights, examples, cohort, keys, 1.0))

    def _gradients(
        self,
        weights: np.ndarray,
        examples: Examples,
        cohort: Cohort,
        keys: np.ndarray,
        scale: float,
    ) -> Iterator[Updates]:
        """The gradients times `scale`, still as outer products."""
        network = self._network
        layers = self._shared_layers(weights)
        cohort = replace(cohort, epochs=np.ones_like(cohort.sizes))
        tokens = self._most_tokens(examples.inputs, cohort)
        # The gradient of a single row stays an outer product, and takes no room of its own.
        state = np.where(cohort.sizes * tokens > 1, network.matrix_size, 0)
        # The caller still holds one chunk's outer products while the next chunk's are made.
        activations = 2 * cohort.sizes * network.activations(tokens)
        for members in self._chunks(activations, state):
            chunk = cohort[members]
            batches = chunk.batches(keys[members], chunk.sizes.max(), steps=np.arange(1))
            with limited_threads():
                (inputs,), (targets,), (shares,) = self._gather(examples, batches)
                logits = layers.forward(inputs, batches.dropout_keys[0])
                row_losses, grad_logits = self._loss(logits, targets)
                embedding_gradient = layers.backward(grad_logits * (shares * scale))
                parts: list[Part] = []
                parts += map(_matrix_gradient, network.matrices, layers.with_matrix)
                if embedding_gradient:
                    parts.append(embedding_gradient)
                losses = to_numpy((row_losses * shares).sum(1))
            yield Updates(members, losses, network.size, parts)

    def logits(self, weights: np.ndarray, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        """(len(rows), classes). Rows of like length are scored together, as one client's batch."""
        layers = self._shared_layers(weights)
        ones = np.ones_like(rows)
        each_row_alone = Cohort(ids=rows, starts=rows, sizes=ones, epochs=ones)
        activations = self._network.activations(self._most_tokens(inputs, each_row_alone))
        logits = np.empty((len(rows), self._network.classes), np.float32)
        with limited_threads():
            for members in self._chunks(activations, np.zeros_like(activations)):
                found = layers.forward(inputs[rows[members][None]], dropout_keys=None)
                logits[members] = to_numpy(found)[:, 0].T
        return logits

    def _shared_layers(self, weights: np.ndarray) -> BoundLayers:
        """Layers through which every client uses the same (size,) weights."""
        matrices = to_device(self._network.matrices_of(weights), self._device)
        embedding = to_device(self._network.embedding_of(weights), self._device)
        return self._network.bind(matrices, embedding)

    def _training_state(self, job: TrainingJob, tokens: int) -> np.ndarray:
        """(C,) roughly how many numbers each member holds throughout its training."""
        network = self._network
        words = np.minimum(job.cohort.sizes * tokens, network.vocabulary)
        if job.moves_every_weight:
            words[:] = network.vocabulary
        matrices = 4 * network.matrix_size  # the weights, their gradient and two moments
        return matrices + network.vocabulary + words * network.embedding_width

    def _most_tokens(self, inputs: Inputs, cohort: Cohort) -> np.ndarray:
        """(C,) the tokens in each member's longest text. A row of numbers is one token."""
        tokens = np.ones(len(cohort), np.int64)
        if self._network.vocabulary:
            for members, rows in cohort.rows(TEXT_BLOCK):
                np.maximum.at(tokens, members, np.count_nonzero(inputs[rows], axis=1))
        return tokens

    def _chunks(self, activations: np.ndarray, state: np.ndarray) -> Iterator[np.ndarray]:
        """Group members of like size, so that each group fits the budget.

        Both arguments are (C,) counts of numbers. A member's activations are padded to the
        largest in its group, and much padding costs more than the calls of another group.
        """
        waiting = np.argsort(-activations, kind="stable")
        while len(waiting):
            widest = activations[waiting[0]]
            candidates = waiting[: 1 + self._budget // widest]
            needed = (widest + state[candidates]).cumsum()
            padding = (widest - activations[candidates]).cumsum()
            fits = (needed <= self._budget) & (padding <= self._budget // 16)
            count = max(1, fits.sum())
            if count < len(waiting):
                # Members as narrow as the next group's first need no padding there.
                wider = np.count_nonzero(activations[candidates] > activations[waiting[count]])
                count = wider or count
            yield waiting[:count]
            waiting = waiting[count:]

    def _gather(self, examples: Examples, batches: Batches) -> Gathered:
        targets = examples.labels.take(batches.rows)[:, None]
        if self._network.classes > 1:
            targets = targets == np.arange(self._network.classes)[:, None, None]
        shares = batches.mask / np.maximum(1, batches.mask.sum(2, keepdims=True))
        return Gathered(
            examples.inputs[batches.rows],
            to_device(targets.astype(np.float32), self._device),
            to_device(shares.astype(np.float32), self._device),
        )

    def _take_steps(self, stack: Stack, examples: Examples, batches: Batches) -> np.ndarray:
        """Train on the batches, and return each client's summed loss."""
        inputs, targets, shares = self._gather(examples, batches)
        losses = zeros(shares, *shares.shape)
        for step, active in enumerate(batches.active):
            if active != stack.active:
                stack.keep_first(active)
            dropout_keys = batches.dropout_keys[step, :active]
            logits = stack.layers.forward(inputs[step, :active], dropout_keys)
            losses[step, :active], grad_logits = self._loss(logits, targets[step, :, :active])
            grad_logits *= shares[step, :active]
            stack.step(grad_logits)
        return (to_numpy(losses) * batches.mask).sum((0, 2))


def _matrix_gradient(indices: np.ndarray, layer: Linear | GRU) -> Outer | OuterSums:
    """Each client's gradient for the layer's matrix, after a backward pass."""
    grad_output, inputs = layer.grad_output, layer.inputs  # (outputs or inputs + 1, C, rows)
    if inputs.shape[2] == 1:
        return Outer(indices.ravel(), grad_output[..., 0].mT, inputs[..., 0].mT)
    return OuterSums(indices.ravel(), grad_output, inputs)
