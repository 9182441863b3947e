"""Scoring a learner's model on the nodes' validation or test rows."""

import time
from dataclasses import dataclass

import numpy as np

from fl_app.data.splits import Split
from fl_app.learners.learner import Learner, in_blocks, learner_class
from fl_app.learners.loss import on_grid
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Shapes
from fl_app.protocol.shard import Shard
from fl_app.randomness import mix, uniform
from fl_app.targets.metrics import FINE_BINS, Scores


@dataclass(frozen=True, eq=False)
class Evaluate(Query):
    """The `Scores` of a split, and the seconds that a node takes over it on average."""

    state: Arrays  # the learner's `model_keys`
    split: Split
    sample: float = 1.0  # the share of the split's rows to score
    bins: int = FINE_BINS
    weighted: bool = False  # whether rows count by `data.weight`; their scores cannot be packed

    accepts_quorum = True
    diagnostic = True

    def shapes(self, plan: Plan) -> Shapes:
        packed = self._packed(plan.schema.target.no_scores(self.bins))
        return {"scores": packed.shape, "seconds": ()}

    def compute(self, shard: Shard) -> Arrays:
        started = time.perf_counter()
        rows = shard.cached(("scored", self.split, self.sample), lambda: self._rows(shard))
        target = shard.plan.schema.target
        scores = target.no_scores(self.bins)
        all_weights = shard.population.rows.weights if self.weighted else None
        for some in in_blocks(rows, target.rows_at_once):
            logits = learner_at(shard).logits(self.state, shard, some)
            weights = None if all_weights is None else on_grid(all_weights[some])
            scores += target.score(logits, shard.examples.labels[some], self.bins, weights)
        seconds = (time.perf_counter() - started) / len(shard.plan.trainers)
        return {"scores": self._packed(scores), "seconds": np.array(seconds)}

    def _packed(self, scores: Scores) -> np.ndarray:
        return scores.vector if self.weighted else scores.packed()

    def _rows(self, shard: Shard) -> np.ndarray:
        rows = shard.rows(self.split)
        keys = shard.population.rows.keys[rows]
        return rows[uniform(mix(keys)) < self.sample]


def learner_at(shard: Shard) -> Learner:
    """The run's learner, on a node."""
    kind = learner_class(shard.plan.settings)
    return shard.cached("learner", lambda: kind(shard.plan, shard.population.task))
