"""Rows that repeat in every cell, as those of overlapping exports and of retried requests do."""

import hashlib
from typing import Any

import numpy as np
import pandas as pd

from fl_app.data.columns import column_key
from fl_app.data.records import Records
from fl_app.data.values import text_of


def digest(content: Any) -> int:
    """A signed 64-bit hash of texts, numbers and tuples of them, the same in every process."""
    return int.from_bytes(
        hashlib.blake2b(repr(content).encode(), digest_size=8).digest(), signed=True
    )


def row_hashes(frame: pd.DataFrame | Records, without: str | None = None) -> list[int]:
    """A hash of each row's filled cells but that of one column, in whatever order they stand."""
    by_key = {column_key(name): name for name in frame.columns}
    by_key.pop(column_key(without or ""), None)
    keys = sorted(by_key)
    names = [by_key[key] for key in keys]
    columns = [
        frame[name] if isinstance(frame, Records) else frame[name].tolist() for name in names
    ]
    return [
        digest([(key, text) for key, text in zip(keys, map(text_of, row), strict=True) if text])
        for row in zip(*columns, strict=True)
    ]


def first_copies(hashes: Any) -> np.ndarray:
    """(N,): for each of N hashes, the place of the first that equals it."""
    _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return firsts[inverse]


def shows_seconds(seconds: np.ndarray) -> np.ndarray:
    """(N,): whether each time is off the full minute. Equal rows at coarse times may be real."""
    return np.round(seconds, 3) % 60 > 0
