"""Cyclic training: one model is handed from client to client, and nothing is averaged."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from fl_app.learners.network.local_training import TrainingQuery, strategy_at
from fl_app.learners.network.strategies.base import Strategy
from fl_app.learners.network.strategies.fedavg import draw_cohort
from fl_app.protocol.query import Arrays, Sum
from fl_app.protocol.shard import Shard


class Cyclic(Strategy):
    """Each client starts where the one before it ended."""

    sequential = True


@dataclass(frozen=True, eq=False)
class TrainInTurn(TrainingQuery):
    """A node's clients train one after another, and `update` is their whole change."""

    def compute(self, shard: Shard) -> Arrays:
        cohort = draw_cohort(shard.plan, shard.name, self.round, strategy_at(shard))
        totals = self.empty_answer(shard)
        weights = self.weights
        with self.local_round(shard) as local:
            for turn in cohort.one_by_one():
                for client in local.train(weights, turn):
                    totals["update"] += client.sum_of_updates(times=client.rows > 0)
                    totals["weight"] += client.rows.sum()
                    client.add_statistics_to(totals)
                    weights = weights + client.sum_of_updates(times=client.finite)
        return totals


def in_turn(ask: Sum, query: TrainInTurn, nodes: Iterable[str]) -> Arrays:
    """The totals after every node has had its turn."""
    totals: Arrays = {}
    for node in nodes:
        handed_on = (query.weights + totals.get("update", 0)).astype(np.float32)
        answer = ask(replace(query, weights=handed_on), node)
        totals = {name: np.asarray(totals.get(name, 0) + answer[name]) for name in answer}
    return totals
