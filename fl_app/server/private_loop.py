"""The round loop under DP, where nothing exact may shape the model and nothing is asked twice."""

from contextlib import suppress
from dataclasses import dataclass, replace

from fl_app.learners.noised_evaluation import NoisedEvaluate, read_scores
from fl_app.log import log
from fl_app.protocol.query import Arrays
from fl_app.server.parties import SpentAttempt
from fl_app.server.rounds import Choice, Rounds
from fl_app.server.state import Best, State
from fl_app.targets.metrics import Metrics, Scores

_SCORING_ATTEMPTS = 5


@dataclass(frozen=True)
class PrivateRounds(Rounds):
    """The last round is the model, and noised scores set its threshold.

    A simulation is `scored`: it also reports exact metrics, which lie outside the budget.
    """

    scoring_noise: float | None = None  # the multiplier for the final model's scores

    checkpoint_seconds = 0.0

    def resumable(self, state: State) -> State:
        return state.skipped()  # a round is charged before it is sent

    def with_final_scores(self, state: State) -> State:
        if not self.scoring_noise or state.noised_scores:
            return state
        validation, test = self._ask_scores(self._model_of(state.arrays))
        return replace(state, noised_scores={"validation": validation.vector, "test": test.vector})

    def choose(self, state: State) -> Choice:
        if not state.noised_scores:
            return super().choose(state)
        target = self.learner.schema.target
        validation = target.scores_from(state.noised_scores["validation"])
        margin = validation.choose_margin(self.settings.threshold)
        if self.scored:
            return replace(super().choose(state), margin=margin)
        test = target.scores_from(state.noised_scores["test"])
        return Choice(state.round, self._model_of(state.arrays), margin, validation, test)

    def training_scores(self, arrays: Arrays, training_rows: float) -> None:
        return None

    def _keep_best(self, state: State, scores: Scores, metrics: Metrics) -> State:
        best = Best(round=state.round, metrics=metrics)
        return replace(state, best=best, best_arrays=self._model_of(state.arrays))

    def _margin(self, scores: Scores) -> float:
        return 0.0

    def _ask_scores(self, arrays: Arrays) -> list[Scores]:
        """Of the validation and the test rows. Sites repeat their answer, so a retry is free."""
        self.parties.announce(self.parties.plan.but(noise=self.scoring_noise))
        sites = len(self.parties.plan.trainers)
        classes = len(self.learner.schema.classes)
        for _ in range(_SCORING_ATTEMPTS):
            with suppress(SpentAttempt):
                (answer,) = self.parties.ask([NoisedEvaluate(arrays)])
                return read_scores(answer["counts"], classes, self.parties.plan.deviation(1.0))
            if len(self.parties.plan.trainers) < sites:
                break  # the remaining sites would have to pay for a new answer
        log.warning(
            "The sites' scores were lost, so the run has no metrics and no tuned threshold."
        )
        return [self.learner.schema.target.no_scores()] * 2
