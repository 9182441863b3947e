"""The round loop, for every learner and for a federation as for one party alone.

A round's first exchange also scores the model that the round starts from. So validation costs no
exchange of its own, and the metrics of round r arrive with round r + 1.
"""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.inference.drift import TRAINING_ROWS
from fl_app.learners.learner import Learner
from fl_app.learners.node_evaluation import Evaluate
from fl_app.protocol.query import Arrays, Query
from fl_app.server.parties import Parties, SpentAttempt
from fl_app.server.state import Best, Row, State
from fl_app.targets.metrics import (
    COARSE_BINS,
    FINE_BINS,
    MAX_LOSS,
    Intervals,
    Metrics,
    Scores,
    merit,
)
from fl_app.targets.noised_scores import without_drowned

VALIDATION_ROWS = 50_000  # more would slow every round and choose no better
_CURVES = (
    "loss",
    "accuracy",
    "macro_f1",
    "auc",
    "average_precision",
    "top3_accuracy",
    "rmse",
    "r2",
)


@dataclass(frozen=True, eq=False)
class Choice:
    """The model that a run ends with."""

    round: int
    arrays: Arrays  # the learner's `model_keys`
    margin: float
    validation_scores: Scores
    test: Scores
    # If the scores are noised estimates, those of the "validation" and the "test" metrics.
    intervals: dict[str, Intervals] = field(default_factory=dict)
    within_sites: Metrics | None = None  # the noised AUC, which has "within_sites" intervals

    @cached_property
    def validation(self) -> Metrics:
        """The validation metrics at `margin`."""
        metrics = self.validation_scores.metrics(self.margin)
        return without_drowned(metrics, self.intervals.get("validation", {}))

    @cached_property
    def test_metrics(self) -> Metrics:
        """The test metrics at `margin`."""
        return without_drowned(self.test.metrics(self.margin), self.intervals.get("test", {}))


