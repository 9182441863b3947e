"""The graph of each model that can be exported, from its input to its logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from fl_app.config.settings import is_built_in
from fl_app.export.graph import NotExportable, Value, concatenate
from fl_app.export.table_inputs import Cells
from fl_app.export.tree_graph import tree_margins
from fl_app.inference.saved_model import Model
from fl_app.learners.linear.linear_model import Linear
from fl_app.learners.trees.tree_model import BoostedTrees
from fl_app.tasks.models import MLP


class SparseRows(NamedTuple):
    """The n entries of a sparse (N, width) matrix."""

    rows: Value  # (n,) int64
    columns: Value  # (n,) int64
    values: Value  # (n,) float32
    width: int
    dense: Value | None = None  # (N, k) float32: further features, after those `width`


class BinsAndCells(NamedTuple):
    """The input of trees whose task has features of its own."""

    bins: Value  # (N, k) int64: of those features
    cells: Cells


# What a module reads: cells for the trees, or else (N, features) float32.
Features = Cells | BinsAndCells | Value | SparseRows


def check_exportable(model: Model) -> None:
    """Refuse a module that has no graph. A subclass has none, as it may compute anything."""
    for _, part in model.parts:
        if type(part.module) not in _GRAPHS:
            settings = part.spec.model
            is_own = is_built_in(settings.target)
            raise NotExportable(f"model={settings.name}" if is_own else settings.target)


def model_logits(model: Model, features: Callable[[Model], Features]) -> Value:
    """(N, width) float32. `features` gives the input of each of the model's parts."""
    own, *shared = (_GRAPHS[type(part.module)](part, features(part)) for _, part in model.parts)
    return _blended(model, own, *shared) if shared else own


def _blended(model: Model, own: Value, shared: Value) -> Value:
    """As `Blend.logits`."""
    blend = model.applied_blend
    assert blend and model.shared
    if model.spec.agreed.quantity:
        return own * blend.own + shared * blend.shared + blend.bias[0]
    own, shared = (logits.astype(np.float64).apply("LogSoftmax") for logits in (own, shared))
    places, width = model.places_of(model.shared), model.spec.agreed.target.width
    if len(places) < width:
        shared = shared + own.take(places).apply("ReduceLogSumExp", own.graph.value([-1]))
    sources = np.arange(width)
    sources[places] = width + np.arange(len(places))
    widened = concatenate([own, shared]).take(sources)
    return (own * blend.own + widened * blend.shared + blend.bias).astype(np.float32)


def _trees(model: Model, features: Cells | BinsAndCells) -> Value:
    assert isinstance(model.module, BoostedTrees)
    bins, cells = features if isinstance(features, BinsAndCells) else (None, features)
    margins = tree_margins(model.module.forest, cells, model.spec.agreed, bins)
    return _as_logits(margins, model)


def _linear(model: Model, features: Value | SparseRows) -> Value:
    assert isinstance(model.module, Linear)
    weights = model.module.weights.detach().numpy()
    if isinstance(features, Value):
        return _as_logits(features @ weights[:-1] + weights[-1], model)
    graph = features.rows.graph
    terms = graph.value(weights[:-1]).take(features.columns, axis=0) * features.values.with_axis()
    shape = concatenate([graph.rows(), graph.value([weights.shape[1]], np.int64)])
    margins = terms.sum_by(features.rows, shape)
    if features.dense:
        margins = margins + features.dense @ weights[features.width : -1]
    return _as_logits(margins + weights[-1], model)


def _perceptron(model: Model, features: Value) -> Value:
    network = model.module
    assert isinstance(network, MLP)
    for layer in network.hidden:
        features = _dense(layer, features)
        if isinstance(network.activation, nn.ReLU):
            features = features.apply("Relu")
        elif isinstance(network.activation, nn.SiLU):
            features = features * features.apply("Sigmoid")
    return _dense(network.output, features)


def _dense(layer: Any, inputs: Value) -> Value:
    return inputs @ layer.weight.detach().numpy().T + layer.bias.detach().numpy()


def _as_logits(margins: Value, model: Model) -> Value:
    """Two classes have a single margin, and the first one's logit is 0."""
    target = model.spec.agreed.target
    return margins.padded(1, 0, 0) if target.outputs < target.width else margins


_GRAPHS: dict[type, Callable[[Model, Any], Value]] = {
    BoostedTrees: _trees,
    Linear: _linear,
    MLP: _perceptron,
}
