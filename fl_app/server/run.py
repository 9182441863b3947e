"""A whole run, as the server sees it."""

import logging
import math
import secrets
import shutil
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout
from flwr.serverapp import Grid

from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.folder import write_config, write_metrics
from fl_app.inference.model import Model, ModelSpec
from fl_app.learners.learner import Learner, learner_class
from fl_app.log import log, log_event, log_progress
from fl_app.protocol.categories import report_changes
from fl_app.protocol.census import Census
from fl_app.protocol.messages import Plan
from fl_app.protocol.metrics import MAX_LOSS
from fl_app.protocol.store import CLIENTS_FOLDER
from fl_app.server import budget, tracking
from fl_app.server.alone import initial_model
from fl_app.server.card import write_run_card
from fl_app.server.checkpoint import Agreement, load_checkpoint, save_checkpoint
from fl_app.server.federation import Federation
from fl_app.server.handshake import handshake, held_labels, introduction_cost, shared_columns
from fl_app.server.journeys import count_map, journey_results
from fl_app.server.outcome import Outcome, summarise
from fl_app.server.payments import alert_results, refresh, shared_risk
from fl_app.server.refit import RUN_SUFFIX, on_all_rows
from fl_app.server.rounds import Choice, Rounds
from fl_app.server.schema import agree_schema
from fl_app.server.state import State
from fl_app.server.tracking import Tracker
from fl_app.tasks.task import Task, build

CHECKPOINT_SECONDS = 1.0
PROGRESS_SECONDS = 0.1
HANDOVER_SECONDS = 5  # a run that was just stopped may still be saving
_RANKING = ("auc", "average_precision")


def coordinate(grid: Grid, settings: Settings, sites: Mapping[int, str] = {}) -> Outcome:
    """Train over the grid's nodes, or over the registered `sites` (names by node id).

    Files are written only if `settings.output` is set.
    """
    tracking.check(settings)
    learner_class(settings).check(settings)
    folder = Path(settings.output) if settings.output else None
    in_place = settings.resume == settings.output
    with ExitStack() as held:
        if folder and in_place:
            held.enter_context(_exclusive(folder))
        if settings.refresh:
            return refresh(grid, settings, sites)
        begin = _resume if settings.resume else _start
        federation, agreement, state = begin(grid, settings, sites)
        if folder and not in_place:
            held.enter_context(_exclusive(folder))
        if not federation.nodes.deployed:
            _give_clients_a_folder(federation, folder or held.enter_context(TemporaryDirectory()))
        if folder:
            # The checkpoint comes first, so that a folder with a config can always be resumed.
            save_checkpoint(agreement, state, folder)
            write_config(federation.plan.settings.but(secure_sum=settings.secure_sum), folder)
            (folder / "result.json").unlink(missing_ok=True)  # a finished run may get more rounds
        tracker = held.enter_context(tracking.tracked(settings, folder, agreement.run))
        tested = _train(federation, agreement, state, folder, tracker)
        outcome = _refit(grid, tested, agreement.run, sites) if settings.refit else tested
        tracker.finish(outcome.history, outcome.result["test"] or {})
        if folder:
            outcome.save(folder)
            write_run_card(folder, tested)
    return outcome


def _exclusive(folder: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(folder / ".lock").acquire(timeout=HANDOVER_SECONDS)
    except Timeout:
        raise UserError(f"A run is still going on in {folder}.") from None
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}.") from None


def _give_clients_a_folder(federation: Federation, run_folder: Path | str) -> None:
    """Simulated clients keep their state in the run's folder, and a resumed run takes it along."""
    folder = Path(run_folder, CLIENTS_FOLDER).resolve()
    resumed = federation.plan.settings.resume
    earlier = Path(resumed, CLIENTS_FOLDER).resolve() if resumed else folder
    if earlier != folder and earlier.is_dir():
        shutil.copytree(earlier, folder, dirs_exist_ok=True)
    federation.announce(federation.plan.but(folder=str(folder)))


def _start(
    grid: Grid, settings: Settings, sites: Mapping[int, str], run: str | None = None
) -> tuple[Federation, Agreement, State]:
    run = run or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    task: Task = build(settings.task)
    federation = Federation(grid, Plan(settings=settings, run=run), sites)
    census = _greet(federation, None)
    settings = federation.plan.settings
    columns = shared_columns(federation, next(iter(federation.nodes.hellos)))
    labels, risk = held_labels(federation), shared_risk(federation)
    schema, spent = agree_schema(federation, task, columns, labels, risk)
    _check_classes(settings, len(schema.classes))
    journey_map, spent_on_map = count_map(federation, task, schema)

    plan = federation.plan.but(agreed=schema, noise=None)
    noise = scoring = None
    if settings.dp.on:
        scoring = budget.scoring_release(_learner(plan), federation.nodes.deployed)
        spent = [*introduction_cost(federation), *spent, *spent_on_map, *filter(None, [scoring])]
        noise = budget.training_noise(_learner(plan), spent)
    if settings.refit and _learner(plan).is_personal:
        raise UserError("refit cannot renew each client's part of a personal model; leave it out.")
    federation.announce(plan.but(noise=noise and noise.multiplier))
    init = initial_model(settings)
    if init and not settings.dp.on:
        report_changes(federation.plan, lambda query, node=None: federation.ask([query])[0])
    agreement = Agreement(
        run=run,
        trainers=plan.trainers,
        peers=plan.peers,
        census=census,
        agreed=schema,
        spent=tuple(spent),
        noise=noise,
        scoring_noise=scoring.multiplier if scoring else None,
        map=journey_map,
    )
    return (
        federation,
        agreement,
        State(_learner(federation.plan).start(init.module if init else None)),
    )


