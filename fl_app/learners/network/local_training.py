"""One round of training at the clients, as the queries that ask for it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fl_app.data.splits import Split
from fl_app.inference.model import build_module
from fl_app.learners.network import schedule
from fl_app.learners.network.cohort import Cohort
from fl_app.learners.network.strategies import strategy_for
from fl_app.learners.network.trainer import Trainer, Updates
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Shapes
from fl_app.protocol.shard import Shard
from fl_app.randomness import mix, uniform
from fl_app.tasks.examples import Examples
from fl_app.tasks.population import remember

# A chunk of updates, with its members' places in the cohort.
Chunk = tuple[np.ndarray, Updates]


@dataclass(frozen=True, eq=False)
class TrainSums(Query):
    """Each client of the round trains `weights`. A client's weight is its number of rows.

    The answer sums `weight`, weight times `loss`, weight times `update`, and how many `clients`
    trained and how many of them `diverged`.
    """

    weights: np.ndarray
    round: int

    accepts_quorum = True

    def shapes(self, plan: Plan) -> Shapes:
        totals: Shapes = dict.fromkeys(["weight", "loss", "clients", "diverged"], ())
        return totals | {"update": self.weights.shape}

    def compute(self, shard: Shard) -> Arrays:
        turns = schedule.turns(shard.plan, shard.name, self.round)
        cohort, sizes = cohort_of(shard, turns)
        answer = {name: np.zeros(shape) for name, shape in self.shapes(shard.plan).items()}
        for members, chunk in self._chunks(shard, cohort):
            finite = np.isfinite(chunk.norms()) & np.isfinite(chunk.losses)
            weight = sizes[members] * finite
            answer["weight"] += weight.sum()
            answer["loss"] += weight[finite] @ chunk.losses[finite]
            answer["clients"] += len(members)
            answer["diverged"] += np.count_nonzero(~finite)
            ids = cohort.ids[members]
            self._add(answer, chunk, ids, weight, _attack_factors(shard.plan, ids))
        return answer

    def _chunks(self, shard: Shard, cohort: Cohort) -> Iterator[Chunk]:
        return _train(shard, self.weights, cohort, self.round)

    def _add(
        self,
        answer: Arrays,
        chunk: Updates,
        ids: np.ndarray,
        weight: np.ndarray,
        factors: np.ndarray,
    ) -> None:
        answer["update"] += chunk.weighted_sum(weight * factors)


@dataclass(frozen=True, eq=False)
class TrainInTurn(TrainSums):
    """Each client starts where the one before it ended, and `update` is the whole change."""

    def _chunks(self, shard: Shard, cohort: Cohort) -> Iterator[Chunk]:
        weights = self.weights
        for member in np.arange(len(cohort))[:, None]:
            for _, chunk in _train(shard, weights, cohort[member], self.round):
                yield member, chunk
                factors = _attack_factors(shard.plan, cohort.ids[member])
                weights = weights + chunk.weighted_sum(factors * np.isfinite(chunk.norms()))

    def _add(
        self,
        answer: Arrays,
        chunk: Updates,
        ids: np.ndarray,
        weight: np.ndarray,
        factors: np.ndarray,
    ) -> None:
        answer["update"] += chunk.weighted_sum((weight > 0) * factors)


@dataclass(frozen=True, eq=False)
class TrainEach(TrainSums):
    """In place of `update`, `each` has a row of [id, weight, update] for each client."""

    unsummed = ("each",)

    def shapes(self, plan: Plan) -> Shapes:
        shapes = super().shapes(plan)
        del shapes["update"]
        return shapes

    def compute(self, shard: Shard) -> Arrays:
        nobody = {"each": np.empty((0, 2 + len(self.weights)))}
        return nobody | super().compute(shard)

    def _add(
        self,
        answer: Arrays,
        chunk: Updates,
        ids: np.ndarray,
        weight: np.ndarray,
        factors: np.ndarray,
    ) -> None:
        rows = np.column_stack([ids, weight, chunk.dense() * factors[:, None]])[weight > 0]
        answer["each"] = np.concatenate([answer.get("each", rows[:0]), rows])


def trainer_at(shard: Shard) -> Trainer:
    """The trainer of the run's network, which the simulated nodes of a process share."""
    settings, schema = shard.plan.settings, shard.plan.schema
    task = shard.population.task

    def make() -> Trainer:
        return Trainer(build_module(task, settings.model, schema), settings.device)

    key = task, settings.model, schema, settings.device
    return shard.cached("trainer", lambda: remember("trainer", key, make))


def cohort_of(shard: Shard, turns: schedule.Turns) -> tuple[Cohort, np.ndarray]:
    """The training to do, and each member's number of training rows."""
    clients = shard.trainers[turns.ids - shard.plan.first_trainer(shard.name)]
    bounds = shard.population.bounds[Split.TRAIN]
    starts = bounds[clients]
    sizes = bounds[clients + 1] - starts
    epochs = shard.plan.settings.client.epochs
    if epochs > 1:
        cut_short = np.ceil(turns.effort * (epochs - 1)).astype(np.int64)
        done = np.where(turns.effort < 1, cut_short, epochs)
        return Cohort(turns.ids, starts, sizes, done), sizes
    # Part of a single epoch is a stretch of the client's rows.
    done = np.ceil(turns.effort * sizes).astype(np.int64)
    skipped = uniform(mix(turns.effort.view(np.int64))) * (sizes - done + 1)
    return Cohort(turns.ids, starts + skipped.astype(np.int64), done, np.ones_like(done)), sizes


def _train(shard: Shard, weights: np.ndarray, cohort: Cohort, round_: int) -> Iterator[Chunk]:
    settings = shard.plan.settings
    flippers = schedule.attackers(shard.plan, cohort.ids, "flip")
    for flip in (False, True):
        members = np.flatnonzero((flippers == flip) & (cohort.sizes > 0))
        if not len(members):
            continue
        examples = shard.examples
        if flip:
            classes = len(shard.plan.schema.classes)
            examples = Examples(examples.inputs, (examples.labels + 1) % classes)
        chunks = trainer_at(shard).train(
            weights,
            examples,
            cohort[members],
            settings.client,
            seed=settings.seed,
            round=round_,
            mu=strategy_for(settings).proximal,
        )
        for chunk in chunks:
            yield members[chunk.members], chunk


def _attack_factors(plan: Plan, ids: np.ndarray) -> np.ndarray:
    """What each client multiplies its update by, which is 1 unless it attacks."""
    return np.where(schedule.attackers(plan, ids, "scale"), plan.settings.attack.scale, 1.0)
