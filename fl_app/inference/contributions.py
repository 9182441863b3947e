"""What each column or word adds to a row's score.

The score is the log-odds of the positive class or, with more classes, the predicted one's logit.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from fl_app.data.records import Records
from fl_app.errors import UserError
from fl_app.inference.model import Model
from fl_app.tasks.task import Rows

_VALUES_AT_ONCE = 2**21
_STEPS = 32  # along the path of the integrated gradients
_MOST_PIECES = 64  # of a text; the words of a longer one are taken several at a time


class Contributions(NamedTuple):
    """Of one row: `base + values.sum()` is its score."""

    names: list[str]
    values: np.ndarray
    base: float


def contributions(model: Model, rows: Rows, logits: np.ndarray) -> Iterator[Contributions]:
    """For each row in turn, given its logits (len(rows), classes)."""
    schema = model.spec.agreed
    width = 1 if reads_text(rows) else model.encoder.features(schema)
    size = min(1000, max(1, _VALUES_AT_ONCE // (width * max(_STEPS, logits.shape[1]))))
    targets = np.ones(len(rows), np.int64) if logits.shape[1] == 2 else logits.argmax(axis=1)
    for start in range(0, len(rows), size):
        some = np.arange(start, min(start + size, len(rows)))
        explain = _of_words if reads_text(rows) else _of_columns
        yield from explain(model, rows.take(some), targets[some])


def reads_text(rows: Rows) -> bool:
    """Whether the reasons are words. Those of a table are columns, even one that is named text."""
    return "text" in rows.inputs and rows.inputs["text"].dtype == object


def scores_of(logits: Any, targets: Any) -> Any:
    """(N,) from logits (N, classes) and the classes (N,) to explain, as arrays or tensors."""
    if logits.shape[1] == 2:
        return logits[:, 1] - logits[:, 0]
    return logits[np.arange(len(logits)), targets]


def sources_of(model: Model) -> tuple[list[str], np.ndarray]:
    """The names behind the model's features, and (features,) each feature's place among them."""
    schema, encoder = model.spec.agreed, model.encoder

    def group() -> tuple[list[str], np.ndarray]:
        features = encoder.features(schema)
        sources = encoder.sources(schema)
        if len(sources) != features:  # a task of the user's own that adds features
            sources = [f"feature {number}" for number in range(features)]
        places = {name: place for place, name in enumerate(dict.fromkeys(sources))}
        return list(places), np.array([places[name] for name in sources])

    return schema.cached(f"sources of {type(encoder).__name__}", group)


def _of_columns(model: Model, rows: Rows, targets: np.ndarray) -> Iterator[Contributions]:
    inputs = model.encode(rows)[np.arange(len(rows))]
    module: Any = model.module
    if hasattr(type(module), "contributions"):
        values, bases = module.contributions(inputs, targets)
    elif isinstance(inputs, np.ndarray) and inputs.dtype.kind == "f":
        values, bases = _integrated_gradients(module, inputs, targets)
    else:
        raise UserError(f"explain needs an input of floats, which {model.spec.model.target} lacks.")
    names, places = sources_of(model)
    for own, base in zip(values, bases.tolist(), strict=True):
        yield Contributions(names, np.bincount(places, own, len(names)), base)


def _integrated_gradients(
    module: torch.nn.Module, inputs: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Values (N, features) and bases (N,), by Sundararajan, Taly and Yan (2017).

    The path starts from zeros, where each number is typical and no category is on.
    """
    end = torch.as_tensor(inputs)
    midpoints = (torch.arange(_STEPS, dtype=end.dtype) + 0.5) / _STEPS
    path = torch.cat([share * end for share in midpoints]).requires_grad_()
    with torch.enable_grad():
        scores = scores_of(module(path), np.tile(targets, _STEPS))
        (gradients,) = torch.autograd.grad(scores.sum(), path)
    with torch.no_grad():
        bases, totals = (scores_of(module(at), targets).double().numpy() for at in (0 * end, end))
    values = (gradients.reshape(_STEPS, *end.shape).mean(0) * end).double().numpy()
    values = values.reshape(len(values), -1, values.shape[-1]).sum(axis=1)  # over earlier events
    # The small error of the numerical integral is shared out, so that the values add up.
    sizes = abs(values) / np.maximum(abs(values).sum(axis=1, keepdims=True), 1e-30)
    return values + sizes * (totals - bases - values.sum(axis=1))[:, None], bases


def _of_words(model: Model, rows: Rows, targets: np.ndarray) -> Iterator[Contributions]:
    encoder: Any = model.encoder
    module: Any = model.module
    if not hasattr(encoder, "word_contributions"):
        for text, target in zip(rows["text"], targets, strict=True):
            yield _sampled_shapley(model, text, target)
        return
    schema = model.spec.agreed
    values, bases = module.contributions(model.encode(rows), targets)
    for words, base in zip(encoder.word_contributions(rows, schema, values), bases, strict=True):
        yield Contributions(list(words), np.array(list(words.values())), float(base))


def _sampled_shapley(model: Model, text: str, target: int) -> Contributions:
    """Each word's mean gain as the text is built up from its start, and from its end."""
    words = text.split()
    size = len(words) // (_MOST_PIECES + 1) + 1
    pieces = [" ".join(words[at : at + size]) for at in range(0, len(words), size)]
    cuts = range(len(pieces) + 1)
    texts = [" ".join(pieces[:cut]) for cut in cuts] + [" ".join(pieces[cut:]) for cut in cuts]
    roles = model.spec.roles.but(text="text", label=None)
    rows = model.task.rows(Records({"text": texts}, len(texts)), roles, "the input")
    scores = scores_of(model.logits(rows).astype(np.float64), target)
    starts, ends = scores.reshape(2, -1)
    gains = (np.diff(starts) - np.diff(ends)) / 2
    by_piece = dict.fromkeys(pieces, 0.0)
    for piece, gain in zip(pieces, gains.tolist(), strict=True):
        by_piece[piece] += gain
    return Contributions(list(by_piece), np.array(list(by_piece.values())), float(starts[0]))
