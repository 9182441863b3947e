"""The Flower ServerApp."""

import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from flwr.app import Context, UserConfig
from flwr.serverapp import Grid, ServerApp

from fl_app.config.compose import compose
from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.folder import with_folder
from fl_app.log import log, log_event, print_log, print_records
from fl_app.server.outcome import Outcome
from fl_app.server.run import coordinate
from fl_app.server.summary import summary

# Run-config keys that stand for a Hydra setting.
_SHORTCUTS = {
    "task": "task",
    "model": "model",
    "dataset": "dataset",
    "strategy": "strategy",
    "num-clients": "num_clients",
    "num-server-rounds": "rounds",
    "output": "output",
}

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run what `fl-app train` has composed, or else what `flwr run` was given."""
    if "settings" not in context.run_config:
        _for_flwr_run(grid, context)
        return
    settings = Settings.model_validate_json(str(context.run_config["settings"]))
    if settings.runtime == "local":
        coordinate(grid, settings)
        return
    print_records()
    with _logging_mistakes():
        _under_superlink(grid, context, settings)


def _for_flwr_run(grid: Grid, context: Context) -> None:
    print_log()
    with _logging_mistakes():
        settings = with_folder(_compose(context.run_config))
        outcome = _under_superlink(grid, context, settings)
    for name, value in summary(outcome.result).items():
        log.info("%s: %s", name, value)
    log.info("run folder: %s", settings.output)


def _under_superlink(grid: Grid, context: Context, settings: Settings) -> Outcome:
    """The kind of SuperLink settles the runtime."""
    from fl_app.runtimes.flower import deployed  # slow to import, and no local run needs it

    if not deployed.is_deployment(grid):
        if settings.runtime == "deployment":
            raise UserError("This SuperLink only simulates; name another with connection=.")
        return coordinate(grid, settings.but(runtime="simulation"))
    command = int(context.run_config.get("command", 0))
    sites = deployed.open_grid(grid, command)
    folder = settings.output
    log_event(f"The run has started; its folder is {folder}", folder=folder, process=os.getpid())
    if settings.data.path or settings.dataset != "demo":
        log.warning("Each site reads its own file, so data.path and dataset do not apply.")
    outcome = coordinate(sites, settings.but(runtime="deployment"), sites.registered())
    log_event("The run has completed.")
    return outcome


@contextmanager
def _logging_mistakes() -> Iterator[None]:
    """Under a SuperLink, the log is the only way to the user."""
    try:
        yield
    except UserError as error:
        log_event(str(error), logging.ERROR, fatal=str(error))
        raise


def _compose(config: UserConfig) -> Settings:
    overrides = [f"{name}={config[key]}" for key, name in _SHORTCUTS.items() if config[key] != ""]
    try:
        overrides += shlex.split(str(config["overrides"]))
    except ValueError as error:
        raise UserError(f"Cannot split the overrides: {error}.") from None
    return compose(overrides, base=None)
