"""Training for any nn.Module: one client at a time, with autograd."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fl_app.config.settings import resolve
from fl_app.errors import UserError
from fl_app.learners.learner import in_blocks
from fl_app.learners.network.arrays import limited_threads, squared_norms
from fl_app.learners.network.cohort import Cohort, TrainingJob
from fl_app.learners.network.optimizers import FlatOptimizer, clip_coefficients
from fl_app.learners.network.updates import Dense, Updates
from fl_app.learners.network.weights import Layout
from fl_app.targets.losses import CURVATURE
from fl_app.tasks.rows import Examples, Inputs

ROWS_AT_ONCE = 1024  # in one pass, where no batch size says otherwise

Loss = Callable[[Tensor, Tensor], Tensor]  # from logits and labels to the batch's mean loss


class PlainEngine:
    """Works on a copy of the model. `Trainer` describes the three public methods."""

    def __init__(self, model: nn.Module, layout: Layout, device: torch.device) -> None:
        self._model = copy.deepcopy(model).to(device)
        self._layout = layout
        self._device = device
        self._parameters = [p for p in layout.tensors(self._model) if p.requires_grad]
        # The multiplications that one row costs. An embedding is only looked up.
        self._row_work = sum(parameter.numel() for parameter in self._model.parameters())
        for module in self._model.modules():
            if isinstance(module, nn.Embedding):
                self._row_work -= module.weight.numel()
            if isinstance(module, _BatchNorm):
                module.register_forward_pre_hook(_use_running_statistics_for_one_value)

    def train(self, job: TrainingJob) -> Iterator[Updates]:
        """One chunk for each client."""
        for member in np.arange(len(job.cohort))[:, None]:
            own = job[member]
            start = own.start.ravel()
            size = own.cohort.sizes
            with self._with_weights(
                start, own.keys.item(), min(job.client.batch_size, size.item())
            ):
                total_loss = self._train_one(own)
                change = self._layout.flatten(self._model) - start
            parts = [Dense(slice(None), change[None])]
            yield Updates(member, total_loss / (size * own.cohort.epochs), len(start), parts)

    def gradients(
        self,
        weights: np.ndarray,
        examples: Examples,
        cohort: Cohort,
        keys: np.ndarray,
        loss_name: str | None,
    ) -> Iterator[Updates]:
        """One chunk for each client."""
        loss_function = find_loss(loss_name)
        for member in np.arange(len(cohort))[:, None]:
            size = cohort.sizes[member].item()
            mean_loss = np.zeros(1)
            mean_gradient = torch.zeros(1, self._layout.trainable, device=self._device)
            with self._with_weights(weights, keys[member].item(), min(ROWS_AT_ONCE, size)):
                for _, rows in cohort[member].rows(ROWS_AT_ONCE):
                    loss, gradient = self._gradient(loss_function, examples, rows)
                    mean_loss += loss * len(rows) / size
                    mean_gradient.add_(gradient, alpha=len(rows) / size)
            parts = [Dense(slice(self._layout.trainable), mean_gradient)]
            yield Updates(member, mean_loss, len(weights), parts)

    def logits(self, weights: np.ndarray, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        """(len(rows), classes)"""
        # Even with no rows, only a pass tells how many classes there are.
        passed = rows if len(rows) else np.zeros(1, int)
        blocks = in_blocks(passed, ROWS_AT_ONCE)
        with self._with_weights(weights, 0, min(ROWS_AT_ONCE, len(rows))), torch.no_grad():
            self._model.eval()
            logits = [self._forward(inputs, block).float().cpu() for block in blocks]
        return torch.cat(logits)[: len(rows)].detach().numpy()

    @contextmanager
    def _with_weights(self, weights: np.ndarray, seed: int, batch_rows: int) -> Iterator[None]:
        """Give the model these weights, and seed the global generator until the block ends."""
        generator = torch.default_generator
        if self._device.type == "cuda":
            generator = torch.cuda.default_generators[self._parameters[0].get_device()]
        state = generator.get_state()
        try:
            generator.manual_seed(seed)
            with limited_threads(torch_work=batch_rows * self._row_work):
                self._layout.load(self._model, weights)
                self._model.train()
                yield
        finally:
            generator.set_state(state)

    def _train_one(self, job: TrainingJob) -> float:
        """Train the model as the job's only client, and return the summed loss."""
        client = job.client
        loss_function = find_loss(client.loss)
        correction = None
        if job.corrections is not None:
            correction = torch.tensor(job.corrections[0], device=self._device)

        # The optimiser steps one flat vector, whose pieces are copied back to the parameters.
        start = _flatten([parameter.detach() for parameter in self._parameters])
        current = start.clone()
        optimizer = FlatOptimizer(current, client)
        pieces = current.split([parameter.numel() for parameter in self._parameters])
        views = list(map(Tensor.view_as, pieces, self._parameters))

        total_loss = 0.0
        for rows in _batches(job):
            loss, gradient = self._gradient(loss_function, job.examples, rows)
            total_loss += loss * len(rows)
            if job.mu:
                gradient.add_(current - start, alpha=job.mu)
            if correction is not None:
                gradient += correction
            if client.clip:
                gradient *= clip_coefficients(squared_norms(gradient), client.clip)
            optimizer.step(gradient)
            with torch.no_grad():
                for parameter, view in zip(self._parameters, views, strict=True):
                    parameter.copy_(view)
        return total_loss

    def _gradient(
        self, loss_function: Loss, examples: Examples, rows: np.ndarray
    ) -> tuple[float, Tensor]:
        """The rows' mean loss, and its (trainable,) gradient."""
        labels = torch.as_tensor(examples.labels[rows], device=self._device)
        labels = labels.float() if labels.is_floating_point() else labels
        loss = loss_function(self._forward(examples.inputs, rows), labels)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise UserError("client.loss must return the batch's mean loss, as a scalar tensor.")
        if len(rows) == 1:
            self._model.train()  # undoes _use_running_statistics_for_one_value
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        return loss.item(), _flatten([gradient.to_dense() for gradient in gradients])

    def _forward(self, inputs: Inputs, rows: np.ndarray) -> Tensor:
        batch = torch.as_tensor(inputs[rows], device=self._device)
        return self._model(batch if batch.is_floating_point() else batch.long())


def find_loss(name: str | None) -> Loss:
    """What `client.loss` names: a function, or a class that takes no arguments."""
    if name is None:
        return _usual_loss
    found = resolve(name)
    if not callable(found):
        raise UserError(f"client.loss={name} is not a function of logits and labels.")
    return found() if isinstance(found, type) else found


def _usual_loss(logits: Tensor, labels: Tensor) -> Tensor:
    if labels.is_floating_point():
        return CURVATURE / 2 * nn.functional.mse_loss(logits[:, 0], labels)
    return nn.functional.cross_entropy(logits, labels)


def _batches(job: TrainingJob) -> Iterator[np.ndarray]:
    """The rows of each batch of the job's only client."""
    for batches in job.cohort.schedule(job.keys, job.client.batch_size, 16 * ROWS_AT_ONCE):
        for rows, mask in zip(batches.rows, batches.mask, strict=True):
            yield rows[mask]


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors]).float()


def _use_running_statistics_for_one_value(norm: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    """One value per channel has no variance, so BatchNorm could not train on it."""
    (batch,) = arguments
    if batch.numel() == batch.shape[1]:
        norm.eval()
