"""The inputs of the validation rows, which every round scores, made once and without repeats.

Making an event's input costs about as much as the network's pass over it, and in an event log
many rows have the same input.
"""

import zlib
from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_app.data.splits import Split
from fl_app.protocol.shard import Shard

_MOST_NUMBERS = 2**24  # in the inputs that are kept


class Distinct(NamedTuple):
    """The inputs of N rows."""

    inputs: np.ndarray  # (distinct, ...)
    places: np.ndarray  # (N,): each row's place in `inputs`


def distinct_inputs(shard: Shard, rows: np.ndarray) -> Distinct | None:
    """None unless these are validation rows whose inputs are small enough to keep."""
    first, stop = shard.population.bounds[Split.VALIDATION, [0, -1]]
    if not (len(rows) and first <= rows[0] < stop):
        return None
    key = "inputs", len(rows), zlib.crc32(np.ascontiguousarray(rows).data)
    return shard.cached(key, lambda: _distinct(shard, rows))


def _distinct(shard: Shard, rows: np.ndarray) -> Distinct | None:
    if len(rows) * shard.examples.inputs[rows[:1]].size > _MOST_NUMBERS:
        return None
    inputs = shard.examples.inputs[rows]
    places, _ = pd.factorize(np.array([row.tobytes() for row in inputs], object))
    _, firsts = np.unique(places, return_index=True)
    return Distinct(inputs[firsts], places)
