"""Local training for a whole cohort of clients."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from fl_app.config import settings
from fl_app.errors import UserError
from fl_app.learners.network.cohort import Cohort, TrainingJob
from fl_app.learners.network.plain import ROWS_AT_ONCE, PlainEngine
from fl_app.learners.network.stacked.engine import StackedEngine
from fl_app.learners.network.stacked.network import StackedNetwork, can_stack
from fl_app.learners.network.updates import Updates
from fl_app.learners.network.weights import Layout
from fl_app.tasks.rows import Examples, Inputs


class Trainer:
    """Trains the built-in models side by side, and any other model or loss one client at a time.

    The model given is only a pattern: it is never changed, and weights come with each call, as a
    flat vector in the order of `layout`. Results come a chunk of clients at a time and in no set
    order, which bounds the memory.

    >>> trainer = Trainer(model)
    >>> weights = trainer.layout.flatten(model)
    >>> for updates in trainer.train(weights, examples, cohort, client, seed=0, round=1):
    ...     changes = updates.dense()  # a row for each of `updates.members`
    """

    def __init__(self, model: nn.Module, device: str = "cpu", layout: Layout | None = None) -> None:
        target = torch.device(device)
        if target.type == "cuda" and (target.index or 0) >= torch.cuda.device_count():
            raise UserError(f"PyTorch finds no CUDA GPU for device={device}; use device=cpu.")
        self.layout = layout or Layout(model)
        self._plain = PlainEngine(model, self.layout, target)
        self._stacked = None
        if can_stack(model, self.layout):
            self._stacked = StackedEngine(StackedNetwork(model, self.layout), target)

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
        corrections: np.ndarray | None = None,
    ) -> Iterator[Updates]:
        """Each member's trained weights minus those it started from, after its `cohort.epochs`.

        `weights` is (size,), or (C, size) if each member has a start of its own. `mu` weighs the
        proximal term of Li et al. (FedProx, MLSys 2020). A member's row of `corrections`,
        (C, trainable), is added to its gradient at every step.
        """
        if not len(cohort):
            return
        keys = cohort.keys(seed, round)
        job = TrainingJob(weights, examples, cohort, keys, client, mu, corrections)
        if self._stacked and not client.loss:
            yield from self._stacked.train(job)
        else:
            yield from self._plain.train(job)

    def gradients(
        self,
        weights: np.ndarray,
        examples: Examples,
        cohort: Cohort,
        *,
        seed: int,
        round: int,
        loss: str | None = None,
    ) -> Iterator[Updates]:
        """Each member's gradient of its mean loss over all its rows, with dropout on.

        `loss` is as `client.loss`.
        """
        keys = cohort.keys(seed, round)
        remaining = np.arange(len(cohort))
        if self._stacked and not loss:
            # The stacked engine takes a member in one pass, which a large one does not fit.
            small = np.flatnonzero(cohort.sizes <= ROWS_AT_ONCE)
            remaining = np.flatnonzero(cohort.sizes > ROWS_AT_ONCE)
            for chunk in self._stacked.gradients(weights, examples, cohort[small], keys[small]):
                yield replace(chunk, members=small[chunk.members])
        others = cohort[remaining]
        for chunk in self._plain.gradients(weights, examples, others, keys[remaining], loss):
            yield replace(chunk, members=remaining[chunk.members])

    def logits(self, weights: np.ndarray, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        """(len(rows), classes) float32, in evaluation mode."""
        engine = self._stacked or self._plain
        return engine.logits(weights, inputs, rows)
