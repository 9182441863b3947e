"""Strategies whose server follows the mean update with an optimiser, as it would a gradient."""

from dataclasses import dataclass, field

import numpy as np

from fl_app.learners.network.strategies.base import Aggregate, Round, Strategy
from fl_app.learners.network.weights import Layout
from fl_app.protocol.query import Arrays


@dataclass
class FedAvgM(Strategy):
    """Momentum on the server (Hsu et al., 2019). Buffers, such as BatchNorm's, are averaged."""

    lr: float
    momentum: float

    def first_state(self, layout: Layout) -> Arrays:
        return {"moments": np.zeros((1, layout.trainable), np.float32)}

    def step(self, round: Round, state: Arrays, aggregate: Aggregate) -> tuple[np.ndarray, Arrays]:
        update, buffers = np.split(aggregate.update, [round.layout.trainable])
        moments = self.momentum * state["moments"] + update
        change = self.lr * moments[0]
        return np.concatenate([change, buffers]), {"moments": moments}


@dataclass
class FedAdam(Strategy):
    """Reddi et al., Adaptive Federated Optimization (ICLR 2021), algorithm 2.

    Buffers, such as BatchNorm's, are averaged.
    """

    lr: float
    momentum: float
    beta2: float
    tau: float

    def first_state(self, layout: Layout) -> Arrays:
        moments = np.outer([0.0, self.tau**2], np.ones(layout.trainable))
        return {"moments": moments.astype(np.float32)}

    def step(self, round: Round, state: Arrays, aggregate: Aggregate) -> tuple[np.ndarray, Arrays]:
        update, buffers = np.split(aggregate.update, [round.layout.trainable])
        mean, square = state["moments"]
        mean = self.momentum * mean + (1 - self.momentum) * update
        square = self.beta2 * square + (1 - self.beta2) * update**2
        change = self.lr * mean / (np.sqrt(square) + self.tau)
        return np.concatenate([change, buffers]), {"moments": np.stack([mean, square])}


@dataclass
class FedRMSprop(FedAdam):
    """FedAdam without momentum."""

    momentum: float = field(default=0.0, init=False)
