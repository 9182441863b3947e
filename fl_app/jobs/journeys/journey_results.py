"""What a run on an event log finds out beside its model: the map, and quality by progress.

A path leads from one activity to the next. Its number is `source * classes + target`, by their
places among the classes. As a source, the place of `<end>` stands for a journey's start.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fl_app.data.splits import Split
from fl_app.inference.evaluation import Evaluation
from fl_app.jobs.journeys import durations
from fl_app.jobs.journeys.event_encoder import (
    DURATION,
    TIME_SUMS,
    Agreed,
    EventEncoder,
    current_classes,
)
from fl_app.jobs.journeys.event_inputs import HISTORY, POSITION, Vocabulary
from fl_app.jobs.journeys.event_log import END, START
from fl_app.jobs.journeys.journey_task import Journey
from fl_app.learners.learner import in_blocks
from fl_app.learners.node_evaluation import learner_at
from fl_app.privacy.accounting import Release
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Sensitivity, Shapes
from fl_app.protocol.shard import Shard
from fl_app.protocol.unit_norms import NORMS, choose_norm, count_norms
from fl_app.server.parties import Parties, SpentAttempt, Survey
from fl_app.server.rounds import Choice
from fl_app.server.run_hooks import Entries, RunHooks, Trained
from fl_app.targets.metrics import COARSE_BINS, Metrics
from fl_app.tasks.encoders.column_cells import places
from fl_app.tasks.task import Schema, build

STAGES = (1, 2, 3, 4, 5, 6, 8, 11, 16, 26, 51)  # the number of events at which each begins
_ROWS_AT_ONCE = 2**13

_PATHS = 300  # the most frequent are kept
# Of epsilon, if the map stood alone. Beside training it adds about 4% to the noise.
_MAP_SHARE = 0.25
_WAITS_NORM = 3.0  # under DP a long case's waits count for less, which a median can bear
_CLEAR_FOR_A_MEDIAN = 4  # times the count that stands out from the noise
_BY_STAGE = ("rows", "loss", "accuracy", "top3_accuracy", "auc")


@dataclass(frozen=True, eq=False)
class CountPathNorms(Query):
    """Under DP, `count_norms` of what the units would add to `CountPaths`."""

    reads_all_splits = True

    def shapes(self, plan: Plan) -> Shapes:
        return {"counts": NORMS.shape}

    def compute(self, shard: Shard) -> Arrays:
        return {"counts": count_norms(*_paths_taken(shard))}

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(1.0)


@dataclass(frozen=True, eq=False)
class CountPaths(Query):
    """How often each path is taken."""

    norm: float = 1.0  # under DP, the bound on what one unit adds

    reads_all_splits = True

    def shapes(self, plan: Plan) -> Shapes:
        return {"counts": (len(plan.schema.classes) ** 2,)}

    def compute(self, shard: Shard) -> Arrays:
        return {"counts": shard.protection.histogram(*_paths_taken(shard), self.norm)}

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(self.norm)


@dataclass(frozen=True, eq=False)
class CountWaits(Query):
    """A histogram of the waiting times on each of some paths."""

    paths: np.ndarray  # ascending numbers

    reads_all_splits = True

    def shapes(self, plan: Plan) -> Shapes:
        size = durations.CELLS if plan.protection.exact else durations.DOUBLINGS
        return {"counts": (len(self.paths), size)}

    def compute(self, shard: Shard) -> Arrays:
        numbers, units = _rows(shard)
        sources, targets = _ends(shard, numbers)
        paths, size = self.shapes(shard.plan)["counts"]
        path = places(self.paths, sources * len(shard.plan.schema.classes) + targets)
        wait = durations.cells_of(shard.population.rows.take(numbers)[DURATION], size)
        known = (path >= 0) & (wait >= 0)
        cells = (path * size + wait)[known]
        counts = shard.protection.histogram(cells, units[known], paths * size, _WAITS_NORM)
        return {"counts": counts.reshape(paths, size)}

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(_WAITS_NORM)


def _paths_taken(shard: Shard) -> tuple[np.ndarray, np.ndarray, int]:
    """Each step's path and its unit, and how many paths there can be."""
    numbers, units = _rows(shard)
    sources, targets = _ends(shard, numbers)
    classes = shard.plan.schema.classes
    first = shard.population.rows.take(numbers)[POSITION] == 0
    starts = classes.index(END) * len(classes) + sources
    cells = np.concatenate([sources * len(classes) + targets, starts[first]])
    known = np.concatenate([sources, sources[first]]) >= 0
    units = np.concatenate([units, units[first]])
    return cells[known], units[known], len(classes) ** 2


