"""One round of training at the clients, as the queries that ask for it."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from fl_app.data.splits import Split
from fl_app.inference.saved_model import build_module
from fl_app.learners.network import schedule
from fl_app.learners.network.client_half import Chunk, LocalRound, client_states
from fl_app.learners.network.cohort import Cohort
from fl_app.learners.network.strategies import Strategy, strategy_for
from fl_app.learners.network.trainer import Trainer
from fl_app.learners.network.weights import Layout
from fl_app.protocol.messages import Plan, Refusal
from fl_app.protocol.query import Arrays, Query, Shapes
from fl_app.protocol.shard import Shard
from fl_app.tasks.population import remember

OWN_SUM = "strategy/"  # before the name of each sum that the strategy declares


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
class TrainSums(NetworkQuery):
    """Each client of the round trains `weights`. A client's weight is its number of rows.

    The answer sums `weight`, weight times `loss`, weight times `update`, how many `clients` trained
    and how many of them `diverged`, the training rows `held` by all clients, and the strategy's own
    `sums`.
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
        own = {OWN_SUM + name: tuple(shape) for name, shape in self.sums.items()}
        return totals | own | {"update": self.weights.shape}

    def compute(self, shard: Shard) -> Arrays:
        turns = schedule.turns(shard.plan, shard.name, self.round)
        cohort, rows = schedule.cohort_of(shard, turns)
        answer = self._empty_answer(shard.plan)
        bounds = shard.population.bounds[Split.TRAIN]
        answer["held"] += bounds[shard.clients.stop] - bounds[shard.clients.start]
        with ExitStack() as stack:
            for chunk in self._chunks(self._local_round(shard, stack), cohort, rows):
                finite = chunk.finite
                weight = chunk.rows * finite
                answer["weight"] += weight.sum()
                answer["loss"] += weight[finite] @ chunk.updates.losses[finite]
                answer["clients"] += len(finite)
                answer["diverged"] += np.count_nonzero(~finite)
                for name, values in chunk.sums.items():
                    answer[OWN_SUM + name] += values[finite].sum(axis=0, dtype=np.float64)
                ids = cohort.ids[chunk.updates.members]
                self._add_updates(answer, chunk, ids, weight, _attack_factors(shard.plan, ids))
        return answer

    def _empty_answer(self, plan: Plan) -> Arrays:
        return {name: np.zeros(shape) for name, shape in self.shapes(plan).items()}

    def _local_round(self, shard: Shard, stack: ExitStack) -> LocalRound:
        trainer = self.trainer(shard)
        strategy = strategy_at(shard)
        states = None
        if self.kept_rounds is not None:
            first_state = strategy.first_client_state(trainer.layout)
            states = stack.enter_context(client_states(shard, first_state))
            first = shard.plan.first_trainer(shard.name)
            own = range(first, first + len(shard.trainers))
            states.store.begin(self.round, own, self.kept_rounds)
        return LocalRound(shard, trainer, strategy, self.round, self.broadcast, states)

    def _chunks(self, local: LocalRound, cohort: Cohort, rows: np.ndarray) -> Iterator[Chunk]:
        return local.train(self.weights, cohort, rows)

    def _add_updates(
        self, answer: Arrays, chunk: Chunk, ids: np.ndarray, weight: np.ndarray, factors: np.ndarray
    ) -> None:
        answer["update"] += chunk.updates.weighted_sum(weight * factors)


@dataclass(frozen=True, eq=False)
class TrainInTurn(TrainSums):
    """Each client starts where the one before it ended, and `update` is the whole change."""

    def _chunks(self, local: LocalRound, cohort: Cohort, rows: np.ndarray) -> Iterator[Chunk]:
        weights = self.weights
        for member in np.arange(len(cohort))[:, None]:
            for chunk in local.train(weights, cohort[member], rows[member]):
                yield chunk._replace(updates=replace(chunk.updates, members=member))
                factors = _attack_factors(local.shard.plan, cohort.ids[member])
                weights = weights + chunk.updates.weighted_sum(factors * chunk.finite)

    def _add_updates(
        self, answer: Arrays, chunk: Chunk, ids: np.ndarray, weight: np.ndarray, factors: np.ndarray
    ) -> None:
        answer["update"] += chunk.updates.weighted_sum((weight > 0) * factors)


@dataclass(frozen=True, eq=False)
class TrainEach(TrainSums):
    """In place of `update`, `each` has a row of [id, weight, loss, update] for each client."""

    unsummed = ("each",)

    def shapes(self, plan: Plan) -> Shapes:
        shapes = super().shapes(plan)
        del shapes["update"]
        return shapes

    def _empty_answer(self, plan: Plan) -> Arrays:
        return super()._empty_answer(plan) | {"each": np.empty((0, 3 + len(self.weights)))}

    def _add_updates(
        self, answer: Arrays, chunk: Chunk, ids: np.ndarray, weight: np.ndarray, factors: np.ndarray
    ) -> None:
        updates = chunk.updates.dense() * factors[:, None]
        each = np.column_stack([ids, weight, chunk.updates.losses, updates])
        answer["each"] = np.concatenate([answer["each"], each[weight > 0]])


def _attack_factors(plan: Plan, ids: np.ndarray) -> np.ndarray:
    """What each client multiplies its update by, which is 1 unless it attacks."""
    return np.where(schedule.attackers(plan, ids, "scale"), plan.settings.attack.scale, 1.0)