def _resume(
    grid: Grid, settings: Settings, sites: Mapping[int, str]
) -> tuple[Federation, Agreement, State]:
    agreement, state = load_checkpoint(Path(str(settings.resume)))
    if state.round > settings.rounds:
        raise UserError(f"The run to resume has already done {state.round} rounds.")
    if agreement.trainers.keys() <= set(sites.values()):  # sites that joined since stay out
        sites = {node: name for node, name in sites.items() if name in agreement.trainers}
    federation = Federation(grid, Plan(settings=settings, run=agreement.run), sites)
    if _greet(federation, agreement) != agreement.census:
        raise UserError(
            "The data has changed since this run began; start anew, perhaps with init=."
        )
    noise = agreement.noise and agreement.noise.multiplier
    federation.announce(federation.plan.but(agreed=agreement.agreed, noise=noise))
    return federation, agreement, state


def _greet(federation: Federation, resumed: Agreement | None) -> Census:
    census = handshake(federation, resumed)
    hellos = list(federation.nodes.hellos.values())
    if federation.nodes.deployed:
        log_event(f"Run {federation.plan.run} with {', '.join(federation.nodes.hellos)}.")
    elif federation.plan.settings.runtime != "local":
        clients = sum(hello.clients for hello in hellos)
        log.info("%s clients run on %s SuperNodes.", f"{clients:,}", hellos[0].nodes)
    return census


def _learner(plan: Plan) -> Learner:
    return learner_class(plan.settings)(plan, build(plan.settings.task))


def _check_classes(settings: Settings, classes: int) -> None:
    if classes == 2:
        return
    if settings.select in _RANKING:
        raise UserError(f"There are {classes} classes, but select={settings.select} needs two.")
    if any(dict(settings.threshold).values()):
        raise UserError(f"There are {classes} classes, but an alert budget needs two.")


def _train(
    federation: Federation,
    agreement: Agreement,
    state: State,
    folder: Path | None,
    tracker: Tracker,
) -> Outcome:
    settings, nodes = federation.plan.settings, federation.nodes
    learner = _learner(federation.plan)
    scored = not (settings.dp.on and nodes.deployed)
    rounds = Rounds(
        learner, federation, agreement.census.validation, scored, agreement.scoring_noise
    )
    state = _loop(rounds, agreement, state, folder, tracker)
    if state.history and all(row.get("clients") == 0 for row in state.history):
        raise UserError(
            f"No client answered in any of the {state.round} rounds; nothing was trained."
        )
    state = rounds.validate(state)
    choice = rounds.choose(state)
    _warn_of_validation(learner, choice)
    roles = next(iter(nodes.hellos.values())).roles
    spec = ModelSpec.of(settings, roles, agreement.agreed, choice.margin)
    model = Model(spec, learner.model(choice.arrays))
    alerts = alert_results(federation, choice, model)
    journey = journey_results(federation, learner.task, choice, agreement.map, scored)
    if nodes.deployed or (learner.is_personal and folder):
        federation.deliver(choice.arrays, choice.margin)
    result = (
        summarise(federation, agreement, state, choice, scored) | {"payments": alerts} | journey
    )
    return Outcome(settings, model, result, state.history, choice.test)


def _refit(grid: Grid, tested: Outcome, run: str, sites: Mapping[int, str]) -> Outcome:
    """The outcome with a model of all rows, trained for as many rounds as the tested one."""
    spec, last = tested.model.spec, tested.result["best_round"]
    settings = on_all_rows(tested.settings, spec.agreed.classes)
    federation, agreement, state = _start(grid, settings, sites, run + RUN_SUFFIX)
    with TemporaryDirectory() as folder:
        if not federation.nodes.deployed:
            _give_clients_a_folder(federation, folder)
        learner = _learner(federation.plan)
        rounds = Rounds(learner, federation, validation_rows=0, scored=False)
        while state.round < last and not rounds.finished(state):
            state = rounds.advance(state)
            log_progress("refit", state.round, last)
    arrays = {key: state.arrays[key] for key in learner.model_keys}
    if federation.nodes.deployed:
        federation.deliver(arrays, spec.margin)
    model = Model(spec.but(agreed=agreement.agreed), learner.model(arrays))
    return replace(tested, model=model, result=tested.result | {"refit": True})


def _loop(
    rounds: Rounds, agreement: Agreement, state: State, folder: Path | None, tracker: Tracker
) -> State:
    settings = rounds.settings
    saved_at, shown_at = time.monotonic(), -math.inf
    state = replace(state, saved_rounds=state.kept_rounds)
    safe = state  # what may be resumed from
    try:
        while not rounds.finished(state):
            # Under DP a round is charged before it is sent: if we die, it counts as done.
            safe = state.skipped() if settings.dp.on else state
            if folder and (settings.dp.on or time.monotonic() - saved_at > CHECKPOINT_SECONDS):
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
    if settings.dp.on:
        return
    if not validation:
        log.warning("No row fell into the validation split, so the last round is the model.")
        return
    if (validation["loss"] or 0) > MAX_LOSS / 20 and not settings.attack.share:
        log.warning("The validation loss is very large; %s.", learner.remedy)
    if "auc" in validation and validation["auc"] is None:
        lost = "the threshold could not be tuned"
        if settings.select in _RANKING:
            lost += f", and the loss chose the round instead of select={settings.select}"
        log.warning(
            "The validation rows hold only one class, so %s; raise split.validation or add rows.",
            lost,
        )
