"""Which rows train, which validate and which test."""

from enum import IntEnum

import numpy as np
import pandas as pd

from fl_app.config.settings import SplitShares
from fl_app.errors import UserError
from fl_app.randomness import mix, uniform


class Split(IntEnum):
    """What a row is used for."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2


_SPELLINGS = {
    **dict.fromkeys(["train", "training"], Split.TRAIN),
    **dict.fromkeys(["validation", "valid", "val", "dev"], Split.VALIDATION),
    **dict.fromkeys(["test", "testing"], Split.TEST),
}


def split_by_name(names: pd.Categorical, where: str) -> np.ndarray:
    """A part per row, from the column that `data.split` names. It has no blanks."""
    parts = []
    for name in names.categories:
        if name.casefold() not in _SPELLINGS:
            raise UserError(
                f'{where}: the data.split column says "{name[:40]}"; it may only say train, '
                "validation or test."
            )
        parts.append(_SPELLINGS[name.casefold()])
    return np.array(parts, np.uint8)[names.codes]


def split_by_hash(keys: np.ndarray, split: SplitShares, seed: int) -> np.ndarray:
    """A part per row. Equal keys land together, also at different sites."""
    return _parts(uniform(mix(seed, keys)), split)


def split_by_time(times: np.ndarray, keys: np.ndarray, split: SplitShares) -> np.ndarray:
    """A part per row, with the latest rows last. Equal keys go where the latest of them does."""
    distinct, key = np.unique(keys, return_inverse=True)
    latest = np.full(len(distinct), -np.inf)
    np.maximum.at(latest, key, times)
    _, moment, sizes = np.unique(latest[key], return_inverse=True, return_counts=True)
    middles = (np.cumsum(sizes) - sizes / 2) / len(times)
    return _parts(middles[moment], split)


def _parts(places: np.ndarray, split: SplitShares) -> np.ndarray:
    edges = [1 - split.test - split.validation, 1 - split.test]
    return np.searchsorted(edges, places, side="right").astype(np.uint8)
