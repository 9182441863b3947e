"""Notes on rows that are scored, but are written unlike the training rows."""

import difflib
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import pandas as pd

from fl_app.data.columns import column_key
from fl_app.data.marks import describe_mark, new_marks
from fl_app.data.records import Records

UNSURE = "unlike in training, so the score is unsure"
_MIN_LIKENESS = 0.75
_MAX_PAIRS = 100_000  # of names to compare


def odd_marks(
    frame: pd.DataFrame | Records, marks: Mapping[str, tuple[str, ...]]
) -> dict[int, str]:
    """By position, a note on each row with a cell whose mark its column's `marks` lack."""
    notes: dict[int, str] = {}
    if not marks:
        return notes
    for name in frame.columns:
        known = marks.get(column_key(name))
        if not known:
            continue
        for position, mark in new_marks(frame[name], known):
            notes[position] = f"{name}: has {describe_mark(mark)}, {UNSURE}"
    return notes


def misspelt_keys(frame: pd.DataFrame | Records, used: frozenset[str]) -> dict[int, str]:
    """By position, a note on each row that has a cell under a misspelling of a column's name.

    Among several dicts or JSON objects, a misspelt key becomes a column of its own. It is filled
    only where the right one is blank. `used` are the `column_key`s that the model reads.
    """
    notes: dict[int, str] = {}
    if len(frame) == 1:
        return notes
    for other, name in _alike_names(tuple(frame.columns), used):
        has_other, has_own = (np.asarray(pd.notna(frame[column])) for column in (other, name))
        if not (has_other & has_own).any():
            note = f'{name}: blank, so the score is unsure; is "{other[:40]}" a misspelling of it?'
            notes |= dict.fromkeys(np.flatnonzero(has_other).tolist(), note)
    return notes


@lru_cache(maxsize=64)
def _alike_names(columns: tuple[str, ...], used: frozenset[str]) -> list[tuple[str, str]]:
    """Pairs of a column that is not used and a used one with nearly its name."""
    names = {column_key(name): name for name in columns if column_key(name) in used}
    others = [name for name in columns if column_key(name) not in used]
    return [
        (other, names[key])
        for other in others[: _MAX_PAIRS // max(1, len(names))]
        for key in difflib.get_close_matches(column_key(other[:100]), names, cutoff=_MIN_LIKENESS)
    ]
