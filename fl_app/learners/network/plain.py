"""Training for any nn.Module: one client at a time, with autograd."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fl_app.config import settings
from fl_app.learners.network.arrays import computing, squared_norms
from fl_app.learners.network.cohort import Cohort
from fl_app.learners.network.optimizers import FlatOptimizer, clip_factors
from fl_app.learners.network.updates import Dense, Updates
from fl_app.learners.network.weights import Layout
from fl_app.tasks.examples import Examples, Inputs

BLOCK = 1024  # rows in one pass, where no batch size says otherwise


class PlainEngine:
    def __init__(self, model: nn.Module, layout: Layout, device: torch.device) -> None:
        self._model = copy.deepcopy(model).to(device)
        self._layout, self._device = layout, device
        self._parameters = [p for p in layout.tensors(self._model) if p.requires_grad]
        tables = [m.weight for m in self._model.modules() if isinstance(m, nn.Embedding)]
        self._row_work = layout.size - sum(table.numel() for table in tables)
        for module in self._model.modules():
            if isinstance(module, _BatchNorm):
                module.register_forward_pre_hook(_spare_single_value)

    def train(
        self,
        weights: np.ndarray,
        examples: Examples,
        cohort: Cohort,
        keys: np.ndarray,
        client: settings.Client,
        mu: float,
    ) -> Iterator[Updates]:
        for member in np.arange(len(cohort))[:, None]:
            one = cohort[member]
            batches = (
                rows[real]
                for block in one.schedule(keys[member], client.batch_size, 16 * BLOCK)
                for rows, real in zip(block.rows, block.real, strict=True)
            )
            with self._turn(weights, keys[member], min(client.batch_size, one.sizes[0])):
                loss = self._descend(examples, batches, client, mu)
                change = self._layout.flatten(self._model) - weights
            parts = [Dense(slice(None), change[None])]
            yield Updates(member, loss / (one.sizes * one.epochs), len(weights), parts)

    def gradients(
        self, weights: np.ndarray, examples: Examples, cohort: Cohort, keys: np.ndarray
    ) -> Iterator[Updates]:
        for member in np.arange(len(cohort))[:, None]:
            one, mean_loss = cohort[member], np.zeros(1)
            mean = torch.zeros(1, self._layout.trainable, device=self._device)
            with self._turn(weights, keys[member], min(BLOCK, one.sizes[0])):
                for _, rows in one.rows(BLOCK):
                    loss, gradient = self._gradient(examples, rows)
                    mean_loss += loss * len(rows) / one.sizes[0]
                    mean.add_(gradient, alpha=len(rows) / one.sizes[0])
            parts = [Dense(slice(self._layout.trainable), mean)]
            yield Updates(member, mean_loss, len(weights), parts)

    def logits(self, weights: np.ndarray, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        with self._turn(weights, np.zeros(1, int), min(BLOCK, len(rows))), torch.no_grad():
            self._model.eval()
            # Even with no rows, only a pass tells how many classes there are.
            probed = rows if len(rows) else np.zeros(1, int)
            blocks = np.split(probed, range(BLOCK, len(rows), BLOCK))
            logits = torch.cat([self._forward(inputs, block).float().cpu() for block in blocks])
        return logits[: len(rows)].numpy()

    @contextmanager
    def _turn(self, weights: np.ndarray, key: np.ndarray, rows: int) -> Iterator[None]:
        """Give the model these weights, and seed the global generator for a while."""
        generator = torch.default_generator
        if self._device.type == "cuda":
            generator = torch.cuda.default_generators[self._parameters[0].get_device()]
        state = generator.get_state()
        try:
            generator.manual_seed(key.item())
            with computing(torch_work=rows * self._row_work):
                self._layout.load(self._model, weights)
                self._model.train()
                yield
        finally:
            generator.set_state(state)

    def _descend(
        self, examples: Examples, batches: Iterator[np.ndarray], client: settings.Client, mu: float
    ) -> float:
        """Take a step for each batch, and return the summed loss."""
        start = _joined([parameter.detach() for parameter in self._parameters])
        current, total = start.clone(), 0.0
        optimizer = FlatOptimizer(current, client)
        pieces = current.split([parameter.numel() for parameter in self._parameters])
        views = list(map(Tensor.view_as, pieces, self._parameters))
        for rows in batches:
            loss, gradient = self._gradient(examples, rows)
            total += loss * len(rows)
            if mu:
                gradient.add_(current - start, alpha=mu)
            if client.clip:
                gradient *= clip_factors(squared_norms(gradient), client.clip)
            optimizer.descend(gradient)
            with torch.no_grad():
                for parameter, view in zip(self._parameters, views, strict=True):
                    parameter.copy_(view)
        return total

    def _gradient(self, examples: Examples, rows: np.ndarray) -> tuple[float, Tensor]:
        labels = torch.as_tensor(examples.labels[rows], device=self._device)
        loss = nn.functional.cross_entropy(self._forward(examples.inputs, rows), labels)
        if len(rows) == 1:
            self._model.train()  # undoes _spare_single_value
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        return loss.item(), _joined([gradient.to_dense() for gradient in gradients])

    def _forward(self, inputs: Inputs, rows: np.ndarray) -> Tensor:
        batch = torch.as_tensor(inputs[rows], device=self._device)
        return self._model(batch if batch.is_floating_point() else batch.long())


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors]).float()


def _spare_single_value(norm: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    """One value per channel has no variance, so BatchNorm must use its running statistics."""
    if arguments[0].numel() == arguments[0].shape[1]:
        norm.eval()
