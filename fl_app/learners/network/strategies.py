"""How the server turns the clients' updates into the next model.

FedAvg: McMahan et al. (AISTATS 2017). FedAvgM: Hsu et al. (2019). FedAdam: Reddi et al., Adaptive
Federated Optimization (ICLR 2021), algorithm 2; server RMSprop is that without momentum. FedProx
differs from FedAvg only on the clients.
"""

import logging

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg, FedMedian, FedTrimmedAvg, MultiKrum

from fl_app.config.settings import Strategy
from fl_app.errors import UserError


def first_moments(strategy: Strategy, trainable: int) -> np.ndarray:
    """The server optimiser's state: (0, n), [momentum] or [momentum, second moment]."""
    adaptive = [0.0, strategy.tau**2]
    starts = {"fedavgm": [0.0], "fedadam": adaptive, "fedrmsprop": adaptive}.get(strategy.name, [])
    return np.outer(starts, np.ones(trainable)).astype(np.float32)


def server_step(
    strategy: Strategy, weights: np.ndarray, moments: np.ndarray, update: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The next weights and moments. Buffers, such as BatchNorm's, are simply averaged."""
    step = update.astype(np.float32)
    delta = step[: moments.shape[1]]
    if len(moments) == 1:
        moments = strategy.momentum * moments + delta
        delta[:] = strategy.lr * moments[0]
    elif len(moments) == 2:
        beta1 = strategy.momentum if strategy.name == "fedadam" else 0.0
        mean = beta1 * moments[0] + (1 - beta1) * delta
        square = strategy.beta2 * moments[1] + (1 - strategy.beta2) * delta**2
        moments = np.stack([mean, square])
        delta[:] = strategy.lr * mean / (np.sqrt(square) + strategy.tau)
    return weights + step, moments


def check_robust(strategy: Strategy, updates: int) -> None:
    """Refuse a round too small for the strategy to withstand even one bad client."""
    bad = int(strategy.bad_share * updates)
    if strategy.name == "median" and updates < 3:
        raise UserError(
            f"strategy=median needs at least 3 updates a round, not {updates}; use more clients."
        )
    if strategy.name != "median" and not bad:
        raise UserError(
            f"strategy.bad_share={strategy.bad_share} of {updates} updates a round removes nobody; "
            "raise it, or use more clients."
        )
    if strategy.name == "multikrum" and updates <= 2 * bad + 2:
        raise UserError(
            f"Krum needs more than {2 * bad + 2} updates a round to withstand {bad} bad, but gets "
            f"{updates}; use more clients{' or a lower strategy.bad_share' * (bad > 1)}."
        )


def robust_update(strategy: Strategy, each: np.ndarray) -> np.ndarray:
    """Flower's own strategies, shown one reply for each row of [id, weight, update]."""
    check_robust(strategy, len(each))
    bad = int(strategy.bad_share * len(each))
    flower: FedAvg = FedMedian()
    if strategy.name == "trimmed_mean":
        flower = FedTrimmedAvg(beta=strategy.bad_share)
    elif strategy.name == "multikrum":
        flower = MultiKrum(num_malicious_nodes=bad, num_nodes_to_select=len(each) - bad)
    replies = []
    for row in each[np.argsort(each[:, 0])]:
        weight = MetricRecord({"num-examples": float(row[1])})
        replies.append(Message(RecordDict({"a": ArrayRecord([row[2:]]), "m": weight}), 0, "train"))
    logger = logging.getLogger("flwr")
    logger.disabled = True  # it would announce the number of replies in every round
    try:
        arrays, _ = flower.aggregate_train(0, replies)
    finally:
        logger.disabled = False
    assert arrays
    return arrays.to_numpy_ndarrays()[0]
