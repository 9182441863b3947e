"""Who trains in a round, and how much: the same on every node, from the seed alone.

Stragglers are those of Li et al., Federated Optimization in Heterogeneous Networks (MLSys 2020).
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fl_app.federation.protocol import Plan
from fl_app.privacy.noise import poisson_sample
from fl_app.randomness import generator
from fl_app.settings import Settings


@dataclass(frozen=True)
class Turns:
    ids: np.ndarray  # ascending, counted across the federation
    effort: np.ndarray  # the share of its work that each one gets done, in (0, 1]


def turns(plan: Plan, node: str, round_: int) -> Turns:
    """The clients of one node whose updates count in this round."""
    settings, total = plan.settings, sum(plan.trainers.values())
    first, own = plan.first_trainer(node), plan.trainers[node]
    if plan.noise and not plan.noise.steps:
        ids = first + poisson_sample(own, plan.noise.rate)
        return Turns(ids, np.ones(len(ids)))

    wanted = cohort_size(settings, total)
    if settings.secure_sum:
        # Every node must add something, or the total would be the others' alone.
        rng = generator(settings.seed, "cohort", round_, first)
        ids = first + rng.choice(own, min(own, max(1, round(wanted * own / total))), replace=False)
    else:
        rng = generator(settings.seed, "cohort", round_)
        ids = rng.choice(total, wanted, replace=False)
    effort = np.ones(len(ids))
    if late := _portion(settings.stragglers, len(ids)):
        effort[:late] = (1 - rng.random(late)) * (settings.strategy.name == "fedprox")
    if gone := _portion(settings.dropouts, len(ids)):
        effort[rng.choice(len(ids), gone, replace=False)] = 0
    kept = np.flatnonzero((effort > 0) & (ids >= first) & (ids < first + own))
    kept = kept[np.argsort(ids[kept])]
    return Turns(ids[kept], effort[kept])


def cohort_size(settings: Settings, trainers: int) -> int:
    return min(settings.clients_per_round or trainers, trainers)


def answering(settings: Settings, trainers: int) -> int:
    """The fewest updates that a round can end with."""
    wanted = cohort_size(settings, trainers)
    return wanted - _portion(settings.stragglers, wanted) - _portion(settings.dropouts, wanted)


@lru_cache(maxsize=1)
def bad_clients(share: float, trainers: int, seed: int) -> np.ndarray:
    """A flag per client, the same in every round."""
    return generator(seed, "attack").permutation(trainers) < _portion(share, trainers)


def _portion(share: float, count: int) -> int:
    return int(share * count + 1e-9)
