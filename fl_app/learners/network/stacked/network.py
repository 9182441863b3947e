"""The built-in models, rebuilt from stacked layers."""

from typing import Any, TypeGuard

import numpy as np
from torch import nn

from fl_app.learners.network.arrays import Array, convert, permuted
from fl_app.learners.network.stacked.layers import Batch, Dropout, Layer, Linear, ReLU, SiLU
from fl_app.learners.network.stacked.text_layers import GRU, Embedding, Pooling
from fl_app.learners.network.weights import Layout
from fl_app.tasks.models import MLP, TextGRU

ACTIVATIONS: dict[type, Any] = {nn.ReLU: ReLU, nn.SiLU: SiLU, nn.Identity: None}


def can_stack(model: nn.Module, layout: Layout) -> TypeGuard[MLP | TextGRU]:
    """Whether the model is exactly one of ours, with nothing frozen or tied."""
    built_in = type(model) in (MLP, TextGRU)
    all_trainable = layout.trainable == layout.size
    return built_in and all_trainable and len(layout.spans) == len(model.state_dict())


class BoundLayers:
    """The layers of a model, bound to the weights of C clients."""

    def __init__(self, layers: list[Layer]) -> None:
        self._layers = layers
        self.with_matrix: list[Linear | GRU] = []  # in the order of `StackedNetwork.matrices`
        for layer in layers:
            if isinstance(layer, Embedding):
                self.with_matrix.append(layer.projection)
            elif isinstance(layer, Linear | GRU):
                self.with_matrix.append(layer)

    def forward(self, inputs: np.ndarray, dropout_keys: np.ndarray | None) -> Array:
        """From inputs (C, rows, features or tokens) to logits (classes, C, rows)."""
        if isinstance(self._layers[0], Embedding):
            longest = np.count_nonzero(inputs.any((0, 1)))
            inputs = inputs[..., :longest]
            values = None  # the embedding reads the batch's word ids
        else:
            on_device = convert(inputs, like=self.with_matrix[0].matrix)
            values = permuted(on_device, 2, 0, 1)
        batch = Batch(inputs, dropout_keys)
        for layer in self._layers:
            values = layer.forward(values, batch)
        return values

    def backward(self, grad_output: Array) -> Any:
        """Leave its gradient in each layer with a matrix, and return the embedding's, if any."""
        for layer in reversed(self._layers):
            grad_output = layer.backward(grad_output)
        return grad_output


class StackedNetwork:
    """Where a built-in model's matrices lie in its flat weights, and which layers use them.

    The embedding of a text model is kept apart from the matrices, since a client needs few of its
    rows. For a table's model it has the shape (0, 0).
    """

    def __init__(self, model: MLP | TextGRU, layout: Layout) -> None:
        self._model = model
        self.size = layout.size
        self.classes = model.output.out_features
        self.vocabulary = self.embedding_width = 0
        if isinstance(model, TextGRU):
            self.vocabulary, self.embedding_width = model.embedding.weight.shape
        self.embedding_indices = layout.spans.get("embedding.weight", slice(0))

        # For each matrix, (outputs, inputs + 1) positions in the flat weights, the bias last.
        self.matrices = []
        for name in layout.spans:
            if "bias" in name:
                bias = np.r_[layout.spans[name]]
                weight = np.r_[layout.spans[name.replace("bias", "weight")]]
                self.matrices.append(np.column_stack([weight.reshape(len(bias), -1), bias]))
        self.matrix_indices = np.concatenate([matrix.ravel() for matrix in self.matrices])
        self.matrix_size = len(self.matrix_indices)

    def activations(self, tokens: Array) -> Array:
        """Roughly how many numbers a row of this many tokens keeps for the backward pass."""
        return tokens * 2 * sum(sum(matrix.shape) for matrix in self.matrices)

    def matrices_of(self, vectors: np.ndarray) -> np.ndarray:
        """From (size,) or (C, size) to (1 or C, matrix_size)."""
        gathered = np.atleast_2d(vectors).take(self.matrix_indices, axis=1)
        return gathered.astype(np.float32, copy=False)

    def embedding_of(self, vectors: np.ndarray) -> np.ndarray:
        """From (..., size) to (..., vocabulary, embedding_width)."""
        flat = vectors[..., self.embedding_indices].astype(np.float32, copy=False)
        return flat.reshape(*vectors.shape[:-1], self.vocabulary, self.embedding_width)

    def split(self, matrices: Array) -> list[Array]:
        """View (C, matrix_size) as one (C, outputs, inputs + 1) array for each matrix."""
        views = []
        first = 0
        for matrix in self.matrices:
            values = matrices[:, first : first + matrix.size]
            views.append(values.reshape(-1, *matrix.shape))
            first += matrix.size
        return views

    def bind(
        self, matrices: Array, embedding: Array = None, slots: np.ndarray | None = None
    ) -> BoundLayers:
        """Layers over (1 or C, matrix_size) weights. `Embedding` explains the other two."""
        *inner, output = self.split(matrices)
        layers: list[Layer] = []
        if isinstance(self._model, TextGRU):
            input_matrix, recurrent_matrix = inner
            layers.append(Embedding(self.embedding_indices, embedding, slots, Linear(input_matrix)))
            layers.append(GRU(recurrent_matrix))
            layers.append(Pooling(self._model.pooling))
            layers += self._dropout(depth=0)
        else:
            activation = ACTIVATIONS[type(self._model.activation)]
            for depth, matrix in enumerate(inner):
                layers.append(Linear(matrix, first=depth == 0))
                if activation:
                    layers.append(activation())
                layers += self._dropout(depth)
        layers.append(Linear(output, first=not inner))
        return BoundLayers(layers)

    def _dropout(self, depth: int) -> list[Layer]:
        rate = self._model.dropout.p
        if not rate:
            return []
        width = self._model.output.in_features
        return [Dropout(rate, units=depth * width + np.arange(width))]
