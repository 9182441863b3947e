"""Testing a journey's model by how far each case has come."""

from dataclasses import dataclass

import numpy as np

from fl_app.data.splits import Split
from fl_app.inference.evaluation import Evaluation
from fl_app.jobs.journeys import durations
from fl_app.jobs.journeys.event_encoder import DURATION, TIME_SUMS, EventEncoder
from fl_app.jobs.journeys.event_inputs import HISTORY, POSITION, Vocabulary
from fl_app.learners.evaluation import learner_at
from fl_app.learners.learner import in_blocks
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Shapes
from fl_app.protocol.shard import Shard
from fl_app.targets.metrics import COARSE_BINS
from fl_app.tasks.task import build

STAGES = (1, 2, 3, 4, 5, 6, 8, 11, 16, 26, 51)  # the number of events at which each begins
_ROWS_AT_ONCE = 2**13


@dataclass(frozen=True, eq=False)
class CountDurations(Query):
    """The training rows' durations by the current activity; the last row is for unknown ones."""

    accepts_quorum = True
    diagnostic = True

    def shapes(self, plan: Plan) -> Shapes:
        return {"counts": (len(_vocabulary(plan)) + 1, durations.CELLS)}

    def compute(self, shard: Shard) -> Arrays:
        rows = shard.population.rows.take(shard.rows(Split.TRAIN))
        counts = np.zeros(self.shapes(shard.plan)["counts"])
        activities = _vocabulary(shard.plan).numbers(rows[HISTORY][:, 0])
        np.add.at(counts, (activities, durations.cells_of(rows[DURATION])), 1)
        return {"counts": counts}


@dataclass(frozen=True, eq=False)
class EvaluateByStage(Query):
    """For each stage, the test rows' `Scores` and, for a duration, the errors in days."""

    state: Arrays  # the learner's `model_keys`
    medians: list[float]  # the trivial guess for each row of `CountDurations`, if there is one

    accepts_quorum = True
    diagnostic = True

    def shapes(self, plan: Plan) -> Shapes:
        return {
            "scores": (len(STAGES), len(plan.schema.target.no_scores(COARSE_BINS).vector)),
            "times": (len(STAGES), TIME_SUMS),
            "trivial_errors": (len(STAGES),),
        }

    def compute(self, shard: Shard) -> Arrays:
        sums = {name: np.zeros(shape) for name, shape in self.shapes(shard.plan).items()}
        numbers = shard.rows(Split.TEST)
        positions = shard.population.rows.take(numbers)[POSITION]
        stages = np.searchsorted(STAGES, positions + 1, side="right") - 1
        for stage in range(len(STAGES)):
            for block in in_blocks(numbers[stages == stage], _ROWS_AT_ONCE):
                for name, part in self._sums(shard, block).items():
                    sums[name][stage] += part
        return sums

    def _sums(self, shard: Shard, numbers: np.ndarray) -> Arrays:
        logits = learner_at(shard).logits(self.state, shard, numbers)
        rows = shard.population.rows.take(numbers)
        found = Evaluation.of(shard.population.task, shard.plan.schema, rows, logits, COARSE_BINS)
        sums = {"scores": found.scores.vector}
        if self.medians:
            guesses = np.take(self.medians, _vocabulary(shard.plan).numbers(rows[HISTORY][:, 0]))
            sums["times"] = found.own_sums
            sums["trivial_errors"] = np.abs(guesses - rows[DURATION]).sum()
        return sums


def _vocabulary(plan: Plan) -> Vocabulary:
    task: EventEncoder = build(plan.settings.task)
    return task.vocabulary(plan.schema)
