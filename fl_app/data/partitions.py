"""Ways to cut one party's data into artificial clients. Each keeps every unit exactly once.

The Dirichlet label skew follows Hsu et al., Measuring the Effects of Non-Identical Data
Distribution for Federated Visual Classification (2019).
"""

import numpy as np

from fl_app.config.settings import Partition
from fl_app.errors import UserError
from fl_app.randomness import generator, mix, uniform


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
