"""Strategies that withstand bad clients by reading each update. Flower's classes do the work."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from flwr.serverapp import strategy as flower

from fl_app.errors import UserError
from fl_app.learners.network import flower_records
from fl_app.learners.network.local_training import TrainingQuery, strategy_at
from fl_app.learners.network.strategies.base import Aggregate, Replies, Round, Strategy
from fl_app.learners.network.strategies.fedavg import draw_cohort
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Shapes, Sum
from fl_app.protocol.shard import Shard


@dataclass(frozen=True, eq=False)
class TrainEach(TrainingQuery):
    """In place of `update`, `each` has a row of [id, rows, loss, update] for each client."""

    unsummed = ("each",)

    def shapes(self, plan: Plan) -> Shapes:
        shapes = super().shapes(plan)
        del shapes["update"]
        return shapes

    def compute(self, shard: Shard) -> Arrays:
        cohort = draw_cohort(shard.plan, shard.name, self.round, strategy_at(shard))
        totals = self.empty_answer(shard)
        each = [np.empty((0, 3 + len(self.weights)))]
        with self.local_round(shard) as local:
            for clients in local.train(self.weights, cohort):
                updates = clients.updates.dense() * clients.attack_factors[:, None]
                sent = np.column_stack([clients.ids, clients.rows, clients.updates.losses, updates])
                each.append(sent[clients.rows > 0])
                totals["weight"] += clients.rows.sum()
                clients.add_statistics_to(totals)
        return totals | {"each": np.concatenate(each)}


def each_update(ask: Sum, query: TrainEach) -> tuple[Arrays, Replies]:
    """The totals, with the weighted mean as their `update`, and what each client has sent."""
    totals = ask(query)
    each = totals["each"][np.argsort(totals["each"][:, 0])]
    replies = Replies(each[:, 0].astype(np.int64), each[:, 1], each[:, 2], each[:, 3:])
    if len(each):
        totals = totals | {"update": np.average(replies.updates, axis=0, weights=replies.rows)}
    return totals, replies


class Robust(Strategy, ABC):
    """Hands the clients' updates to one of Flower's strategies."""

    summable = False

    def step(self, round: Round, state: Arrays, aggregate: Aggregate) -> tuple[np.ndarray, Arrays]:
        replies = aggregate.replies
        assert replies
        self.check(len(replies.ids))
        messages = []
        for update, rows, loss in zip(replies.updates, replies.rows, replies.losses, strict=True):
            messages.append(
                flower_records.message(flower_records.reply({"update": update}, rows, loss))
            )
        with flower_records.without_flowers_log():
            arrays, _ = self._flower_strategy(len(messages)).aggregate_train(round.number, messages)
        assert arrays
        return arrays["update"].numpy(), state

    @abstractmethod
    def _flower_strategy(self, updates: int) -> flower.FedAvg:
        """Flower's strategy for a round with this many updates."""


class Median(Robust):
    """The median of each weight's updates."""

    def check(self, updates: int) -> None:
        if updates < 3:
            raise UserError(
                f"strategy=median needs at least 3 updates a round, not {updates}; "
                "use more clients."
            )

    def _flower_strategy(self, updates: int) -> flower.FedAvg:
        return flower.FedMedian()


@dataclass
class TrimmedMean(Robust):
    """The mean of each weight's updates without the `bad_share` at either end."""

    bad_share: float

    def check(self, updates: int) -> None:
        if not self._bad_clients(updates):
            raise UserError(
                f"strategy.bad_share={self.bad_share} of {updates} updates a round removes "
                "nobody; raise it, or use more clients."
            )

    def _bad_clients(self, updates: int) -> int:
        return int(self.bad_share * updates)

    def _flower_strategy(self, updates: int) -> flower.FedAvg:
        return flower.FedTrimmedAvg(beta=self.bad_share)


class MultiKrum(TrimmedMean):
    """The mean of the updates without the `bad_share` that lies furthest from the others."""

    def check(self, updates: int) -> None:
        super().check(updates)
        bad = self._bad_clients(updates)
        if updates <= 2 * bad + 2:
            remedy = "more clients or a lower strategy.bad_share" if bad > 1 else "more clients"
            raise UserError(
                f"Krum needs more than {2 * bad + 2} updates a round to withstand {bad} bad, but "
                f"gets {updates}; use {remedy}."
            )

    def _flower_strategy(self, updates: int) -> flower.FedAvg:
        bad = self._bad_clients(updates)
        return flower.MultiKrum(num_malicious_nodes=bad, num_nodes_to_select=updates - bad)