def _rows(shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    """The rows to count, and their protected units."""
    numbers = np.concatenate([shard.rows(split) for split in Split])
    return numbers, shard.units(numbers)


def _ends(shard: Shard, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The class of each row's own activity, or -1, and that of the next."""
    rows, schema = shard.population.rows.take(numbers), shard.plan.schema
    return current_classes(rows, schema), shard.population.task.targets(rows, schema)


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


class JourneyHooks(RunHooks):
    """The map before training, and the quality by progress after it."""

    task: Journey

    def survey(self, parties: Parties, schema: Schema) -> tuple[Entries | None, list[Release]]:
        """The map of a run that predicts the next step."""
        if self.task.predict != "next":
            return None, []
        parties.announce(parties.plan.but(agreed=schema))
        survey = Survey(parties, _MAP_SHARE, queries=3 if Agreed.of(schema).dated else 2)
        min_count = parties.plan.protection.min_count(parties.plan.settings.task.min_count)
        try:
            found = _map(survey, schema, max(1, min_count))
        except SpentAttempt:  # a map is not worth a second try's budget
            found = None
        return found, survey.spent

    def results(self, trained: Trained) -> Entries:
        """The `journey` entry and, for a duration, `test` with its errors."""
        task, choice = self.task, trained.choice
        stages, errors = _by_stage(trained.federation, task, choice) if trained.scored else ([], {})
        journey = {"predict": task.predict, "outcome": task.outcome, "by_progress": stages}
        results: Entries = {"journey": journey | {"map": trained.survey}}
        if errors:
            results["test"] = choice.test.metrics(choice.margin) | errors
        return results


def _path_norm(survey: Survey) -> float:
    """The bound within which nearly all units count in full."""
    if not survey.noise:
        return 1.0
    return choose_norm(survey.count(CountPathNorms()), survey.deviation()) or _WAITS_NORM


def _map(survey: Survey, schema: Schema, min_count: int) -> dict[str, Any]:
    classes, end = schema.classes, schema.classes.index(END)
    norm = _path_norm(survey)
    counts = survey.count(CountPaths(norm))
    counts = np.where(counts > survey.floor(norm), counts.round(), 0)
    paths = np.argsort(-counts, kind="stable")[:_PATHS]
    paths = np.sort(paths[counts[paths] >= min_count])
    waits = np.zeros((len(paths), 0))
    if len(paths) and Agreed.of(schema).dated:
        # Noise can make a count negative, but no fewer waits lie below a longer time.
        reached = np.maximum.accumulate(survey.count(CountWaits(paths)).cumsum(axis=1), axis=1)
        waits = np.diff(reached.clip(min=0), axis=1, prepend=0)

    described = []
    for path, histogram in zip(paths.tolist(), waits, strict=True):
        source, target = divmod(path, len(classes))
        clear = counts[path] > _CLEAR_FOR_A_MEDIAN * survey.floor(_WAITS_NORM)
        timed = clear and histogram.any() and end not in (source, target)
        described.append(
            {
                "from": START if source == end else classes[source],
                "to": classes[target],
                "count": int(counts[path]),
                "median_days": durations.median(histogram) if timed else None,
            }
        )
    table = counts.reshape(len(classes), -1)
    visits = dict(zip(classes, table.sum(axis=0).astype(int).tolist(), strict=True))
    visits[START] = int(table[end].sum())
    named = sorted({path[side] for path in described for side in ("from", "to")}, key=str)
    return {
        "noised": bool(survey.noise),
        "steps": int(counts.sum()),
        "activities": len(classes) - 1,
        "visits": {name: visits[str(name)] for name in named},
        "paths": sorted(described, key=lambda path: path["count"], reverse=True),
    }


def _by_stage(
    parties: Parties, task: Journey, choice: Choice
) -> tuple[list[dict[str, Any]], Metrics]:
    """The test metrics of each stage that has rows, and a duration's errors over all of them."""
    medians = []
    if task.predicts_time:
        counts = parties.total(CountDurations())["counts"]
        medians = [durations.median(own if own.any() else counts.sum(axis=0)) for own in counts]
    sums = parties.total(EvaluateByStage(choice.arrays, medians))

    def errors(times: np.ndarray, trivial: float) -> Metrics:
        metrics = task.own_metrics(times)
        return metrics | {"trivial_mae": float(trivial / times[0])} if metrics else {}

    stages = []
    for stage, first in enumerate(STAGES):
        scores = parties.plan.schema.target.scores_from(sums["scores"][stage])
        metrics = scores.metrics(choice.margin)
        if metrics:
            last = STAGES[stage + 1] - 1 if stage + 1 < len(STAGES) else None
            row = {"events": [first, last]} | {k: metrics[k] for k in _BY_STAGE if k in metrics}
            stages.append(row | errors(sums["times"][stage], sums["trivial_errors"][stage]))
    return stages, errors(sums["times"].sum(axis=0), sums["trivial_errors"].sum())
