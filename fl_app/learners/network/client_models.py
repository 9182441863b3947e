"""The models of single clients, under a strategy that gives each its own."""

from collections.abc import Iterator

import numpy as np

from fl_app.learners.learner import in_blocks
from fl_app.learners.network.client_half import NUMBERS_AT_ONCE, client_states
from fl_app.learners.network.local_training import strategy_at, trainer_at
from fl_app.protocol.shard import Shard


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
    logits = np.empty((len(rows), len(shard.plan.schema.classes)), np.float32)
    for own, group in zip(personal_weights(shard, weights, round, clients), groups, strict=False):
        logits[group] = trainer.logits(own, shard.examples.inputs, rows[group])
    return logits
