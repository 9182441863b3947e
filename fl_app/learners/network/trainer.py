"""Local training for a whole cohort, with the proximal term of Li et al., FedProx, MLSys 2020."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from fl_app.config import settings
from fl_app.errors import UserError
from fl_app.learners.network.cohort import Cohort
from fl_app.learners.network.plain import BLOCK, PlainEngine
from fl_app.learners.network.stacked.engine import StackedEngine
from fl_app.learners.network.stacked.network import StackedNetwork
from fl_app.learners.network.updates import Updates
from fl_app.learners.network.weights import Layout
from fl_app.tasks.examples import Examples, Inputs

__all__ = ["Trainer", "Updates"]


class Trainer:
    """Trains the built-in models side by side, and any other one client at a time.

    The model given is only a pattern: it is never changed, and weights come with each call.
    Results come a chunk of clients at a time and in no set order, which bounds the memory.
    """

    def __init__(self, model: nn.Module, device: str = "cpu") -> None:
        place = torch.device(device)
        if place.type == "cuda" and (place.index or 0) >= torch.cuda.device_count():
            raise UserError(f"PyTorch finds no CUDA GPU for device={device}; use device=cpu")
        self.layout = Layout(model)
        self._plain = PlainEngine(model, self.layout, place)
        stacked = StackedNetwork.of(model, self.layout)
        self._engine = StackedEngine(stacked, self.layout.size, place) if stacked else self._plain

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
        """Each member's trained weights minus `weights`. It trains for its `cohort.epochs`."""
        if len(cohort):
            keys = cohort.keys(seed, round)
            yield from self._engine.train(weights, examples, cohort, keys, client, mu)

    def gradients(
        self, weights: np.ndarray, examples: Examples, cohort: Cohort, *, seed: int, round: int
    ) -> Iterator[Updates]:
        """Each member's gradient of its mean loss over all its rows, with dropout on."""
        keys = cohort.keys(seed, round)
        # The stacked engine takes a member in one pass, which a large one does not fit.
        large = cohort.sizes > BLOCK
        for engine, chosen in (self._engine, ~large), (self._plain, large):
            if len(members := np.flatnonzero(chosen)):
                for chunk in engine.gradients(weights, examples, cohort[members], keys[members]):
                    yield replace(chunk, members=members[chunk.members])

    def logits(self, weights: np.ndarray, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        """(len(rows), classes) float32, in evaluation mode."""
        return self._engine.logits(weights, inputs, rows)
