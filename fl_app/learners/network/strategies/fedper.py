"""FedPer: Arivazhagan et al., Federated Learning with Personalization Layers (2019).

Each client keeps some layers as it trained them, and shares the rest. The server averages the
personal layers too, but only so that its model serves a client that has never trained.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fl_app.errors import UserError
from fl_app.learners.network.strategies.base import Clients, Strategy
from fl_app.learners.network.weights import Layout
from fl_app.protocol.query import Arrays


@dataclass
class FedPer(Strategy):
    """`personal` names modules or tensors as the model's `state_dict` does, such as `output`."""

    personal: Sequence[str]

    def first_client_state(self, layout: Layout) -> Arrays:
        layers = np.zeros(len(self._personal_indices(layout)), np.float32)
        return {"layers": layers, "has_trained": np.array(False)}

    def start(self, clients: Clients) -> np.ndarray:
        return self.personal_weights(clients.layout, clients.weights, clients.state)

    def report(self, clients: Clients, updates: np.ndarray) -> Arrays:
        indices = self._personal_indices(clients.layout)
        clients.state["layers"] = clients.weights[indices] + updates[:, indices]
        clients.state["has_trained"] = np.ones(len(updates), bool)
        return {"update": updates}

    def personal_weights(self, layout: Layout, weights: np.ndarray, state: Arrays) -> np.ndarray:
        indices = self._personal_indices(layout)
        has_trained = state["has_trained"][:, None]
        own = np.tile(weights, (len(has_trained), 1))
        own[:, indices] = np.where(has_trained, state["layers"], weights[indices])
        return own

    def _personal_indices(self, layout: Layout) -> np.ndarray:
        """The positions of the personal layers in the flat weights."""
        chosen = np.zeros(layout.size, bool)
        for layer in self.personal:
            names = [name for name in layout.spans if f"{name}.".startswith(f"{layer}.")]
            if not names:
                layers = dict.fromkeys(name.rpartition(".")[0] or name for name in layout.spans)
                raise UserError(
                    f"strategy.personal: the model has no layer {layer}, but {', '.join(layers)}."
                )
            for name in names:
                chosen[layout.spans[name]] = True
        return np.flatnonzero(chosen)
