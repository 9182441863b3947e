"""What a run on an event log finds out beside its model: the map, and quality by progress."""

from typing import Any

import numpy as np

from fl_app.jobs.journeys import durations
from fl_app.jobs.journeys.event_encoder import Agreed
from fl_app.jobs.journeys.event_log import END, START
from fl_app.jobs.journeys.journey_task import Journey
from fl_app.jobs.journeys.paths import NORM, CountPaths, CountWaits
from fl_app.jobs.journeys.stages import STAGES, CountDurations, EvaluateByStage
from fl_app.privacy.accounting import Release
from fl_app.protocol.query import Query
from fl_app.server.parties import Parties, SpentAttempt
from fl_app.server.rounds import Choice
from fl_app.server.run_hooks import Entries, RunHooks, Trained
from fl_app.targets.metrics import Metrics
from fl_app.tasks.task import Schema

_PATHS = 300  # the most frequent are kept
# Of epsilon, if the map stood alone. Beside training it adds about 2% to the noise.
_MAP_SHARE = 0.2
_CLEAR_FOR_A_MEDIAN = 4  # times the count that stands out from the noise
_BY_STAGE = ("rows", "loss", "accuracy", "top3_accuracy", "auc")


class JourneyHooks(RunHooks):
    """The map before training, and the quality by progress after it."""

    task: Journey

    def survey(self, parties: Parties, schema: Schema) -> tuple[Entries | None, list[Release]]:
        """The map of a run that predicts the next step."""
        if self.task.predict != "next":
            return None, []
        counter = _Counter(parties, schema, queries=2 if Agreed.of(schema).dated else 1)
        min_count = parties.plan.protection.min_count(parties.plan.settings.task.min_count)
        try:
            found = _map(counter, schema, max(1, min_count))
        except SpentAttempt:  # a map is not worth a second try's budget
            found = None
        return found, [Release(counter.noise, times=counter.asked)] if counter.noise else []

    def results(self, trained: Trained) -> Entries:
        """The `journey` entry and, for a duration, `test` with its errors."""
        task, choice = self.task, trained.choice
        stages, errors = _by_stage(trained.federation, task, choice) if trained.scored else ([], {})
        journey = {"predict": task.predict, "outcome": task.outcome, "by_progress": stages}
        results: Entries = {"journey": journey | {"map": trained.survey}}
        if errors:
            results["test"] = choice.test.metrics(choice.margin) | errors
        return results


class _Counter:
    """Asks for the map's counts, under DP with their own noise."""

    def __init__(self, parties: Parties, schema: Schema, queries: int) -> None:
        protection = parties.plan.protection
        self.asked = 0
        self.noise = protection.multiplier(_MAP_SHARE, queries)
        parties.announce(parties.plan.but(agreed=schema, noise=self.noise))
        self._parties = parties
        self.floor = protection.floor(parties.plan.deviation(NORM))

    def count(self, query: Query) -> np.ndarray:
        """The summed counts."""
        self.asked += 1
        return self._parties.ask([query])[0]["counts"]


def _map(counter: _Counter, schema: Schema, min_count: int) -> dict[str, Any]:
    classes, end = schema.classes, schema.classes.index(END)
    counts = counter.count(CountPaths())
    counts = np.where(counts > counter.floor, counts.round(), 0)  # noise could have made the others
    paths = np.argsort(-counts, kind="stable")[:_PATHS]
    paths = np.sort(paths[counts[paths] >= min_count])
    waits = np.zeros((len(paths), 0))
    if len(paths) and Agreed.of(schema).dated:
        # Noise can make a count negative, but no fewer waits lie below a longer time.
        reached = np.maximum.accumulate(counter.count(CountWaits(paths)).cumsum(axis=1), axis=1)
        waits = np.diff(reached.clip(min=0), axis=1, prepend=0)

    described = []
    for path, histogram in zip(paths.tolist(), waits, strict=True):
        source, target = divmod(path, len(classes))
        clear = counts[path] > _CLEAR_FOR_A_MEDIAN * counter.floor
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
        "noised": bool(counter.noise),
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
        counts = parties.ask([CountDurations()])[0]["counts"]
        medians = [durations.median(own if own.any() else counts.sum(axis=0)) for own in counts]
    (sums,) = parties.ask([EvaluateByStage(choice.arrays, medians)])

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
