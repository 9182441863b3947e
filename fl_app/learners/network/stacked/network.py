"""The built-in models, rebuilt from stacked layers."""

from typing import Any

import numpy as np
from torch import nn

from fl_app.learners.network.arrays import Array, beside, permuted
from fl_app.learners.network.stacked.layers import Batch, Dropout, Layer, Linear, ReLU, SiLU
from fl_app.learners.network.stacked.text_layers import GRU, Embedding, Pooling
from fl_app.learners.network.weights import Layout
from fl_app.tasks.models import MLP, TextGRU

ACTIVATIONS: dict[type, Any] = {nn.ReLU: ReLU, nn.SiLU: SiLU, nn.Identity: None}


class BoundLayers:
    """The layers of a model, bound to some clients' weights."""

    def __init__(self, layers: list[Layer]) -> None:
        self._layers = layers
        self.weighted = [
            layer.projection if isinstance(layer, Embedding) else layer
            for layer in layers
            if isinstance(layer, Embedding | Linear | GRU)
        ]

    def forward(self, inputs: np.ndarray, noise: np.ndarray | None) -> Array:
        """From inputs (C, rows, ...) to logits (classes, C, rows)."""
        if isinstance(self._layers[0], Embedding):
            inputs, values = inputs[..., : np.count_nonzero(inputs.any((0, 1)))], None
        else:
            values = permuted(beside(self.weighted[0].matrix, inputs), 2, 0, 1)
        batch = Batch(inputs, noise)
        for layer in self._layers:
            values = layer.forward(values, batch)
        return values

    def backward(self, grad_output: Array) -> Any:
        """Leave its gradient in each weighted layer, and return the embedding's, if any."""
        for layer in reversed(self._layers):
            grad_output = layer.backward(grad_output)
        return grad_output


class StackedNetwork:
    """How a built-in model's flat weights become a `Network`.

    The matrices are gathered from the flat vector, each with its bias, by the indices `places`.
    An embedding stays apart, at `table`, since a client needs few of its rows.
    """

    def __init__(self, model: MLP | TextGRU, layout: Layout) -> None:
        self._model = model
        self.classes = model.output.out_features
        self.vocabulary, self.embedding = 0, 0
        if isinstance(model, TextGRU):
            self.vocabulary, self.embedding = model.embedding.weight.shape
        self.table = layout.spans.get("embedding.weight", slice(0))
        self.matrices = []
        for name, span in layout.spans.items():
            if "bias" in name:
                bias, weight = np.r_[span], np.r_[layout.spans[name.replace("bias", "weight")]]
                self.matrices.append(np.column_stack([weight.reshape(len(bias), -1), bias]))
        self.places = np.concatenate([matrix.ravel() for matrix in self.matrices])

    @classmethod
    def of(cls, model: nn.Module, layout: Layout) -> "StackedNetwork | None":
        """None unless the model is exactly one of ours, with nothing frozen or tied."""
        if (type(model) is MLP or type(model) is TextGRU) and (
            layout.trainable == layout.size and len(layout.spans) == len(model.state_dict())
        ):
            return cls(model, layout)
        return None

    def activations(self, tokens: Array) -> Array:
        """Roughly how many numbers a row leaves in memory on its way through."""
        return tokens * 2 * sum(sum(matrix.shape) for matrix in self.matrices)

    def split(self, weights: Array) -> list[Array]:
        """View (C, len(places)) as one (C, outputs, inputs + 1) array per matrix."""
        views, first = [], 0
        for matrix in self.matrices:
            views.append(weights[:, first : first + matrix.size].reshape(-1, *matrix.shape))
            first += matrix.size
        return views

    def network(self, weights: Array, table: Array, slots: np.ndarray | None = None) -> BoundLayers:
        model, (*inner, output) = self._model, self.split(weights)
        layers: list[Layer] = []
        if isinstance(model, TextGRU):
            layers += [Embedding(self.table, table, slots, Linear(inner[0])), GRU(inner[1])]
            layers += [Pooling(model.pooling), *self._dropout(0)]
        else:
            activation = ACTIVATIONS[type(model.activation)]
            for depth, matrix in enumerate(inner):
                layers.append(Linear(matrix, first=not layers))
                layers += ([activation()] if activation else []) + self._dropout(depth)
        return BoundLayers([*layers, Linear(output, first=not layers)])

    def _dropout(self, depth: int) -> list[Layer]:
        rate, width = self._model.dropout.p, self.matrices[-1].shape[1] - 1
        return [Dropout(rate, depth * width + np.arange(width))] if rate else []
