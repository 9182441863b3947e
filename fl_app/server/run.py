"""A whole run, as the server sees it."""

import secrets
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from flwr.serverapp import Grid
from torch import nn

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.folder import write_config, write_metrics
from fl_app.inference.model import Model, ModelSpec, build_network
from fl_app.learners.network.strategies import first_moments
from fl_app.learners.network.weights import Layout
from fl_app.log import log
from fl_app.protocol.messages import Census, Plan, Request
from fl_app.server import tracking
from fl_app.server.agreement import agree_schema, calibrate, handshake
from fl_app.server.checkpoint import Agreement, State
from fl_app.server.federation import Federation
from fl_app.server.outcome import Outcome, summarise
from fl_app.server.rounds import Rounds, exhausted, skip_round
from fl_app.tasks.task import Task, build

CHECKPOINT_SECONDS = 1.0
PROGRESS_SECONDS = 0.1
HANDOVER_SECONDS = 5  # a run that was just stopped may still be saving


def coordinate(grid: Grid, settings: Settings, sites: Mapping[int, str] = {}) -> Outcome:
    """Train over the grid's nodes, or over the registered `sites` (names by node id).

    Files are written only if `settings.output` is set.
    """
    tracking.check(settings)
    with ExitStack() as stack:
        return _coordinate(grid, settings, sites, stack)


def _coordinate(
    grid: Grid, settings: Settings, sites: Mapping[int, str], held: ExitStack
) -> Outcome:
    folder = Path(settings.output) if settings.output else None
    in_place = settings.resume == settings.output
    if folder and in_place:
        held.enter_context(_exclusive(folder))
    resumed = State.load(Path(settings.resume)) if settings.resume else None
    if resumed and resumed[0].trainers.keys() <= set(sites.values()):
        sites = {node: name for node, name in sites.items() if name in resumed[0].trainers}
    run = resumed[0].run if resumed else f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    federation = Federation(grid, Plan(settings=settings, run=run), sites)
    task: Task = build(settings.task)
    census = handshake(federation, resumed[0].trainers if resumed else None)
    hellos = list(federation.hellos.values())
    if federation.deployed:
        log.info("Run %s with %s.", run, ", ".join(federation.hellos))
    elif settings.runtime != "local":
        clients = sum(hello.clients for hello in hellos)
        log.info("%s clients run on %s SuperNodes.", f"{clients:,}", hellos[0].nodes)
    terms, state = resumed or _start(federation, task, census)
    if resumed:
        _check_unchanged(settings, terms, census, state)
    federation.announce(federation.plan.but(agreed=terms.agreed, noise=terms.noise))

    rounds = Rounds(federation, terms)
    if folder:
        if not in_place:
            held.enter_context(_exclusive(folder))
        state.save(terms, folder)  # first, so that a folder with a config can always be resumed
        write_config(settings, folder)
        (folder / "result.json").unlink(missing_ok=True)  # a finished run may be given more rounds
    state = _loop(rounds, state, folder)
    if rounds.scored and not exhausted(state, settings):
        state = rounds.validate(state)
    weights, margin = (
        (state.best_weights, state.best.margin) if state.best else (state.weights, 0.0)
    )
    test = rounds.evaluate(weights, Request(evaluate=Split.TEST, margin=margin))
    model = Model(ModelSpec.of(settings, hellos[0].roles, terms.agreed, margin), weights)
    outcome = Outcome(model, summarise(rounds, state, model, test), state.history, test)
    if folder:
        tracking.write(settings, state.history, folder / "tensorboard")
        outcome.save(folder)
    return outcome


def _exclusive(folder: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(folder / ".lock").acquire(timeout=HANDOVER_SECONDS)
    except Timeout:
        raise UserError(f"A run is still going on in {folder}.") from None
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}.") from None


def _start(federation: Federation, task: Task, census: Census) -> tuple[Agreement, State]:
    settings = federation.plan.settings
    schema, spent = agree_schema(federation, task)
    ranked = settings.select in ("auc", "average_precision")
    if len(schema.classes) > 2 and (ranked or any(dict(settings.threshold).values())):
        idle = f"select={settings.select}" if ranked else "an alert budget"
        raise UserError(f"There are {len(schema.classes)} classes, but {idle} needs two.")
    network = build_network(task, settings.model, schema, settings.seed)
    if settings.dp.on and any(
        isinstance(m, nn.modules.batchnorm._BatchNorm) for m in network.modules()
    ):
        raise UserError("BatchNorm mixes rows, which voids dp; use LayerNorm or GroupNorm.")
    layout = Layout(network)
    weights: np.ndarray = layout.flatten(network)
    if settings.init:
        named = settings.task.target, settings.model.target
        weights = Model.load(Path(settings.init) / "model", trusted=named).weights
    terms = Agreement(
        run=federation.plan.run,
        trainers=federation.plan.trainers,
        census=census,
        agreed=schema,
        spent=tuple(spent),
        noise=calibrate(federation, spent),
    )
    return terms, State(
        weights, first_moments(settings.strategy, layout.trainable), (), None, weights
    )


def _check_unchanged(settings: Settings, terms: Agreement, census: Census, state: State) -> None:
    if census != terms.census:
        raise UserError(
            "The data has changed since this run began; start anew, perhaps with init=."
        )
    if state.round > settings.rounds:
        raise UserError(f"The run to resume has already done {state.round} rounds.")


def _loop(rounds: Rounds, state: State, folder: Path | None) -> State:
    settings, saved, shown = rounds.settings, time.monotonic(), -np.inf
    # Under DP a round is charged before it is sent: if we die, it counts as done.
    on_disk = skip_round if settings.dp.on else lambda state: state
    safe = state
    try:
        while state.round < settings.rounds and not exhausted(state, settings):
            safe = on_disk(state)
            if folder and (settings.dp.on or time.monotonic() - saved > CHECKPOINT_SECONDS):
                safe.save(rounds.terms, folder)
                saved = time.monotonic()
            safe = state = rounds.advance(state)
            if time.monotonic() - shown > PROGRESS_SECONDS or state.round == settings.rounds:
                log.info("round %s/%s", state.round, settings.rounds)
                shown = time.monotonic()
    except BaseException:
        if folder and safe.round:
            log.warning("Stopped after round %s; go on with resume=%s", safe.round, folder)
        raise
    finally:
        if folder:
            safe.save(rounds.terms, folder)
            write_metrics(safe.history, folder)
    return state
