"""A run's rounds with their checkpoints, and the model that comes of them."""

import logging
import math
import shlex
import time
from dataclasses import replace
from pathlib import Path

from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.folder import write_metrics
from fl_app.inference.saved_model import Model, ModelSpec
from fl_app.learners.learner import Learner
from fl_app.log import log, log_event, log_progress
from fl_app.server import budget
from fl_app.server.checkpoint import Agreement, save_checkpoint
from fl_app.server.continuation import KeepTrainedRows
from fl_app.server.handshake import shared_roles
from fl_app.server.outcome import Outcome, summarise
from fl_app.server.private_loop import PrivateRounds
from fl_app.server.rounds import Choice, Rounds
from fl_app.server.run_hooks import RunHooks, Trained
from fl_app.server.start import Start, learner_for
from fl_app.server.state import State
from fl_app.server.tracking import Tracker
from fl_app.server.within_sites import within_sites
from fl_app.targets.classes import Classes
from fl_app.targets.metrics import MAX_LOSS, RANKING

PROGRESS_SECONDS = 0.1
_LARGE_MAJORITY = 0.75

RUN_SUFFIX = "-refit"  # to the nodes it is a run of its own


def train(started: Start, folder: Path | None, tracker: Tracker) -> Outcome:
    """Take the remaining rounds, then choose the model, test it and deliver it to the sites."""
    federation, agreement, state = started
    settings, nodes = federation.plan.settings, federation.nodes
    learner = learner_for(federation.plan)
    rounds = _rounds_for(started, learner)
    scored = rounds.scored
    state = _loop(rounds, agreement, state, folder, tracker)
    if state.history and all(row.get("clients") == 0 for row in state.history):
        raise UserError(
            f"No client answered in any of the {state.round} rounds; nothing was trained."
        )

    state = rounds.with_final_scores(state)
    if folder and state.noised_scores:
        save_checkpoint(agreement, state, folder)
    state = rounds.validate(state)
    choice = rounds.choose(state)
    if federation.protection.exact:
        _warn_of_validation(learner, choice)
    elif federation.weighted:
        log.warning(
            "Under dp the shared model, its threshold and its metrics ignore data.weight, so they "
            "are those of the sampled rows. Each site's own model and scorecard use it."
        )
    _warn_of_common_positive(learner, choice)
    roles = shared_roles(federation)
    spec = ModelSpec.of(settings, roles, agreement.agreed, choice.margin)
    model = Model(spec, learner.model(choice.arrays))
    if folder and not learner.is_personal:  # the clients' own models gave the test scores
        training = rounds.training_scores(choice.arrays, agreement.census.train)
        model = model.with_usual_scores(choice.test, training)
    if folder and federation.protection.exact and not nodes.deployed:  # a site does so at delivery
        federation.ask([KeepTrainedRows()])
    trained = Trained(federation, choice, model, agreement.map, scored)
    of_task = RunHooks.of(learner.task).results(trained)
    within = within_sites(federation, choice.arrays) if scored else choice.within_sites
    if nodes.deployed or (learner.is_personal and folder):
        federation.deliver(choice.arrays, choice.margin)
    result = summarise(federation, agreement, state, choice, scored) | of_task
    result["within_sites"] = within
    return Outcome(settings, model, result, state.history, choice.test)


def _rounds_for(started: Start, learner: Learner) -> Rounds:
    federation, agreement, _ = started
    validation_rows = agreement.census.validation
    if federation.protection.exact:
        return Rounds(learner, federation, validation_rows)
    scored = not federation.nodes.deployed
    noise = budget.paid_scoring(agreement, federation, learner.task)
    return PrivateRounds(learner, federation, validation_rows, scored, noise)


def _loop(
    rounds: Rounds, agreement: Agreement, state: State, folder: Path | None, tracker: Tracker
) -> State:
    settings = rounds.settings
    saved_at, shown_at = time.monotonic(), -math.inf
    state = replace(state, saved_rounds=state.kept_rounds)
    safe = state  # what may be resumed from
    try:
        while not rounds.finished(state):
            safe = rounds.resumable(state)
            if folder and time.monotonic() - saved_at >= rounds.checkpoint_seconds:
                save_checkpoint(agreement, safe, folder)
                saved_at = time.monotonic()
                state = replace(state, saved_rounds=state.kept_rounds)
            state = rounds.advance(state)
            safe = state
            tracker.update(state.history)
            if time.monotonic() - shown_at > PROGRESS_SECONDS or state.round == settings.rounds:
                log_progress("round", state.round, settings.rounds)
                shown_at = time.monotonic()
    except BaseException:
        if folder and safe.round:
            hint = f"Stopped after round {safe.round}; go on with resume={folder}"
            log_event(hint, logging.WARNING)
        raise
    finally:
        if folder:
            save_checkpoint(agreement, safe, folder)
            write_metrics(safe.history, folder)
    return state


def _warn_of_validation(learner: Learner, choice: Choice) -> None:
    """Say where the validation rows could not do their job."""
    settings, validation = learner.settings, choice.validation
    if not validation:
        log.warning("No row fell into the validation split, so the last round is the model.")
        return
    if (validation["loss"] or 0) > MAX_LOSS / 20 and not settings.attack.share:
        log.warning("The validation loss is very large; %s.", learner.remedy)
    if "auc" in validation and validation["auc"] is None:
        lost = "the threshold could not be tuned"
        if settings.select in RANKING:
            lost += f", and the loss chose the round instead of select={settings.select}"
        log.warning(
            "The validation rows hold only one class, so %s; raise split.validation or add rows.",
            lost,
        )


def _warn_of_common_positive(learner: Learner, choice: Choice) -> None:
    """A name such as 1 or yes makes a class the positive one, however common it is."""
    share = choice.validation_scores.trivial_guess().get("average_precision") or 0
    if share > _LARGE_MAJORITY and not learner.settings.data.positive:
        negative, positive = learner.schema.classes
        log.warning(
            'Alerts, precision and recall are about "%s", which %.0f%% of the rows are. For the '
            "rarer class, train with %s",
            positive,
            100 * share,
            shlex.quote(f"data.positive={negative}"),
        )


def on_all_rows(settings: Settings, classes: tuple[str, ...]) -> Settings:
    """The settings of the second training. Its positive class must stay the tested model's."""
    positive = Classes(classes).positive
    return settings.but(
        split=settings.split.but(hold_out=False),
        data=settings.data.but(positive=positive),
        resume=None,
    )
