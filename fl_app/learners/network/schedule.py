"""Who trains in a round, and how much: the same on every node, from the seed alone.

Stragglers are those of Li et al., Federated Optimization in Heterogeneous Networks (MLSys 2020).
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.learners.network.strategies import check_robust
from fl_app.privacy.noise import poisson_sample
from fl_app.protocol.messages import Plan
from fl_app.randomness import generator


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
    # Rounded at random, so that a share of a small cohort is right on average.
    if late := _portion(settings.stragglers, len(ids), rng.random()):
        effort[:late] = (1 - rng.random(late)) * (settings.strategy.name == "fedprox")
    if gone := _portion(settings.dropouts, len(ids), rng.random()):
        effort[rng.choice(len(ids), gone, replace=False)] = 0
    kept = np.flatnonzero((effort > 0) & (ids >= first) & (ids < first + own))
    kept = kept[np.argsort(ids[kept])]
    return Turns(ids[kept], effort[kept])


def cohort_size(settings: Settings, trainers: int) -> int:
    return min(settings.clients_per_round or trainers, trainers)


def answering(settings: Settings, trainers: int) -> int:
    """The fewest updates that a round can end with."""
    wanted = cohort_size(settings, trainers)
    lost = settings.dropouts, settings.stragglers * (settings.strategy.name != "fedprox")
    return max(0, wanted - sum(math.ceil(share * wanted - 1e-9) for share in lost))


def check(settings: Settings, trainers: int) -> None:
    """Refuse what cannot work, or would do nothing, with this many clients."""
    strategy, share = settings.strategy, settings.attack.share
    if share and not _portion(share, trainers):
        raise UserError(
            f"attack.share={share} of {trainers} clients is nobody; raise it, or use more clients."
        )
    if settings.stragglers == 1 and strategy.name != "fedprox":
        raise UserError(
            f"strategy={strategy.name} drops stragglers' work, so stragglers=1 trains nothing; "
            "lower it, or choose strategy=fedprox."
        )
    if strategy.robust:
        for updates in range(answering(settings, trainers), cohort_size(settings, trainers) + 1):
            check_robust(strategy, updates)


@lru_cache(maxsize=1)
def bad_clients(share: float, trainers: int, seed: int) -> np.ndarray:
    """A flag per client, the same in every round."""
    return generator(seed, "attack").permutation(trainers) < _portion(share, trainers)


def _portion(share: float, count: int, nudge: float = 0.0) -> int:
    return int(round(share * count, 9) + nudge)
