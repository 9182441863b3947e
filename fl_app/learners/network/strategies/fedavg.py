"""FedAvg and FedProx, from the cohort to the weighted mean.

A round starts from the server's weights w:

1. A cohort of clients is drawn (`draw_cohort`).
2. Each client k takes gradient steps on its own n_k rows, from w to its own weights w_k.
3. Each node adds up n_k * (w_k - w) and n_k over the clients that it hosts (`TrainCohort`).
4. The server divides the two totals (`weighted_mean`), and adds this mean update to w.

FedProx changes two things: what a client minimises in step 2, and whether a straggler's unfinished
work counts. The other strategies go through the same round, and override hooks of `Strategy`.
"""

from dataclasses import dataclass

import numpy as np

from fl_app.learners.network.local_training import TrainingQuery, strategy_at
from fl_app.learners.network.schedule import Turns, cohort_size, portion
from fl_app.learners.network.strategies.base import Strategy
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Sum
from fl_app.protocol.shard import Shard
from fl_app.randomness import generator


class FedAvg(Strategy):
    """McMahan et al., Communication-Efficient Learning of Deep Networks (AISTATS 2017).

    It is the round below with no hook overridden: a client minimises its own loss, a straggler is
    dropped, and the server's step is the mean update itself.

    >>> fl_app.train("strategy=fedavg", "clients_per_round=10", "client.epochs=5")
    """


@dataclass
class FedProx(FedAvg):
    """Li et al., Federated Optimization in Heterogeneous Networks (MLSys 2020).

    A client minimises its loss plus mu / 2 * |w_k - w|^2, so each of its gradients gains
    mu * (w_k - w). That keeps it near w, and makes even unfinished work safe to average.

    >>> fl_app.train("strategy=fedprox", "strategy.mu=0.1", "stragglers=0.5")
    """

    mu: float

    keeps_partial_work = True

    def proximal(self, broadcast: Arrays) -> float:
        return self.mu


def draw_cohort(plan: Plan, node: str, round: int, strategy: Strategy) -> Turns:
    """Step 1: the clients of one node whose updates count in a round.

    Every node draws from the same seed, so the server need not send the cohort.
    """
    settings = plan.settings
    everywhere = sum(plan.trainers.values())
    first = plan.first_trainer(node)
    here = plan.trainers[node]
    size = cohort_size(settings, everywhere)
    if plan.protection.masked:
        # Every node must add something, or the secure sum's total would be the others' alone.
        count = min(here, max(1, int(np.rint(size * here / everywhere))))
        rng = generator(settings.seed, "cohort", round, first)
        ids = first + rng.choice(here, count, replace=False)
    else:
        rng = generator(settings.seed, "cohort", round)
        ids = rng.choice(everywhere, size, replace=False)

    # A simulation can rehearse clients that finish only a share of their work, or none of it.
    effort = np.ones(len(ids))
    stragglers = portion(settings.stragglers, len(ids), nudge=rng.random())
    if stragglers:
        partial_work = 1 - rng.random(stragglers)
        effort[:stragglers] = partial_work if strategy.keeps_partial_work else 0
    dropouts = portion(settings.dropouts, len(ids), nudge=rng.random())
    if dropouts:
        effort[rng.choice(len(ids), dropouts, replace=False)] = 0

    is_here = (ids >= first) & (ids < first + here)
    kept = np.flatnonzero(is_here & (effort > 0))
    kept = kept[np.argsort(ids[kept])]
    return Turns(ids[kept], effort[kept])


@dataclass(frozen=True, eq=False)
class TrainCohort(TrainingQuery):
    """Steps 2 and 3, at a node. Its `update` is the sum of n_k * (w_k - w), and `weight` of n_k."""

    def compute(self, shard: Shard) -> Arrays:
        cohort = draw_cohort(shard.plan, shard.name, self.round, strategy_at(shard))
        totals = self.empty_answer(shard)
        with self.local_round(shard) as local:
            # Many clients train at once. plain.py shows the same steps for one client, in PyTorch.
            for clients in local.train(self.weights, cohort):
                totals["update"] += clients.sum_of_updates(times=clients.rows)
                totals["weight"] += clients.rows.sum()
                clients.add_statistics_to(totals)
        return totals


def weighted_mean(ask: Sum, query: TrainCohort) -> Arrays:
    """Step 4, at the server: the totals over all nodes, with the mean as their (size,) `update`."""
    totals = ask(query)
    if totals["weight"] <= 0:  # no update counts, and the weights stay as they are
        return totals
    return totals | {"update": totals["update"] / totals["weight"]}
