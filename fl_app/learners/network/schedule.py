"""Who trains in a round, and how much: the same on every node, from the seed alone.

Stragglers are those of Li et al., Federated Optimization in Heterogeneous Networks (MLSys 2020).
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.learners.network.strategies import strategy_for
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
        effort[:late] = (1 - rng.random(late)) * strategy_for(settings).keeps_partial_work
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
    dropped = 0.0 if strategy_for(settings).keeps_partial_work else settings.stragglers
    lost = settings.dropouts, dropped
    return max(0, wanted - sum(math.ceil(share * wanted - 1e-9) for share in lost))


def check(settings: Settings, trainers: int) -> None:
    """Refuse what cannot work, or would do nothing, with this many clients."""
    strategy, share = strategy_for(settings), settings.attack.share
    if share and not _portion(share, trainers):
        raise UserError(
            f"attack.share={share} of {trainers} clients is nobody; raise it, or use more clients."
        )
    if settings.stragglers == 1 and not strategy.keeps_partial_work:
        raise UserError(
            f"strategy={settings.strategy.name} drops stragglers' work, so stragglers=1 trains "
            "nothing; lower it, or choose strategy=fedprox."
        )
    if not strategy.summable:
        for updates in range(answering(settings, trainers), cohort_size(settings, trainers) + 1):
            strategy.check(updates)


def attackers(plan: Plan, ids: np.ndarray, kind: str) -> np.ndarray:
    """For each of these clients, whether it makes this kind of attack."""
    attack = plan.settings.attack
    if attack.kind != kind or not attack.share:
        return np.zeros(len(ids), bool)
    return bad_clients(attack.share, sum(plan.trainers.values()), plan.settings.seed)[ids]


@lru_cache(maxsize=1)
def bad_clients(share: float, trainers: int, seed: int) -> np.ndarray:
    """A flag per client, the same in every round."""
    return generator(seed, "attack").permutation(trainers) < _portion(share, trainers)


def _portion(share: float, count: int, nudge: float = 0.0) -> int:
    return int(round(share * count, 9) + nudge)
