"""The ranking metrics within sites.

Over all rows, a model that only tells a site of many positives from one of few ranks well. Yet no
site could use it.
"""

from dataclasses import dataclass

import numpy as np

from fl_app.data.splits import Split
from fl_app.learners.learner import in_blocks
from fl_app.learners.node_evaluation import learner_at
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Shapes
from fl_app.protocol.shard import Shard
from fl_app.server.federation import Federation
from fl_app.targets.metrics import Metrics

_SUMS = ("auc", "average_precision", "trivial_average_precision", "positives")


@dataclass(frozen=True, eq=False)
class RankWithinSites(Query):
    """`ranking_sums` of the test rows. In a simulation each client stands for a site."""

    state: Arrays  # the learner's `model_keys`

    accepts_quorum = True
    diagnostic = True

    def shapes(self, plan: Plan) -> Shapes:
        return {"sums": (len(_SUMS),)}

    def compute(self, shard: Shard) -> Arrays:
        rows, population = shard.rows(Split.TEST), shard.population
        if not len(rows) or population.cases_are_clients:
            return {"sums": np.zeros(len(_SUMS))}
        blocks = in_blocks(rows, shard.plan.schema.target.rows_at_once)
        logits = np.vstack([learner_at(shard).logits(self.state, shard, some) for some in blocks])
        sites = np.zeros(len(rows), np.int64) if shard.plan.peers else population.owners(rows)
        weights = population.weights(rows)
        margins = np.nan_to_num(logits[:, 1] - logits[:, 0])
        return {"sums": ranking_sums(margins, shard.examples.labels[rows], sites, weights)}


def within_sites(federation: Federation, model: Arrays) -> Metrics | None:
    """The means over the sites, by their positives. None without several sites and two classes."""
    plan = federation.plan
    if len(plan.schema.classes) != 2 or sum(plan.trainers.values()) < 2:
        return None
    *sums, positives = federation.total(RankWithinSites(model))["sums"].tolist()
    if positives < 1e-6:
        return None
    return {name: total / positives for name, total in zip(_SUMS, sums, strict=False)}


def ranking_sums(
    margins: np.ndarray, labels: np.ndarray, sites: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Over the sites with both classes: each one's metrics times its positives, and those.

    All arguments are (N,). The metrics are AUC, average precision and the share of positives.
    """
    order = np.lexsort((-margins, sites))
    margins, sites = margins[order], sites[order]
    by_class = weights[order] * np.stack([labels[order] == 0, labels[order] == 1])
    # Rows of one site with equal margins form one step of its curve.
    steps = np.flatnonzero(np.append(True, (np.diff(margins) != 0) | (np.diff(sites) != 0)))
    by_class = np.add.reduceat(by_class, steps, axis=1)
    _, firsts, site = np.unique(sites[steps], return_index=True, return_inverse=True)
    reached = by_class.cumsum(axis=1)
    reached -= (reached - by_class)[:, firsts][:, site]
    totals = np.add.reduceat(by_class, firsts, axis=1)[:, site]

    counted = (totals > 0).all(axis=0) & (by_class[1] > 0)
    negatives, positives = by_class[:, counted]
    false, true = reached[:, counted]
    all_negatives, all_positives = totals[:, counted]
    outranked = 1 - (false - negatives / 2) / all_negatives
    shares = all_positives / (all_negatives + all_positives)
    return np.stack([outranked, true / (true + false), shares, np.ones(len(shares))]) @ positives
