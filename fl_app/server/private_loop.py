"""The round loop under DP, where nothing exact may shape the model and nothing is asked twice."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fl_app.learners.noised_errors import NoisedErrors, error_intervals, read_errors
from fl_app.learners.noised_evaluation import WITHIN_SCALE, CountScoreNorms, NoisedEvaluate
from fl_app.log import log
from fl_app.protocol.query import Arrays, Query
from fl_app.protocol.unit_norms import choose_norm
from fl_app.server.parties import SpentAttempt
from fl_app.server.rounds import Choice, Rounds
from fl_app.server.state import Best, State
from fl_app.targets.metrics import Metrics, Scores
from fl_app.targets.noised_scores import NoisedScores, cells_a_row, within_site_auc

_SCORING_ATTEMPTS = 5
_SPLIT_NAMES = ("validation", "test")


@dataclass(frozen=True)
class PrivateRounds(Rounds):
    """The last round is the model, and noised scores set its threshold.

    A simulation is `scored`: it also reports exact metrics, which lie outside the budget.
    """

    scoring_noise: tuple[float, ...] = ()  # the `scoring_multipliers`, if the run has such scores

    checkpoint_seconds = 0.0

    def resumable(self, state: State) -> State:
        return state.skipped()  # a round is charged before it is sent

    def with_final_scores(self, state: State) -> State:
        if not self.scoring_noise or state.noised_scores:
            return state
        try:
            if self.learner.schema.quantity:
                return replace(state, noised_scores=self._ask_errors(self._model_of(state.arrays)))
            return replace(state, noised_scores=self._ask_scores(self._model_of(state.arrays)))
        except SpentAttempt:
            log.warning(
                "The sites' scores were lost, so the run has no metrics and no tuned threshold."
            )
            nothing = self.learner.schema.target.no_scores().vector
            return replace(state, noised_scores=dict.fromkeys(_SPLIT_NAMES, nothing))

    def choose(self, state: State) -> Choice:
        kept, schema = state.noised_scores, self.learner.schema
        if not kept:
            return super().choose(state)
        validation, test = (schema.target.scores_from(kept[name]) for name in _SPLIT_NAMES)
        margin = validation.choose_margin(self.settings.threshold)
        noised = None
        if "counts" in kept and not schema.quantity:
            noised = NoisedScores(kept["counts"], kept["deviations"], len(schema.classes))
        goal = self.settings.threshold
        has_budget = goal.alert_rate or goal.false_positive_rate
        if noised and noised.hides_positives(0) and not has_budget:
            margin = 0.0  # the best macro-F1 would be that of the noise
        if self.scored:
            return replace(super().choose(state), margin=margin)
        intervals = {}
        if "counts" in kept and schema.quantity:
            counted = kept["counts"], schema.quantity, kept["deviations"].item()
            for split, name in enumerate(_SPLIT_NAMES):
                intervals[name] = error_intervals(*counted, split, margin)
        elif noised:
            for split, name in enumerate(_SPLIT_NAMES):
                intervals[name] = noised.intervals(split, margin)
        within = None
        if "within" in kept:
            within, intervals["within_sites"] = within_site_auc(
                kept["within"][:2], kept["within"][2]
            )
        arrays = self._model_of(state.arrays)
        return Choice(state.round, arrays, margin, validation, test, intervals, within)

    def training_scores(self, arrays: Arrays, training_rows: float) -> None:
        return None

    def _keep_best(self, state: State, scores: Scores, metrics: Metrics) -> State:
        best = Best(round=state.round, metrics=metrics)
        return replace(state, best=best, best_arrays=self._model_of(state.arrays))

    def _margin(self, scores: Scores) -> float:
        return 0.0

    def _ask_scores(self, arrays: Arrays) -> Arrays:
        """The `State.noised_scores` of a model of classes."""
        classes = len(self.learner.schema.classes)
        *for_norms, for_scores = self.scoring_noise
        found: list[float | None] = [math.sqrt(cells_a_row(classes))]
        if for_norms:
            counts = self._ask(CountScoreNorms(arrays), for_norms[0])["counts"]
            found = [choose_norm(own, self.parties.plan.deviation(1.0)) for own in counts]
        within_sites = classes == 2 and not (for_norms or self.scored)
        query = NoisedEvaluate(arrays, [norm or 1.0 for norm in found], within_sites)
        answer = self._ask(query, for_scores)
        deviation = self.parties.plan.deviation(query.sensitivity(self.parties.plan).norm)

        cells_a_part = answer["counts"].shape[1] // len(found)
        scales = query.scales.repeat(cells_a_part)
        is_unbounded = np.repeat([norm is None for norm in found], cells_a_part)
        deviations = np.where(is_unbounded, np.inf, deviation * scales)
        noised = NoisedScores(answer["counts"] * scales, deviations, classes)
        kept = {name: noised.estimate(split).vector for split, name in enumerate(_SPLIT_NAMES)}
        if within_sites:  # its two sums, and their noise
            kept["within"] = np.append(answer["within"], deviation) / WITHIN_SCALE
        return kept | {"counts": noised.counts, "deviations": deviations}

    def _ask_errors(self, arrays: Arrays) -> Arrays:
        """A quantity's `State.noised_scores`. The rows of a unit together count as one."""
        quantity = self.learner.schema.quantity
        assert quantity
        counts = self._ask(NoisedErrors(arrays), self.scoring_noise[-1])["counts"]
        deviation = self.parties.plan.deviation(1.0)
        found = read_errors(counts, quantity, deviation)
        vectors = {name: scores.vector for name, scores in zip(_SPLIT_NAMES, found, strict=True)}
        return vectors | {"counts": counts, "deviations": np.array([deviation])}

    def _ask(self, query: Query, multiplier: float) -> Arrays:
        """The totals. Sites repeat their answer, so a retry is free."""
        self.parties.announce(self.parties.plan.but(noise=multiplier))
        sites = len(self.parties.plan.trainers)
        for _ in range(_SCORING_ATTEMPTS):
            with suppress(SpentAttempt):
                return self.parties.total(query)
            if len(self.parties.plan.trainers) < sites:
                break  # the remaining sites would have to pay for a new answer
        raise SpentAttempt
