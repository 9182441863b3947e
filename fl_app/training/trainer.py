"""Local training for a whole cohort."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from fl_app import settings
from fl_app.errors import UserError
from fl_app.tasks.examples import Examples, Inputs
from fl_app.training.cohort import Cohort
from fl_app.training.optimizers import FlatOptimizer
from fl_app.training.updates import Updates
from fl_app.training.weights import Layout

__all__ = ["Trainer", "Updates"]


class Trainer:
    def __init__(self, model: nn.Module, device: str = "cpu") -> None:
        if device != "cpu" and not torch.cuda.is_available():
            raise UserError(
                f"device={device} needs CUDA, which PyTorch cannot find; use device=cpu"
            )
        self.layout = Layout(model)
        self._model = copy.deepcopy(model).to(device)
        self._device = device

    def train(
        self,
        weights: np.ndarray,
        examples: Examples,
        cohort: Cohort,
        client: settings.Client,
        *,
        seed: int,
        round: int,
        mu: float = 0.0,
    ) -> Iterator[Updates]:
        count = self.layout.trainable
        for member in range(len(cohort)):
            one = cohort[member : member + 1]
            keys = one.keys(seed, round)
            steps = np.arange(one.steps(client.batch_size)[0])
            current, total = weights.copy(), 0.0
            optimizer = FlatOptimizer(current[:count], client)
            with torch.random.fork_rng(devices=[]), np.errstate(all="ignore"):
                torch.manual_seed(int(keys[0]))
                for rows, real in zip(*one.batches(keys, client.batch_size, steps), strict=True):
                    loss, gradient = self._gradient(current, examples, rows[real])
                    current[:] = self.layout.flatten(self._model)
                    total += loss * real.sum()
                    gradient += mu * (current - weights)[:count]
                    if client.clip:
                        gradient *= min(1, client.clip / (np.linalg.norm(gradient) + 1e-6))
                    optimizer.step(gradient)
            losses = total / (one.sizes * one.epochs)
            yield Updates(np.array([member]), losses, (current - weights)[None])

    def gradients(
        self, weights: np.ndarray, examples: Examples, cohort: Cohort, *, seed: int, round: int
    ) -> Iterator[Updates]:
        for member, key in enumerate(cohort.keys(seed, round)):
            rows = cohort.starts[member] + np.arange(cohort.sizes[member])
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(int(key))
                loss, gradient = self._gradient(weights, examples, rows)
            gradient = np.pad(gradient, (0, len(weights) - len(gradient)))
            yield Updates(np.array([member]), np.array([loss]), gradient[None])

    def logits(self, weights: np.ndarray, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        self.layout.load(self._model, weights)
        self._model.eval()
        with torch.no_grad():
            blocks = np.split(rows, range(1024, len(rows), 1024))
            return torch.cat([self._forward(inputs, block) for block in blocks]).cpu().numpy()

    def _forward(self, inputs: Inputs, rows: np.ndarray) -> torch.Tensor:
        batch = torch.as_tensor(inputs[rows], device=self._device)
        return self._model(batch if batch.is_floating_point() else batch.long())

    def _gradient(
        self, weights: np.ndarray, examples: Examples, rows: np.ndarray
    ) -> tuple[float, np.ndarray]:
        self.layout.load(self._model, weights)
        self._model.train()
        labels = torch.as_tensor(examples.labels[rows], device=self._device)
        loss = nn.functional.cross_entropy(self._forward(examples.inputs, rows), labels)
        parameters = [p for p in self.layout.tensors(self._model) if p.requires_grad]
        parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return loss.item(), torch.cat([part.reshape(-1) for part in parts]).cpu().numpy()
