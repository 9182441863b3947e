"""A network's logits for a node's rows, from the shared weights or from each client's own.

Making an event's input costs about as much as the network's pass over it, and in an event log
many rows have the same input.
"""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_app.data.splits import Split
from fl_app.learners.learner import in_blocks
from fl_app.learners.network.client_half import NUMBERS_AT_ONCE, client_states
from fl_app.learners.network.local_training import strategy_at, trainer_at
from fl_app.protocol.shard import Shard

_MAX_KEPT_NUMBERS = 2**24  # in the inputs that are kept


class DistinctInputs(NamedTuple):
    """The inputs of N rows."""

    inputs: np.ndarray  # (distinct, ...)
    places: np.ndarray  # (N,): each row's place in `inputs`


def shared_logits(shard: Shard, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(len(rows), classes): each row as the server's (size,) weights score it."""
    trainer = trainer_at(shard, len(weights))
    distinct = distinct_inputs(shard, rows)
    if distinct is None:
        return trainer.logits(weights, shard.examples.inputs, rows)
    logits = trainer.logits(weights, distinct.inputs, np.arange(len(distinct.inputs)))
    return logits.take(distinct.places, axis=0)


def distinct_inputs(shard: Shard, rows: np.ndarray) -> DistinctInputs | None:
    """The inputs of the validation rows, which every round scores, made once and without repeats.

    Making an event's input costs about as much as the network's pass over it, and in an event log
    many rows have the same input. None for other rows, and for inputs that are too large to keep.
    """
    first, stop = shard.population.bounds[Split.VALIDATION, [0, -1]]
    if not (len(rows) and first <= rows[0] < stop):
        return None
    key = "inputs", len(rows), zlib.crc32(np.ascontiguousarray(rows).data)
    return shard.cached(key, lambda: _without_repeats(shard, rows))


def _without_repeats(shard: Shard, rows: np.ndarray) -> DistinctInputs | None:
    if len(rows) * shard.examples.inputs[rows[:1]].size > _MAX_KEPT_NUMBERS:
        return None
    inputs = shard.examples.inputs[rows]
    places, _ = pd.factorize(np.array([row.tobytes() for row in inputs], object))
    _, firsts = np.unique(places, return_index=True)
    return DistinctInputs(inputs[firsts], places)


def personal_weights(
    shard: Shard, weights: np.ndarray, round: int, clients: np.ndarray
) -> Iterator[np.ndarray]:
    """The (size,) weights of each of these clients of the node, as they were after a round.

    A client without training rows has the server's `weights`.
    """
    strategy = strategy_at(shard)
    layout = trainer_at(shard, len(weights)).layout
    with client_states(shard, strategy.first_client_state(layout)) as states:
        states.store.require(round)
        for block in in_blocks(clients, NUMBERS_AT_ONCE // layout.size):
            trains = np.isin(block, shard.trainers)
            ids = shard.plan.first_trainer(shard.name) + shard.trainers.searchsorted(block[trains])
            own = np.tile(weights, (len(block), 1))
            own[trains] = strategy.personal_weights(layout, weights, states.load(ids, round))
            yield from own


def personal_logits(shard: Shard, weights: np.ndarray, round: int, rows: np.ndarray) -> np.ndarray:
    """(len(rows), classes): each row as the model of its own client scores it."""
    trainer = trainer_at(shard, len(weights))
    owners = shard.population.owners(rows)
    order = np.argsort(owners, kind="stable")
    clients, starts = np.unique(owners[order], return_index=True)
    groups = np.split(order, starts[1:])
    logits = np.empty((len(rows), shard.plan.schema.target.width), np.float32)
    for own, group in zip(personal_weights(shard, weights, round, clients), groups, strict=False):
        logits[group] = trainer.logits(own, shard.examples.inputs, rows[group])
    return logits
