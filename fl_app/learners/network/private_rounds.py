"""A network's rounds under DP, with queries that bound what each protected unit adds.

Abadi et al., Deep Learning with Differential Privacy (CCS 2016); McMahan et al., Learning
Differentially Private Recurrent Language Models (ICLR 2018).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.learners.learner import Sampling
from fl_app.learners.network import schedule
from fl_app.learners.network.arrays import limited_threads
from fl_app.learners.network.cohort import Cohort
from fl_app.learners.network.local_training import NetworkQuery
from fl_app.learners.network.network_learner import NetworkLearner
from fl_app.learners.network.optimizers import FlatOptimizer, with_scheduled_rate
from fl_app.learners.network.strategies import Aggregate, Round, strategy_for
from fl_app.learners.network.updates import Updates
from fl_app.learners.noised_descent import COUNT_SHARE, counted_norm, taper
from fl_app.privacy.noise import clip_factors, poisson_sample, secret_seed
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, RoundSum, Sensitivity, Shapes
from fl_app.protocol.shard import Shard


@dataclass(frozen=True, eq=False)
class ClippedGradients(NetworkQuery):
    """One step of DP-SGD: the `gradient` over a secret sample of units, and their `count`.

    Each unit adds `COUNT_SHARE` times dp.clip to the count.
    """

    rate: float

    def shapes(self, plan: Plan) -> Shapes:
        return {"gradient": self.weights.shape, "count": ()}

    def compute(self, shard: Shard) -> Arrays:
        clip = shard.protection.clip
        bounds = shard.cached("unit bounds", lambda: _unit_bounds(shard))
        units = poisson_sample(len(bounds) - 1, self.rate)
        starts = bounds[units]
        batch = Cohort(units, starts, bounds[units + 1] - starts, np.ones_like(units))
        loss = shard.plan.settings.client.loss
        chunks = self.trainer(shard).gradients(
            self.weights, shard.examples, batch, seed=secret_seed(), round=0, loss=loss
        )
        return {
            "gradient": clipped_sum(chunks, clip, len(self.weights)),
            "count": np.array(len(units) * COUNT_SHARE * clip),
        }

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(counted_norm(plan.protection.clip), self.rate)


@dataclass(frozen=True, eq=False)
class ClippedUpdates(NetworkQuery):
    """The sum of the clipped `update` of a secret sample of clients."""

    rate: float
    round: int = 1
    mu: float = 0.0  # of the proximal term

    def shapes(self, plan: Plan) -> Shapes:
        return {"update": self.weights.shape}

    def compute(self, shard: Shard) -> Arrays:
        settings = shard.plan.settings
        sampled = poisson_sample(len(shard.trainers), self.rate)
        ids = shard.plan.first_trainer(shard.name) + sampled
        cohort, sizes = schedule.cohort_of(shard, schedule.Turns(ids, np.ones(len(ids))))
        chunks = self.trainer(shard).train(
            self.weights,
            shard.examples,
            cohort[np.flatnonzero(sizes)],
            with_scheduled_rate(settings.client, self.round, settings.rounds),
            seed=secret_seed(),
            round=0,
            mu=self.mu,
        )
        return {"update": clipped_sum(chunks, shard.protection.clip, len(self.weights))}

    def sensitivity(self, plan: Plan) -> Sensitivity | None:
        if plan.protection.within_clients:
            return None  # one row can reverse a client's whole update
        return Sensitivity(plan.protection.clip, self.rate)


class _PrivateNetworkLearner(NetworkLearner):
    """The strategy steps along a noised update, and no training loss is sent."""

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        strategy = strategy_for(settings)
        if strategy.sequential or not strategy.summable or strategy.has_client_half:
            raise UserError(
                f"The privacy accounting does not cover strategy={settings.strategy.name}; "
                "choose fedavg, or dp=none."
            )

    def start(self, init: nn.Module | None) -> Arrays:
        network = self._untrained if init is None else init
        if any(isinstance(module, _BatchNorm) for module in network.modules()):
            raise UserError("BatchNorm mixes rows, which voids dp; use LayerNorm or GroupNorm.")
        return super().start(init)

    def progress(self, state: Arrays) -> dict[str, float | None]:
        return {}

    def _applied(self, round: Round, change: np.ndarray) -> np.ndarray:
        change *= taper(round.number, self.settings.rounds)
        change[round.layout.trainable :] = 0  # only noise
        return change


class DpSgdLearner(_PrivateNetworkLearner):
    """DP-SGD over the whole federation, with one exchange for each step.

    The state's `counted` holds the noised number of sampled units and the number of steps so far.
    """

    def sampling(self) -> Sampling:
        rate = self.settings.dp.sample_rate
        return Sampling(math.ceil(self.settings.client.epochs / rate - 1e-6), rate)

    def _collect(
        self, round: Round, broadcast: Arrays, ask: RoundSum, state: Arrays
    ) -> tuple[Aggregate, Arrays]:
        steps, rate = self.sampling()
        mu = self.strategy.proximal(broadcast)
        counted = state.get("counted", np.zeros(2))
        trainable = round.layout.trainable
        current = round.weights.copy()
        client = with_scheduled_rate(self.settings.client, round.number, self.settings.rounds)
        optimizer = FlatOptimizer(current[:trainable], client)
        count_scale = COUNT_SHARE * self.protection.clip
        for _ in range(steps):
            query = ClippedGradients(current.copy(), rate, frozen=round.layout.frozen_fingerprint)
            answer = ask(query)
            counted = counted + np.array([answer["count"] / count_scale, 1])
            units, steps_so_far = counted
            # A batch size that the noise could have faked would make the step far too large.
            count_noise = self.plan.deviation(query.sensitivity(self.plan).norm) / count_scale
            batch_size = max(units / steps_so_far, count_noise / math.sqrt(steps_so_far))
            gradient = answer["gradient"] / batch_size
            gradient += mu * (current - round.weights)
            with limited_threads():
                optimizer.step(gradient[:trainable].astype(np.float32))
        return Aggregate(current - round.weights), {"counted": counted}


class DpFedAvgLearner(_PrivateNetworkLearner):
    """The mean of the clipped updates of a secret sample of clients."""

    def sampling(self) -> Sampling:
        # A node's timing shows whether its only client was sampled, so then every client trains.
        if min(self.plan.trainers.values()) == 1:
            return Sampling()
        return Sampling(1, schedule.cohort_size(self.settings, self._trainers) / self._trainers)

    def _collect(
        self, round: Round, broadcast: Arrays, ask: RoundSum, state: Arrays
    ) -> tuple[Aggregate, Arrays]:
        rate = self.sampling().rate
        mu = self.strategy.proximal(broadcast)
        frozen = round.layout.frozen_fingerprint
        total = ask(ClippedUpdates(round.weights, rate, round.number, mu, frozen=frozen))["update"]
        update = total / (rate * self._trainers)
        return Aggregate(update.astype(np.float32)), {}


def clipped_sum(chunks: Iterable[Updates], clip: float, size: int) -> np.ndarray:
    """(size,) the sum of the vectors, each shortened to at most `clip`."""
    total = np.zeros(size)
    for chunk in chunks:
        chunk = chunk.spelled_out()
        factors = clip_factors(chunk.norms(exact=True), clip)
        factors[factors < np.finfo(np.float32).tiny] = 0  # float32 could round them up a lot
        total += chunk.weighted_sum(factors)
    return total


def _unit_bounds(shard: Shard) -> np.ndarray:
    """(units + 1,) unit i owns the training rows from bounds[i] up to bounds[i + 1]."""
    rows = shard.rows(Split.TRAIN)
    if not len(rows):
        return np.zeros(1, np.int64)
    starts_unit = np.diff(shard.units(rows), prepend=-1) != 0
    return np.append(rows[starts_unit], rows[-1] + 1)
