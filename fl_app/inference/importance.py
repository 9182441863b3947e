"""Which columns or words a model's scores depend on most."""

from collections import Counter, defaultdict

import numpy as np
import pandas as pd

from fl_app.inference.reasons import contributions, parts_for, reads_text, scores_of, sources_of
from fl_app.inference.saved_model import Model, module_logits
from fl_app.randomness import generator
from fl_app.tasks.encoders.column import Column, columns_of
from fl_app.tasks.encoders.column_cells import CELL, Kind, values_of
from fl_app.tasks.task import Rows, Schema

_ROWS = 200
_SHOWN = 20
_MOST_SOURCES = 500  # each costs a pass over the rows
_FEWEST_TEXTS = 5  # that a word must occur in, so that no report quotes a single message


def importance(model: Model, rows: Rows) -> dict[str, float]:
    """The largest mean effects on the score, judged on a sample. Empty where none can be had."""
    random = generator(0, "importance")
    rows = rows.take(np.sort(random.choice(len(rows), min(len(rows), _ROWS), replace=False)))
    if len(rows) < 2 or (model.task.has_texts and not reads_text(rows)):  # no text can be drawn
        return {}
    effects = _of_words(model, rows) if reads_text(rows) else _of_columns(model, rows, random)
    largest = sorted(effects, key=lambda name: -effects[name])[:_SHOWN]
    return {name: round(effects[name], 4) for name in largest}


def drawn_rows(schema: Schema) -> Rows | None:
    """For a server, which holds no rows: each column is drawn by itself from the agreed shares."""
    columns = columns_of(schema)
    if not any(column.shares for column in columns.values()):
        return None
    random = generator(0, "drawn rows")
    inputs = {key: _drawn_cells(column, random) for key, column in columns.items()}
    positions = np.arange(_ROWS)
    return Rows(inputs, pd.Categorical([None] * _ROWS), positions.astype(np.uint64), positions)


def _of_columns(model: Model, rows: Rows, random: np.random.Generator) -> dict[str, float]:
    """How far the score moves when a column is shuffled among the rows (Breiman, 2001)."""
    order = random.permutation(len(rows))
    moves: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(rows)))
    for part, targets, factors in parts_for(model, model.logits(rows).argmax(axis=1)):
        names, places = sources_of(part)
        if not part.encoder.sources(part.spec.agreed) or len(names) > _MOST_SOURCES:
            return {}
        numbers = np.arange(len(rows))
        inputs = part.encode(rows)[numbers]
        scores = scores_of(module_logits(part.module, inputs, numbers), targets)
        for place, name in enumerate(names):
            shuffled = np.where(places == place, inputs[order], inputs)
            changed = scores_of(module_logits(part.module, shuffled, numbers), targets)
            moves[name] += factors * (changed - scores)
    return {name: float(abs(move).mean()) for name, move in moves.items()}


def _of_words(model: Model, rows: Rows) -> dict[str, float]:
    if not all(hasattr(part.encoder, "word_contributions") for _, part in model.parts):
        return {}  # the other models' reasons would take longer than their training
    totals: dict[str, float] = defaultdict(float)
    texts: Counter[str] = Counter()
    for parts in contributions(model, rows, model.logits(rows)):
        words = [word.casefold() for word in parts.names]
        texts.update(set(words))
        for word, value in zip(words, parts.values.tolist(), strict=True):
            totals[word] += abs(value)
    return {word: totals[word] / len(rows) for word in totals if texts[word] >= _FEWEST_TEXTS}


def _drawn_cells(column: Column, random: np.random.Generator) -> np.ndarray:
    cells = np.zeros(_ROWS, CELL)
    if not column.shares:
        return cells
    # A band is represented by its first bin.
    first_bins = np.array([*column.levels, 0, *column.cuts], np.uint64)
    shares = np.array(column.shares) / sum(column.shares)
    codes = random.choice(first_bins, _ROWS, p=shares) << np.uint64(column.shift)
    cells["kind"] = codes >> np.uint64(32)
    low_bits = codes.astype(np.uint32)
    cells["value"] = np.where(
        cells["kind"] == Kind.TEXT, low_bits, values_of(codes) + column.origin
    )
    cells["value"][cells["kind"] == Kind.BLANK] = 0
    # The lowest band of numbers has no first bin, and dates have only that band.
    scales = {Kind.NUMBER: column.number, Kind.DATE: column.date}
    for kind, scale in scales.items():
        unbounded = (cells["kind"] == kind) & (low_bits == 0)
        centre, spread = scale or (0.0, 1.0)
        cells["value"][unbounded] = column.origin + random.normal(centre, spread, unbounded.sum())
    return cells
