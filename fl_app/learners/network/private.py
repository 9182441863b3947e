"""A network's queries under DP, which bound what each protected unit adds.

Abadi et al., Deep Learning with Differential Privacy (CCS 2016); McMahan et al., Learning
Differentially Private Recurrent Language Models (ICLR 2018).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fl_app.data.splits import Split
from fl_app.learners.network import schedule
from fl_app.learners.network.cohort import Cohort
from fl_app.learners.network.local_training import cohort_of, trainer_at
from fl_app.learners.network.strategies import strategy_for
from fl_app.learners.network.trainer import Updates
from fl_app.privacy.clipping import clip_factors
from fl_app.privacy.noise import poisson_sample, secret_seed
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Sensitivity, Shapes
from fl_app.protocol.shard import Shard

# What a unit adds to the count of units, as a share of dp.clip. It costs 0.5% more noise.
COUNT_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class ClippedGradients(Query):
    """One step of DP-SGD: the `gradient` over a secret sample of units, and their `count`.

    Each unit adds `COUNT_SHARE` times dp.clip to the count.
    """

    weights: np.ndarray
    rate: float

    def shapes(self, plan: Plan) -> Shapes:
        return {"gradient": self.weights.shape, "count": ()}

    def compute(self, shard: Shard) -> Arrays:
        clip = shard.plan.settings.dp.clip
        bounds = shard.cached("unit bounds", lambda: _unit_bounds(shard))
        units = poisson_sample(len(bounds) - 1, self.rate)
        starts = bounds[units]
        batch = Cohort(units, starts, bounds[units + 1] - starts, np.ones_like(units))
        chunks = trainer_at(shard).gradients(
            self.weights, shard.examples, batch, seed=secret_seed(), round=0
        )
        return {
            "gradient": clipped_sum(chunks, clip, len(self.weights)),
            "count": np.array(len(units) * COUNT_SHARE * clip),
        }

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(plan.settings.dp.clip * math.hypot(1, COUNT_SHARE), self.rate)


@dataclass(frozen=True, eq=False)
class ClippedUpdates(Query):
    """The sum of the clipped `update` of a secret sample of clients."""

    weights: np.ndarray
    rate: float

    def shapes(self, plan: Plan) -> Shapes:
        return {"update": self.weights.shape}

    def compute(self, shard: Shard) -> Arrays:
        settings = shard.plan.settings
        sampled = poisson_sample(len(shard.trainers), self.rate)
        ids = shard.plan.first_trainer(shard.name) + sampled
        cohort, sizes = cohort_of(shard, schedule.Turns(ids, np.ones(len(ids))))
        chunks = trainer_at(shard).train(
            self.weights,
            shard.examples,
            cohort[np.flatnonzero(sizes)],
            settings.client,
            seed=secret_seed(),
            round=0,
            mu=strategy_for(settings).proximal,
        )
        return {"update": clipped_sum(chunks, settings.dp.clip, len(self.weights))}

    def sensitivity(self, plan: Plan) -> Sensitivity | None:
        if plan.settings.dp.name != "client":
            return None  # one row can turn a client's whole update round
        return Sensitivity(plan.settings.dp.clip, self.rate)


def clipped_sum(chunks: Iterable[Updates], clip: float, size: int) -> np.ndarray:
    """(size,) the sum of the vectors, each shortened to at most `clip`."""
    total = np.zeros(size)
    for chunk in chunks:
        total += chunk.weighted_sum(clip_factors(chunk.norms(), clip))
    return total


def _unit_bounds(shard: Shard) -> np.ndarray:
    """(units + 1,) unit i owns the training rows from bounds[i] up to bounds[i + 1]."""
    rows = shard.rows(Split.TRAIN)
    if not len(rows):
        return np.zeros(1, np.int64)
    starts_unit = np.diff(shard.units(rows), prepend=-1) != 0
    return np.append(rows[starts_unit], rows[-1] + 1)
