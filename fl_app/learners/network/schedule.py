"""How much each client of a round trains, and which of them attack.

All of it follows from the seed, and so is the same on every node. Stragglers are those of Li et
al., Federated Optimization in Heterogeneous Networks (MLSys 2020).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.learners.network.cohort import Cohort
from fl_app.learners.network.strategies import strategy_for
from fl_app.protocol.messages import Plan
from fl_app.protocol.shard import Shard
from fl_app.randomness import generator, mix, uniform


@dataclass(frozen=True)
class Turns:
    """The clients of one node that train in a round."""

    ids: np.ndarray  # ascending, counted across the federation
    effort: np.ndarray  # the share of its work that each one gets done, in (0, 1]

    def one_by_one(self) -> Iterator["Turns"]:
        """Each client's turn alone."""
        for place in range(len(self.ids)):
            yield Turns(self.ids[place : place + 1], self.effort[place : place + 1])


def cohort_of(shard: Shard, turns: Turns) -> tuple[Cohort, np.ndarray]:
    """The training to do, and (C,) each member's number of training rows."""
    places = turns.ids - shard.plan.first_trainer(shard.name)
    # Since its greeting, a site may have lost clients whose rows are all of no agreed class.
    there = places < len(shard.trainers)
    turns = Turns(turns.ids[there], turns.effort[there])
    clients = shard.trainers[places[there]]
    bounds = shard.population.bounds[Split.TRAIN]
    starts = bounds[clients]
    sizes = bounds[clients + 1] - starts
    client = shard.plan.settings.client
    cohort = _work_done(turns, starts, sizes, client.epochs)
    if client.steps_per_epoch:
        steps = np.ceil(turns.effort * client.epochs * client.steps_per_epoch)
        cohort = cohort.stopping_after(steps, client.batch_size)
    return cohort, sizes


def _work_done(turns: Turns, starts: np.ndarray, sizes: np.ndarray, epochs: int) -> Cohort:
    """The clients with their epochs, of which a straggler finishes only a part."""
    if epochs > 1:
        cut_short = np.ceil(turns.effort * (epochs - 1)).astype(np.int64)
        done = np.where(turns.effort < 1, cut_short, epochs)
        return Cohort(turns.ids, starts, sizes, done)
    # Part of a single epoch is a stretch of the client's rows, which starts at a random place.
    done = np.ceil(turns.effort * sizes).astype(np.int64)
    skipped = uniform(mix(turns.effort.view(np.int64))) * (sizes - done + 1)
    return Cohort(turns.ids, starts + skipped.astype(np.int64), done, np.ones_like(done))


def cohort_size(settings: Settings, trainers: int) -> int:
    """How many clients are asked to train in a round."""
    return min(settings.clients_per_round or trainers, trainers)


def _fewest_updates(settings: Settings, trainers: int) -> int:
    """The fewest updates that a round can end with."""
    wanted = cohort_size(settings, trainers)
    dropped = 0.0 if strategy_for(settings).keeps_partial_work else settings.stragglers
    lost = settings.dropouts, dropped
    return max(0, wanted - sum(math.ceil(share * wanted - 1e-9) for share in lost))


def check(settings: Settings, trainers: int) -> None:
    """Refuse what cannot work, or would do nothing, with this many clients."""
    strategy = strategy_for(settings)
    share = settings.attack.share
    if share and not portion(share, trainers):
        raise UserError(
            f"attack.share={share} of {trainers} clients is nobody; raise it, or use more clients."
        )
    for updates in range(_fewest_updates(settings, trainers), cohort_size(settings, trainers) + 1):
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
    return generator(seed, "attack").permutation(trainers) < portion(share, trainers)


def portion(share: float, count: int, nudge: float = 0.0) -> int:
    """That share of a count, rounded down.

    A uniform `nudge` below 1 rounds it at random, so that it is right on average in a small cohort.
    """
    return int(round(share * count, 9) + nudge)