@dataclass(frozen=True)
class Rounds:
    """A round is a function from one `State` to the next."""

    learner: Learner
    parties: Parties
    validation_rows: float
    scored: bool = True  # False where exact metrics must stay at the sites

    checkpoint_seconds: ClassVar[float] = 1.0  # between two checkpoints

    @property
    def settings(self) -> Settings:
        """The run's settings."""
        return self.learner.settings

    def finished(self, state: State) -> bool:
        """Whether no further round is due."""
        last = state.round >= self.settings.rounds
        return last or self._exhausted(state) or self.learner.converged(state.arrays)

    def advance(self, state: State) -> State:
        """The state after one more round, or this one if validation shows that patience is over."""
        number = state.round + 1
        due = self.scored and state.round and state.round % self.settings.eval_every == 0
        ask = _RoundSum(self, state, self._validation(state.arrays) if due else None)
        started = time.perf_counter()
        traffic_before = self.parties.traffic
        try:
            arrays = self.learner.round(state.arrays, ask, number)
        except SpentAttempt:
            return state.skipped()
        seconds = time.perf_counter() - started
        received, sent = state.traffic + self.parties.traffic - traffic_before

        if ask.validated:
            seconds = max(0.0, seconds - float(ask.validated["seconds"]))
            state = self._judge(state, self._scores(ask.validated))
        if self._exhausted(state):
            return state
        row: Row = {"round": number, "seconds": seconds, "clients": None, "train_loss": None}
        history = (*state.history, row | self.learner.progress(arrays))
        return replace(state, arrays=arrays, history=history, traffic=(received, sent))

    def validate(self, state: State) -> State:
        """The state with the validation metrics of its own model."""
        if not self.scored or self._exhausted(state):
            return state
        (answer,) = self.parties.ask([self._validation(state.arrays)])
        return self._judge(state, self._scores(answer))

    def resumable(self, state: State) -> State:
        """What a run goes on from if it dies during the round after this state."""
        return state

    def with_final_scores(self, state: State) -> State:
        """The last state, with any scores that must not be asked for twice."""
        return state

    def choose(self, state: State) -> Choice:
        """The best round's model, with its threshold and its test scores."""
        round_ = state.best.round if state.best else state.round
        arrays = state.best_arrays if state.best else self._model_of(state.arrays)
        tuning = self._validation(arrays, FINE_BINS)
        if self.settings.threshold.alert_rate or self.settings.threshold.false_positive_rate:
            tuning = replace(tuning, sample=1.0)  # a small rate needs every row
        queries = [tuning, Evaluate(arrays, Split.TEST, weighted=self.parties.weighted)]
        validation, test = map(self._scores, self.parties.ask(queries))
        return Choice(round_, arrays, self._margin(validation), validation, test)

    def training_scores(self, arrays: Arrays, training_rows: float) -> Scores | None:
        """Of a sample of the training rows."""
        sample = min(1.0, TRAINING_ROWS / max(1.0, training_rows))
        query = Evaluate(arrays, Split.TRAIN, sample, weighted=self.parties.weighted)
        (answer,) = self.parties.ask([query])
        return self._scores(answer)

    def _judge(self, state: State, scores: Scores) -> State:
        """Record the validation metrics of the state's own model."""
        metrics = scores.metrics(self._margin(scores))
        if not metrics:
            return state
        if state.history:
            curves = {f"validation_{name}": metrics[name] for name in _CURVES if name in metrics}
            state = replace(state, history=(*state.history[:-1], state.history[-1] | curves))
        return self._keep_best(state, scores, metrics)

    def _keep_best(self, state: State, scores: Scores, metrics: Metrics) -> State:
        """The state with its own model as the best, if these validation metrics say so."""
        settings, best = self.settings, state.best
        loss = metrics["loss"] or 0
        if loss > MAX_LOSS / 2 and not settings.attack.share:
            raise self.learner.diverged(state.round, f"the validation loss is {loss:.3g}")
        if best and best.metrics["rows"] != scores.rows:
            # A site has left or come back, and only metrics of the same rows compare.
            (answer,) = self.parties.ask([self._validation(state.best_arrays)])
            again = self._scores(answer)
            if again.rows != scores.rows:
                return state
            best = best.but(metrics=again.metrics(self._margin(again)))
        if best and merit(metrics, settings.select) <= merit(best.metrics, settings.select):
            return replace(state, best=best)
        best = Best(round=state.round, metrics=metrics)
        return replace(state, best=best, best_arrays=self._model_of(state.arrays))

    def _exhausted(self, state: State) -> bool:
        """Whether the validation metric has gone `patience` rounds without improving."""
        patience = self.settings.patience
        scored = state.history and "validation_loss" in state.history[-1]
        return bool(
            patience and state.best and scored and state.round - state.best.round >= patience
        )

    def _margin(self, scores: Scores) -> float:
        return scores.choose_margin(self.settings.threshold)

    def _validation(self, arrays: Arrays, bins: int = COARSE_BINS) -> Evaluate:
        sample = min(1.0, VALIDATION_ROWS / max(1.0, self.validation_rows))
        model = self._model_of(arrays)
        return Evaluate(model, Split.VALIDATION, sample, bins, self.parties.weighted)

    def _model_of(self, arrays: Arrays) -> Arrays:
        return {key: arrays[key] for key in self.learner.model_keys}

    def _scores(self, answer: Arrays) -> Scores:
        target, total = self.learner.schema.target, answer["scores"]
        return target.scores_from(total) if self.parties.weighted else target.unpacked(total)


class _RoundSum:
    """The `Sum` that a learner gets for one round."""

    def __init__(self, rounds: Rounds, state: State, validation: Evaluate | None) -> None:
        self.kept_rounds = (*state.kept_rounds, *state.saved_rounds)
        self.validated: Arrays | None = None
        self._learner = rounds.learner
        self._parties = rounds.parties
        self._number = state.round + 1
        self._validation = validation
        self._noised = 0

    def __call__(self, query: Query, node: str | None = None) -> Arrays:
        self._keep_to_budget(query)
        validation, self._validation = self._validation, None
        if validation and not node:
            answer, self.validated = self._parties.ask([query, validation], round=self._number)
            return answer
        if validation:
            (self.validated,) = self._parties.ask([validation])
        return self._parties.ask([query], node, self._number)[0]

    def _keep_to_budget(self, query: Query) -> None:
        sensitivity = query.sensitivity(self._parties.plan) if self._parties.plan.noise else None
        if sensitivity is None:
            return  # no node answers such a query under DP
        self._noised += 1
        sampling = self._learner.sampling()
        if self._noised > sampling.queries or sensitivity.rate > sampling.rate:
            raise UserError(
                f"{type(self._learner).__name__} asks for more in a round than its `sampling` "
                "declares, which would exceed dp.epsilon."
            )
