"""Which rows train, validate and test, and how one party's rows are cut into artificial clients.

The Dirichlet label skew follows Hsu et al., Measuring the Effects of Non-Identical Data
Distribution for Federated Visual Classification (2019).
"""

from enum import IntEnum

import numpy as np
import pandas as pd

from fl_app.config.settings import Partition, SplitShares
from fl_app.errors import UserError
from fl_app.randomness import generator, mix, uniform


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


def partition(labels: np.ndarray, clients: int, how: Partition, seed: int) -> np.ndarray:
    """The client of each unit (a row, a case or a group), given one label code per unit."""
    units = len(labels)
    if clients > units:
        raise UserError(
            f"num_clients={clients} is more than the {units} rows or cases there are to share out."
        )
    rng = generator(seed, "partition")
    if how.name == "dirichlet":
        owners = np.empty(units, np.int64)
        for label in np.unique(labels):
            members = np.flatnonzero(labels == label)
            sizes = rng.multinomial(len(members), rng.dirichlet(np.full(clients, how.alpha)))
            owners[members] = rng.permutation(np.repeat(np.arange(clients), sizes))
        return owners
    if how.name == "quantity":
        sizes = 1 + rng.multinomial(units - clients, rng.dirichlet(np.full(clients, how.alpha)))
        return rng.permutation(np.repeat(np.arange(clients), sizes))
    return rng.permutation(np.arange(units) % clients)


def partition_by_hash(
    keys: np.ndarray, labels: np.ndarray, clients: int, how: Partition, seed: int
) -> np.ndarray:
    """Like `partition`, but no unit's client depends on another unit, as dp=record needs."""
    rng, places = generator(seed, "partition"), uniform(mix(seed, clients, keys))
    if how.name not in ("dirichlet", "quantity"):
        return (places * clients).astype(np.int64)
    groups, owners = labels * (how.name == "dirichlet"), np.empty(len(keys), np.int64)
    for group in range(groups.max() + 1):
        edges = rng.dirichlet(np.full(clients, how.alpha)).cumsum()[:-1]
        owners[groups == group] = edges.searchsorted(places[groups == group])
    return owners
