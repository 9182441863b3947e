"""A whole run, as the server sees it."""

import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout
from flwr.serverapp import Grid

from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.folder import write_config
from fl_app.inference.saved_model import Model
from fl_app.learners.learner import learner_class
from fl_app.log import log_progress
from fl_app.protocol.shard import CLIENTS_FOLDER
from fl_app.server import tracking
from fl_app.server.card import write_run_card
from fl_app.server.checkpoint import save_checkpoint
from fl_app.server.federation import Federation
from fl_app.server.outcome import Outcome
from fl_app.server.rounds import Rounds
from fl_app.server.run_hooks import RunHooks
from fl_app.server.start import learner_for, resume, start
from fl_app.server.training import RUN_SUFFIX, on_all_rows, train
from fl_app.tasks.task import build

HANDOVER_SECONDS = 5  # a run that was just stopped may still be saving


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
            return RunHooks.of(build(settings.task)).refresh(grid, settings, sites)
        begin = resume if settings.resume else start
        started = begin(grid, settings, sites)
        federation, agreement, state = started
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
        tested = train(started, folder, tracker)
        outcome = _refit(grid, tested, agreement.run, sites) if settings.refit else tested
        tracker.finish(outcome.history, outcome.result["test"] or {})
        if folder:
            outcome.save(folder)
            write_run_card(folder, tested, outcome.model)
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


def _refit(grid: Grid, tested: Outcome, run: str, sites: Mapping[int, str]) -> Outcome:
    """The outcome with a model of all rows, trained for as many rounds as the tested one."""
    spec, last = tested.model.spec, tested.result["best_round"]
    settings = on_all_rows(tested.settings, spec.agreed.classes)
    federation, agreement, state = start(grid, settings, sites, run + RUN_SUFFIX)
    with TemporaryDirectory() as folder:
        if not federation.nodes.deployed:
            _give_clients_a_folder(federation, folder)
        learner = learner_for(federation.plan)
        rounds = Rounds(learner, federation, validation_rows=0, scored=False)
        while state.round < last and not rounds.finished(state):
            state = rounds.advance(state)
            log_progress("refit", state.round, last)
    arrays = {key: state.arrays[key] for key in learner.model_keys}
    training = rounds.training_scores(arrays, agreement.census.train)
    if federation.nodes.deployed:
        federation.deliver(arrays, spec.margin)
    model = Model(spec.but(agreed=agreement.agreed, usual_scores=None), learner.model(arrays))
    if agreement.agreed.classes == spec.agreed.classes:  # all rows may have further classes
        model = model.with_usual_scores(tested.test, training)
    return replace(tested, model=model, result=tested.result | {"refit": True})
