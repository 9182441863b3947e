"""SCAFFOLD: Karimireddy et al., Stochastic Controlled Averaging for Federated Learning (2020).

Each client's control variate estimates its own gradient, and the server's their mean. Adding the
difference to every local step keeps a client from drifting towards its own optimum. As in FedAvg,
clients are weighted by their rows; with equal rows this is the paper's algorithm 1.
"""

from dataclasses import dataclass

import numpy as np

from fl_app.learners.network.strategies.base import Aggregate, Clients, Round, Strategy
from fl_app.learners.network.weights import Layout
from fl_app.protocol.query import Arrays, Shapes


@dataclass
class Scaffold(Strategy):
    """`lr` is the server's step size."""

    lr: float

    def first_state(self, layout: Layout) -> Arrays:
        return {"control": np.zeros(layout.size, np.float32)}

    def broadcast(self, round: Round, state: Arrays) -> Arrays:
        return state

    def first_client_state(self, layout: Layout) -> Arrays:
        return {"control": np.zeros(layout.size, np.float32)}

    def correction(self, clients: Clients) -> np.ndarray:
        return clients.broadcast["control"] - clients.state["control"]

    def sums(self, layout: Layout) -> Shapes:
        return {"control_change": (layout.size,)}

    def report(self, clients: Clients, updates: np.ndarray) -> Arrays:
        settings = clients.settings
        if settings.optimizer == "sgd" and not (settings.momentum or settings.clip):
            # The paper's option II: with plain SGD, the update shows the mean gradient.
            distance = (settings.lr * clients.steps[:, None]).astype(np.float32)
            control = -updates / distance - self.correction(clients)
        else:
            control = clients.gradients()  # option I, which costs another pass
        control[:, clients.layout.trainable :] = 0  # buffers have no gradient
        change = control - clients.state["control"]
        clients.state["control"] = control
        return {"update": updates, "control_change": clients.rows[:, None] * change}

    def step(self, round: Round, state: Arrays, aggregate: Aggregate) -> tuple[np.ndarray, Arrays]:
        mean_change = aggregate.sums["control_change"] / aggregate.rows
        control = state["control"] + aggregate.share * mean_change
        update, buffers = np.split(aggregate.update, [round.layout.trainable])
        return np.concatenate([self.lr * update, buffers]), {"control": control.astype(np.float32)}
