"""What the queries about a network share: a node's trainer, and a round's bookkeeping."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from fl_app.data.splits import Split
from fl_app.inference.saved_model import build_module
from fl_app.learners.network.client_half import STRATEGY_PREFIX, LocalRound, client_states
from fl_app.learners.network.strategies import Strategy, strategy_for
from fl_app.learners.network.trainer import Trainer
from fl_app.learners.network.weights import Layout
from fl_app.protocol.messages import Plan, Refusal
from fl_app.protocol.query import Arrays, Query, Shapes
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


@dataclass(frozen=True, eq=False)
class TrainingQuery(NetworkQuery):
    """The clients of a round train `weights`. A subclass says how their updates add up.

    The answer has the `update`, the clients' rows as its `weight`, rows times `loss`, how many
    `clients` trained and how many of them `diverged`, the training rows `held` by all clients, and
    the strategy's own `sums`.
    """

    round: int
    broadcast: Arrays = field(default_factory=dict)
    sums: Shapes = field(default_factory=dict)
    # If clients keep state, the earlier rounds that the server may come back to.
    kept_rounds: tuple[int, ...] | None = None

    @property
    def accepts_quorum(self) -> bool:  # type: ignore[override]
        """A site whose answer was left out would not know, and keep that round's state."""
        return self.kept_rounds is None

    def shapes(self, plan: Plan) -> Shapes:
        totals: Shapes = dict.fromkeys(["weight", "loss", "clients", "diverged", "held"], ())
        own = {STRATEGY_PREFIX + name: tuple(shape) for name, shape in self.sums.items()}
        return totals | own | {"update": self.weights.shape}

    def empty_answer(self, shard: Shard) -> Arrays:
        """The node's answer before any client has trained."""
        answer = {name: np.zeros(shape) for name, shape in self.shapes(shard.plan).items()}
        bounds = shard.population.bounds[Split.TRAIN]
        answer["held"] += bounds[shard.clients.stop] - bounds[shard.clients.start]
        return answer

    @contextmanager
    def local_round(self, shard: Shard) -> Iterator[LocalRound]:
        """What trains the node's clients, with their states open if they keep any."""
        trainer = self.trainer(shard)
        strategy = strategy_at(shard)
        if self.kept_rounds is None:
            yield LocalRound(shard, trainer, strategy, self.round, self.broadcast, None)
            return
        with client_states(shard, strategy.first_client_state(trainer.layout)) as states:
            first = shard.plan.first_trainer(shard.name)
            hosted = range(first, first + len(shard.trainers))
            states.store.begin(self.round, hosted, self.kept_rounds)
            yield LocalRound(shard, trainer, strategy, self.round, self.broadcast, states)
