"""Strategies that withstand bad clients by reading each update. Flower's classes do the work."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from flwr.serverapp import strategy as flower

from fl_app.errors import UserError
from fl_app.learners.network import flower_records
from fl_app.learners.network.strategies.base import Aggregate, Round, Strategy
from fl_app.protocol.query import Arrays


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
        with flower_records.quietly():
            arrays, _ = self._flower(len(messages)).aggregate_train(round.number, messages)
        assert arrays
        return arrays["update"].numpy(), state

    @abstractmethod
    def _flower(self, updates: int) -> flower.FedAvg:
        """Flower's strategy for a round with this many updates."""


class Median(Robust):
    """The median of each weight's updates."""

    def check(self, updates: int) -> None:
        if updates < 3:
            raise UserError(
                f"strategy=median needs at least 3 updates a round, not {updates}; "
                "use more clients."
            )

    def _flower(self, updates: int) -> flower.FedAvg:
        return flower.FedMedian()


@dataclass
class TrimmedMean(Robust):
    """The mean of each weight's updates without the `bad_share` at either end."""

    bad_share: float

    def check(self, updates: int) -> None:
        if not self._bad(updates):
            raise UserError(
                f"strategy.bad_share={self.bad_share} of {updates} updates a round removes "
                "nobody; raise it, or use more clients."
            )

    def _bad(self, updates: int) -> int:
        return int(self.bad_share * updates)

    def _flower(self, updates: int) -> flower.FedAvg:
        return flower.FedTrimmedAvg(beta=self.bad_share)


class MultiKrum(TrimmedMean):
    """The mean of the updates without the `bad_share` that lies furthest from the others."""

    def check(self, updates: int) -> None:
        super().check(updates)
        bad = self._bad(updates)
        if updates <= 2 * bad + 2:
            remedy = "more clients or a lower strategy.bad_share" if bad > 1 else "more clients"
            raise UserError(
                f"Krum needs more than {2 * bad + 2} updates a round to withstand {bad} bad, but "
                f"gets {updates}; use {remedy}."
            )

    def _flower(self, updates: int) -> flower.FedAvg:
        bad = self._bad(updates)
        return flower.MultiKrum(num_malicious_nodes=bad, num_nodes_to_select=updates - bad)
