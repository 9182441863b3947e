"""What each column or word adds to a row's score, and a row's strongest reasons.

The score is the log-odds of the positive class or, with more classes, the predicted one's logit.
For a quantity it is the prediction, before one below zero is raised to it.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from fl_app.data.columns import column_key
from fl_app.data.records import Records
from fl_app.data.values import text_of
from fl_app.errors import UserError
from fl_app.inference.saved_model import Model
from fl_app.targets.metrics import in_digits
from fl_app.tasks.encoders.column_cells import Kind
from fl_app.tasks.table_task import WEEKDAY
from fl_app.tasks.task import Rows

_VALUES_AT_ONCE = 2**21
_STEPS = 32  # along the path of the integrated gradients
_MOST_PIECES = 64  # of a text; the words of a longer one are taken several at a time

MOST_REASONS = 100
_LONGEST_VALUE = 60  # characters
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


class Contributions(NamedTuple):
    """Of one row: `base + values.sum()` is its score."""

    names: list[str]
    values: np.ndarray
    base: float


def contributions(model: Model, rows: Rows, logits: np.ndarray) -> Iterator[Contributions]:
    """For each row in turn, given its logits (len(rows), classes)."""
    targets = np.ones(len(rows), np.int64) if logits.shape[1] == 2 else logits.argmax(axis=1)
    if model.shared:
        found = _of_blend(model, rows, targets, scores_of(logits.astype(np.float64), targets))
    else:
        found = _of_plain_model(model, rows, targets)
    quantity = model.spec.agreed.quantity
    if quantity is None:
        return found
    unit = quantity.deviation
    return (
        Contributions(names, unit * values, quantity.mean + unit * base)
        for names, values, base in found
    )


def parts_for(model: Model, targets: np.ndarray) -> list[tuple[Model, np.ndarray, np.ndarray]]:
    """Each part of a model, with its own (N,) `targets` and the (N,) factors of their scores."""
    if not model.shared:
        return [(model, targets, np.ones(len(targets)))]
    (own_weight, own), (shared_weight, shared) = model.parts
    places = shared.places_of(own)[targets]
    is_shared = places >= 0
    factors = shared_weight * is_shared
    if shared.spec.agreed.target.width == 2:  # its score is always that of its second class
        factors = np.where(places == 0, -factors, factors)
        places = np.ones_like(places)
    own_factors = own_weight + shared_weight * ~is_shared
    return [(own, targets, own_factors), (shared, places.clip(0), factors)]


def _of_plain_model(model: Model, rows: Rows, targets: np.ndarray) -> Iterator[Contributions]:
    schema = model.spec.agreed
    width = 1 if reads_text(rows) else model.encoder.features(schema)
    size = min(1000, max(1, _VALUES_AT_ONCE // (width * max(_STEPS, schema.target.width))))
    for start in range(0, len(rows), size):
        some = np.arange(start, min(start + size, len(rows)))
        explain = _of_words if reads_text(rows) else _of_columns
        yield from explain(model, rows.take(some), targets[some])


def _of_blend(
    model: Model, rows: Rows, targets: np.ndarray, scores: np.ndarray
) -> Iterator[Contributions]:
    """The parts' contributions, weighted and added up by name."""
    parts = [
        (_of_plain_model(part, rows, own_targets), factors)
        for part, own_targets, factors in parts_for(model, targets)
    ]
    for row, score in enumerate(scores.tolist()):
        totals: dict[str, float] = defaultdict(float)
        for by_row, factors in parts:
            found = next(by_row)
            for name, value in zip(found.names, factors[row] * found.values, strict=True):
                totals[name] += value
        values = np.array(list(totals.values()))
        yield Contributions(list(totals), values, score - values.sum())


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


def reason_count(explain: object) -> int:
    """The number that `explain=` gives."""
    text = str(explain)
    if not (text.isdecimal() and len(text) < 4 and int(text) <= MOST_REASONS):
        raise UserError(f"explain must be a number of reasons from 0 to {MOST_REASONS}.")
    return int(text)


def reasons(
    model: Model, frame: pd.DataFrame | Records, rows: Rows, logits: np.ndarray, count: int
) -> dict[str, np.ndarray]:
    """`reason_1` and so on: what speaks most for each row's prediction, with its contribution."""
    found = np.full((count, len(rows)), None, object)
    values = _Values(frame, rows)
    # The contributions are to the positive class, so the lowest speak for the negative one.
    against = model.decide(rows, logits) == 0 if logits.shape[1] == 2 else np.zeros(len(rows), bool)
    is_quantity = model.spec.agreed.quantity is not None
    for row, parts in enumerate(contributions(model, rows, logits)):
        strengths = -parts.values if against[row] else parts.values
        order = np.argsort(-abs(strengths) if is_quantity else -strengths, kind="stable")
        strongest = order[parts.values[order] != 0][:count]
        for rank, place in enumerate(strongest.tolist()):
            what = values.describe(parts.names[place], row)
            size = parts.values[place]
            shown = in_digits(size, "+") if is_quantity else f"{size:+.2f}"
            found[rank, row] = f"{what} ({shown})"
    return {f"reason_{rank + 1}": found[rank] for rank in range(count)}


class _Values:
    """Looks up what a row holds under a name."""

    def __init__(self, frame: pd.DataFrame | Records, rows: Rows) -> None:
        self._frame = frame
        self._rows = rows
        self._names = {column_key(name): name for name in frame.columns}
        self._spelled: dict[str, list[str | None]] = {}

    def describe(self, name: str, row: int) -> str:
        if reads_text(self._rows):
            if name not in (f"({column})" for column in self._rows.columns):
                return f'"{name[:_LONGEST_VALUE]}"'
            name = name[1:-1]
        if name not in self._spelled:
            self._spelled[name] = self._column(column_key(name))
        value = self._spelled[name][row]
        if value is None:
            return name
        return f"{name} = {value[:_LONGEST_VALUE]}" if value else f"{name} is blank"

    def _column(self, key: str) -> list[str | None]:
        """Each row's value as it was written or computed, "" for a blank, or None if unknown."""
        rows = self._rows
        spelled: list[str | None] = [None] * len(rows)
        if rows.has_cells(key):
            shown = {Kind.BLANK: "", Kind.NUMBER: "{:.6g}"}
            cells = rows[key].tolist()
            spelled = [
                shown[kind].format(value) if kind in shown else None for kind, value in cells
            ]
        if key == WEEKDAY:
            spelled = [day and _DAYS[int(day)] for day in spelled]
        if key in self._names:
            column = self._frame[self._names[key]]
            by_position = column.iloc if isinstance(column, pd.Series) else np.array(column, object)
            cells = by_position[rows.positions]
            written = [(text_of(cell) or "").strip() for cell in cells]
            spelled = [text or other for text, other in zip(written, spelled, strict=True)]
        return spelled
