"""Whether a table's equal rows are copies of one event, or different events.

Copies must share a split, or the test would reward remembering them. But in a table of a few
categories rows are equal by chance, and a few large groups would decide the splits' sizes.
"""

import numpy as np
import pandas as pd

from fl_app.randomness import hash_texts, mix
from fl_app.tasks.encoders.column_cells import codes
from fl_app.tasks.rows import Rows

_MIN_SHARE = 0.05  # of the rows that repeat another; fewer do no harm to the splits
_MIN_CHANCE_TWINS = 0.05


def are_equal_by_chance(rows: Rows) -> bool:
    """Whether most repeats are of rows whose cells would often meet if drawn independently."""
    keys = np.sort(rows.keys)  # much faster than finding each key's first row
    if np.count_nonzero(keys[1:] == keys[:-1]) < _MIN_SHARE * len(rows):
        return False
    distinct, firsts, counts = np.unique(rows.keys, return_index=True, return_counts=True)
    repeats = counts - 1
    # Among the distinct rows, since copies make their own cells look common.
    examples = rows.take(firsts)
    twins = np.full(len(distinct), float(len(rows)))
    for key in filter(rows.has_cells, rows.inputs):
        _, value, sizes = np.unique(codes(examples[key]), return_inverse=True, return_counts=True)
        twins *= sizes[value] / len(distinct)
    return bool(2 * repeats[twins >= _MIN_CHANCE_TWINS].sum() > repeats.sum())


def keys_apart(rows: Rows, clients: pd.Categorical | None) -> np.ndarray:
    """(N,) keys that differ even between equal rows.

    Rows are numbered among those with the same label and client too, which nothing tells apart.
    So one more row, wherever it stands, adds one row to one split, as DP needs.
    """
    keys = rows.keys
    for names in (rows.labels, clients):
        if names is not None:
            keys = mix(keys, hash_texts(list(names.categories))[names.codes])
    return mix(keys, pd.Series(keys).groupby(keys).cumcount().to_numpy(np.uint64))
