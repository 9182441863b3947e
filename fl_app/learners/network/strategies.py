"""How the clients' updates become the next weights."""

import logging
from typing import ClassVar

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from fl_app.config import settings as config
from fl_app.errors import UserError


class Strategy:
    """FedAvg (McMahan et al., AISTATS 2017), and the base of the other strategies."""

    # Whether the weighted mean of the updates is all that it needs; if not, see `combine`.
    summable: ClassVar[bool] = True
    # Whether a straggler's unfinished update counts.
    keeps_partial_work: ClassVar[bool] = False
    # Whether each client starts where the one before it ended.
    sequential: ClassVar[bool] = False

    def __init__(self, settings: config.Strategy) -> None:
        self.settings = settings

    @property
    def proximal(self) -> float:
        """How strongly a client's gradient pulls it back to the weights that it received."""
        return 0.0

    def first_moments(self, trainable: int) -> np.ndarray:
        """(moments, trainable) the state of the server's optimiser before round 1."""
        return np.empty((0, trainable), np.float32)

    def step(self, update: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The change of the trainable weights for their mean update, and the next moments."""
        return update, moments

    def combine(self, each: np.ndarray) -> np.ndarray:
        """One update from a row of [id, weight, update] for each client."""
        raise NotImplementedError

    def check(self, updates: int) -> None:
        """Refuse a round of this many updates if the strategy cannot work with them."""


class FedProx(Strategy):
    """Li et al., Federated Optimization in Heterogeneous Networks (MLSys 2020)."""

    keeps_partial_work = True

    @property
    def proximal(self) -> float:
        return self.settings.mu


class Cyclic(Strategy):
    """One model is handed from client to client."""

    sequential = True


class FedAvgM(Strategy):
    """Momentum on the server (Hsu et al., 2019)."""

    def first_moments(self, trainable: int) -> np.ndarray:
        return np.zeros((1, trainable), np.float32)

    def step(self, update: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moments = self.settings.momentum * moments + update
        return self.settings.lr * moments[0], moments


class FedAdam(Strategy):
    """Reddi et al., Adaptive Federated Optimization (ICLR 2021), algorithm 2."""

    @property
    def beta1(self) -> float:
        """The decay of the first moment."""
        return self.settings.momentum

    def first_moments(self, trainable: int) -> np.ndarray:
        return np.outer([0.0, self.settings.tau**2], np.ones(trainable)).astype(np.float32)

    def step(self, update: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        beta2 = self.settings.beta2
        mean = self.beta1 * moments[0] + (1 - self.beta1) * update
        square = beta2 * moments[1] + (1 - beta2) * update**2
        change = self.settings.lr * mean / (np.sqrt(square) + self.settings.tau)
        return change, np.stack([mean, square])


class FedRMSprop(FedAdam):
    """FedAdam without momentum."""

    @property
    def beta1(self) -> float:
        return 0.0


class Median(Strategy):
    """The median of each weight's updates, by Flower's own strategy."""

    summable = False

    def combine(self, each: np.ndarray) -> np.ndarray:
        self.check(len(each))
        replies = []
        for row in each[np.argsort(each[:, 0])]:
            weight = MetricRecord({"num-examples": float(row[1])})
            content = RecordDict({"arrays": ArrayRecord([row[2:]]), "metrics": weight})
            replies.append(Message(content, 0, "train"))
        logger = logging.getLogger("flwr")
        logger.disabled = True  # it would announce the number of replies in every round
        try:
            arrays, _ = self._flower(len(each)).aggregate_train(0, replies)
        finally:
            logger.disabled = False
        assert arrays
        return arrays.to_numpy_ndarrays()[0]

    def check(self, updates: int) -> None:
        if updates < 3:
            raise UserError(
                f"strategy=median needs at least 3 updates a round, not {updates}; "
                "use more clients."
            )

    def _flower(self, updates: int) -> flower.FedAvg:
        return flower.FedMedian()


class TrimmedMean(Median):
    """The mean of each weight's updates without the `bad_share` at either end."""

    def check(self, updates: int) -> None:
        if not self._bad(updates):
            raise UserError(
                f"strategy.bad_share={self.settings.bad_share} of {updates} updates a round "
                "removes nobody; raise it, or use more clients."
            )

    def _bad(self, updates: int) -> int:
        return int(self.settings.bad_share * updates)

    def _flower(self, updates: int) -> flower.FedAvg:
        return flower.FedTrimmedAvg(beta=self.settings.bad_share)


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


_BY_NAME = {
    "fedavg": Strategy,
    "fedprox": FedProx,
    "cyclic": Cyclic,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedrmsprop": FedRMSprop,
    "median": Median,
    "trimmed_mean": TrimmedMean,
    "multikrum": MultiKrum,
}


def strategy_for(settings: config.Settings) -> Strategy:
    """The strategy that a run's settings name."""
    return _BY_NAME[settings.strategy.name](settings.strategy)
