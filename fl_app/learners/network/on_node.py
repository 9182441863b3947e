"""The trainer and the strategy that a node makes for a run, and keeps between messages."""

from dataclasses import dataclass, field

import numpy as np

from fl_app.inference.model import build_module
from fl_app.learners.network.strategies import Strategy, strategy_for
from fl_app.learners.network.trainer import Trainer
from fl_app.learners.network.weights import Layout
from fl_app.protocol.messages import Refusal
from fl_app.protocol.query import Query
from fl_app.protocol.shard import Shard
from fl_app.tasks.population import remember


@dataclass(frozen=True, eq=False)
class NetworkQuery(Query):
    """A query about the network with these flat weights."""

    weights: np.ndarray
    # The server's `Layout.frozen_fingerprint`, since each node makes the frozen weights itself.
    frozen: tuple[float, ...] = field(default=(), kw_only=True)

    def trainer(self, shard: Shard) -> Trainer:
        """The node's trainer for these weights."""
        trainer = trainer_at(shard, len(self.weights))
        if self.frozen and not trainer.layout.has_fingerprint(self.frozen):
            raise Refusal(
                "the model's constructor makes other frozen weights on this node than on the "
                "server; give both the same files and the same PyTorch"
            )
        return trainer


def trainer_at(shard: Shard, size: int) -> Trainer:
    """The trainer for weights of this size. The simulated nodes of a process share it."""
    settings = shard.plan.settings
    schema = shard.plan.schema
    task = shard.population.task

    def make() -> Trainer:
        network = build_module(task, settings.model, schema, settings.seed)
        return Trainer(network, settings.device, Layout.of_size(network, size))

    key = task, settings.model, schema, settings.seed, settings.device, size
    return shard.cached(("trainer", size), lambda: remember("trainer", key, make))


def strategy_at(shard: Shard) -> Strategy:
    """The run's strategy, for its client half."""
    return shard.cached("strategy", lambda: strategy_for(shard.plan.settings))
