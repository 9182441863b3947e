"""A round is a function from one `State` to the next.

A train message also scores the model that it carries, so a round is one exchange, and the
validation figures of round r arrive with round r + 1.
"""

import time
from dataclasses import dataclass, replace

import numpy as np

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.learners.network.strategies import robust_update, server_step
from fl_app.log import log
from fl_app.privacy.mechanisms import tapered
from fl_app.protocol.messages import Ask, Request, TrainSums
from fl_app.protocol.metrics import MAX_LOSS, Scores, merit
from fl_app.server.checkpoint import Agreement, Best, State
from fl_app.server.federation import Federation

VALIDATION_ROWS = 50_000  # more would slow every round and choose no better
_CURVES = ("loss", "accuracy", "macro_f1", "auc", "average_precision", "top3_accuracy")


@dataclass(frozen=True)
class Rounds:
    federation: Federation
    terms: Agreement

    @property
    def settings(self) -> Settings:
        return self.federation.plan.settings

    @property
    def scored(self) -> bool:
        """Under DP, exact figures stay at the sites."""
        return not (self.settings.dp.on and self.federation.deployed)

    def advance(self, state: State) -> State:
        settings, round_ = self.settings, state.round + 1
        request = Request(step=round_)
        if self.scored and state.round and state.round % settings.eval_every == 0:
            if settings.strategy.name == "cyclic":
                state = self.validate(state)
            else:
                request = self._validation.but(step=round_)
        started = time.perf_counter()
        if (trained := self._train(state.weights, request)) is None:
            return skip_round(state)
        work, update = trained
        if work.diverged:
            if 2 * work.diverged >= work.clients:
                raise _diverged(round_, "the clients' updates are not finite")
            log.warning(
                "Round %s leaves out %.0f updates that are not finite.", round_, work.diverged
            )
        weights, moments = state.weights, state.moments
        if update is not None:
            with np.errstate(all="ignore"):
                weights, moments = server_step(settings.strategy, weights, moments, update)
                if settings.dp.on:
                    weights = tapered(state.weights, weights, round_, settings.rounds)
        if not np.isfinite(weights).all():
            raise _diverged(round_, "the model's weights are not finite")
        exact = work.weight and not settings.dp.on
        row = {
            "round": round_,
            "seconds": max(time.perf_counter() - started - work.scoring_seconds, 0.0),
            "clients": None if settings.dp.on else work.clients,
            "train_loss": work.loss / work.weight if exact else None,
        }
        if len(work.scores):
            state = self._judge(state, self._scores(work.scores))
        if exhausted(state, settings):
            return state
        return replace(state, weights=weights, moments=moments, history=(*state.history, row))

    def validate(self, state: State) -> State:
        return self._judge(state, self.evaluate(state.weights, self._validation))

    def evaluate(self, weights: np.ndarray, request: Request) -> Scores:
        size = Scores.size(len(self.terms.agreed.classes))
        return self._scores(self.federation.sum(Ask.EVALUATE, request, size, weights).vector)

    @property
    def _validation(self) -> Request:
        sample = min(1.0, VALIDATION_ROWS / max(1.0, self.terms.census.validation))
        return Request(evaluate=Split.VALIDATION, sample=sample)

    def _scores(self, vector: np.ndarray) -> Scores:
        return Scores(vector, len(self.terms.agreed.classes))

    def _train(
        self, weights: np.ndarray, request: Request
    ) -> tuple[TrainSums, np.ndarray | None] | None:
        """The summed work and the update to apply, if there is one."""
        federation, strategy = self.federation, self.settings.strategy
        scores = 0 if request.evaluate is None else Scores.size(len(self.terms.agreed.classes))
        size = TrainSums.packed_size(len(weights), scores)
        if strategy.name == "cyclic":
            work = TrainSums.unpack(vector := np.zeros(size), len(weights))
            for name in federation.hellos:
                handed = (weights + work.update).astype(np.float32)
                vector += federation.sum(Ask.TRAIN, request, size, handed, only=[name]).vector
            return TrainSums.unpack(vector, len(weights)), work.update
        if not self.settings.dp.on:
            total = federation.sum(Ask.TRAIN, request, size, weights)
        elif attempted := federation.attempt(Ask.TRAIN, request, size, weights):
            total = attempted
        else:
            # The failed attempt has spent this round's budget, so it is not repeated.
            federation.rejoin()
            return None
        work = TrainSums.unpack(total.vector, len(weights))
        work = work._replace(scoring_seconds=work.scoring_seconds / total.nodes)
        if work.weight <= 0:
            return work, None
        if strategy.robust:
            return work, robust_update(strategy, np.concatenate(total.each))
        return work, work.update / work.weight

    def _judge(self, state: State, scores: Scores) -> State:
        """Record the validation figures of the state's own weights."""
        settings = self.settings
        found = self._candidate(state.round, scores)
        if not (figures := found.figures):
            return state
        if (figures["loss"] or 0) > MAX_LOSS / 20 and not (settings.attack.share or settings.dp.on):
            if (figures["loss"] or 0) > MAX_LOSS / 2:
                raise _diverged(state.round, f"the validation loss is {figures['loss']:.3g}")
            log.warning("The validation loss is very large; lower client.lr or strategy.lr.")
        curves = {f"validation_{name}": figures[name] for name in _CURVES if name in figures}
        state = replace(state, history=(*state.history[:-1], state.history[-1] | curves))
        if (best := state.best) and not settings.dp.on:
            if best.figures["rows"] != scores.rows:
                # A site has left or come back, and only figures of the same rows compare.
                again = self.evaluate(state.best_weights, self._validation)
                if again.rows != scores.rows:
                    return state
                best = self._candidate(best.round, again)
            if merit(figures, settings.select) <= merit(best.figures, settings.select):
                return replace(state, best=best)
        return replace(state, best=found, best_weights=state.weights)

    def _candidate(self, round_: int, scores: Scores) -> Best:
        # Under DP nothing exact may shape the model: neither its threshold nor its round.
        margin = 0.0 if self.settings.dp.on else scores.choose_margin(self.settings.threshold)
        return Best(round=round_, margin=margin, figures=scores.metrics(margin))


def skip_round(state: State) -> State:
    """The state after a round that changed nothing."""
    return replace(state, history=(*state.history, {"round": state.round + 1, "seconds": 0.0}))


def exhausted(state: State, settings: Settings) -> bool:
    """Whether the validation figure has gone `patience` rounds without improving."""
    scored = state.history and "validation_loss" in state.history[-1]
    if not (settings.patience and state.best and scored):
        return False
    return state.round - state.best.round >= settings.patience


def _diverged(round_: int, sign: str) -> UserError:
    return UserError(
        f"Training diverged in round {round_}: {sign}; lower client.lr or strategy.lr."
    )
