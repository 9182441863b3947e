"""Scoring a learner's model in a fraud team's terms."""

from dataclasses import dataclass

import numpy as np

from fl_app.jobs.payments.alert_metrics import SHAPES, alert_sums
from fl_app.learners.evaluation import learner_at
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Shapes
from fl_app.protocol.shard import Shard


@dataclass(frozen=True, eq=False)
class CountAlerts(Query):
    """The `alert_sums` of the test rows."""

    state: Arrays  # the learner's `model_keys`
    margin: float

    accepts_quorum = True
    diagnostic = True

    def shapes(self, plan: Plan) -> Shapes:
        return SHAPES

    def compute(self, shard: Shard) -> Arrays:
        def score(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return learner_at(shard).logits(self.state, shard, rows), shard.examples.labels[rows]

        budget = shard.plan.settings.threshold
        return alert_sums(shard.population, shard.clients, score, self.margin, budget)
