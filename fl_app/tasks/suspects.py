"""Columns that would flatter a model: ids, and those that give the label away."""

from collections.abc import Iterator

import numpy as np

from fl_app.data.columns import column_key
from fl_app.randomness import generator
from fl_app.tasks.cells import CELL, Kind
from fl_app.tasks.task import Rows

_SAMPLE = 10_000
_ENOUGH = 50


def suspects(rows: Rows, labels: np.ndarray) -> Iterator[str]:
    """One sentence for each such column, judged on a sample of the rows."""
    if len(rows) < _ENOUGH:
        return
    sample = generator(0, "suspects").choice(len(rows), min(len(rows), _SAMPLE), replace=False)
    rows, labels = rows.take(sample), labels[sample]
    for name in rows.columns:
        cells = rows[column_key(name)]
        if cells.dtype != CELL:
            continue
        distinct, value, counts = np.unique(cells["value"], return_inverse=True, return_counts=True)
        whole = not (cells["kind"] == Kind.DATE).any() and not (distinct % 1).any()
        if (cells["kind"] == Kind.TEXT).mean() > 0.9 and len(distinct) > 0.7 * len(rows):
            yield (
                f'Column "{name}" looks like an id or free text, and its values are too rare to '
                "learn from; leave it out with data.drop, or read it with task=spam."
            )
        elif whole and len(distinct) > 0.99 * len(rows):
            yield f'Column "{name}" looks like an id; if it is one, leave it out with data.drop.'
        if len(distinct) > _ENOUGH and not (cells["kind"] == Kind.TEXT).any():
            bands = min(_ENOUGH, len(rows) // 20)  # of about equally many rows
            value = ((np.cumsum(counts) - counts) * bands // len(rows))[value]
        if _gives_away(value * len(Kind) + cells["kind"], labels):
            yield (
                f'Column "{name}" alone gives the label away; if it is not known at prediction '
                "time, leave it out with data.drop."
            )


def _gives_away(groups: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a look-up table from one half of the rows avoids most errors on the other half."""
    half, classes = len(labels) // 2, labels.max() + 1
    table = np.bincount(
        groups[:half] * classes + labels[:half], minlength=(groups.max() + 1) * classes
    ).reshape(-1, classes)
    prior = table.sum(axis=0) / half
    errors = ((table + prior).argmax(axis=1)[groups[half:]] != labels[half:]).sum()
    guessing = (prior.argmax() != labels[half:]).sum()
    return bool(guessing >= 5 and errors <= 0.15 * guessing)
