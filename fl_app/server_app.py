"""The Flower ServerApp.

Flower starts Ray only once it has imported both apps. So the heavy imports stand in the functions,
where they run while Ray starts.
"""

import logging
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from flwr.app import Context, UserConfig
from flwr.serverapp import Grid, ServerApp

from fl_app.config.compose import compose
from fl_app.config.settings import Settings
from fl_app.errors import OUT_OF_MEMORY, UserError, is_out_of_memory
from fl_app.folder import with_folder
from fl_app.garbage import collecting_seldom
from fl_app.log import log, log_event, print_log, print_records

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
@collecting_seldom()
def main(grid: Grid, context: Context) -> None:
    """Run what `fl-app train` has composed, or else what `flwr run` was given."""
    config = context.run_config
    if "settings" not in config:
        _for_flwr_run(grid, config)
        return
    settings = Settings.model_validate_json(str(config["settings"]))
    if settings.runtime == "local":
        _coordinate(grid, settings)
        return
    print_records()
    with _logging_mistakes():
        if config["check"]:
            _check(grid, config, settings)
        else:
            _train(grid, config, settings)
    if settings.runtime == "simulation":
        log_event("The run has completed.", completed=True)


def _for_flwr_run(grid: Grid, config: UserConfig) -> None:
    from fl_app.runtimes.flower import deployed
    from fl_app.server.summary import summary

    print_log()
    with _logging_mistakes():
        settings = with_folder(_compose(config, deployed.is_deployment(grid)))
        result = _train(grid, config, settings)
    for name, value in summary(result).items():
        log.info("%s: %s", name, value)
    log.info("run folder: %s", settings.output)


def _train(grid: Grid, config: UserConfig, settings: Settings) -> dict[str, Any]:
    """Under a SuperLink, whose kind settles the runtime."""
    from fl_app.runtimes.flower import deployed  # no local run needs it

    if settings.runtime != "deployment" and not deployed.is_deployment(grid):
        return _coordinate(grid, settings.but(runtime="simulation"))
    sites = deployed.open_grid(grid, int(config.get("command", 0)))
    folder = settings.output
    log_event(f"The run has started; its folder is {folder}", folder=folder, process=os.getpid())
    if settings.data.path or settings.dataset != "demo":
        log.warning("Each site reads its own file, so data.path and dataset do not apply.")
    result = _coordinate(sites, settings.but(runtime="deployment"), sites.registered())
    log_event("The run has completed.")
    return result


def _check(grid: Grid, config: UserConfig, settings: Settings) -> None:
    from fl_app.runtimes.flower import deployed
    from fl_app.server.handshake import check

    sites = deployed.open_grid(grid, int(config["command"]))
    log_event("Asking the sites.", process=os.getpid(), check=True)
    check(sites, settings, sites.registered())


def _coordinate(grid: Grid, settings: Settings, sites: Mapping[int, str] = {}) -> dict[str, Any]:
    from fl_app.server.coordinator import coordinate

    return coordinate(grid, settings, sites).result


@contextmanager
def _logging_mistakes() -> Iterator[None]:
    """Under a SuperLink, the log is the only way to the user."""
    try:
        yield
    except UserError as error:
        log_event(str(error), logging.ERROR, fatal=str(error))
        # Only an exception makes the run count as failed, and Flower logs each with its traceback.
        logging.getLogger("flwr").addFilter(_is_no_mistake)
        raise
    except Exception as error:
        if is_out_of_memory(error):
            log_event(OUT_OF_MEMORY, logging.ERROR, fatal=OUT_OF_MEMORY)
        raise


def _is_no_mistake(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], UserError))


def _compose(config: UserConfig, is_deployment: bool) -> Settings:
    overrides = [f"{name}={config[key]}" for key, name in _SHORTCUTS.items() if config[key] != ""]
    try:
        overrides += shlex.split(str(config["overrides"]))
    except ValueError as error:
        raise UserError(f"Cannot split the overrides: {error}.") from None
    if is_deployment:  # which brings its own default for dp
        overrides.append("runtime=deployment")
    return compose(overrides, base=None)
