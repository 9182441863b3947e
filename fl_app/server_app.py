"""The Flower ServerApp."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from flwr.app import Context, UserConfig
from flwr.serverapp import Grid, ServerApp

from fl_app.configuration import compose
from fl_app.errors import UserError
from fl_app.federation.folder import with_folder
from fl_app.federation.server import coordinate
from fl_app.federation.summary import summary
from fl_app.log import log, print_log, printable
from fl_app.settings import Settings

# Run-config keys that stand for a Hydra setting.
_SHORTCUTS = {
    "task": "task",
    "dataset": "dataset",
    "strategy": "strategy",
    "num-clients": "num_clients",
    "num-server-rounds": "rounds",
    "output": "output",
}

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    if "settings" in context.run_config:  # our own commands have composed them already
        settings = Settings.model_validate_json(str(context.run_config["settings"]))
        with nullcontext() if settings.runtime == "local" else _printing():
            coordinate(grid, settings)
        return
    with _printing():
        settings = with_folder(_from_flwr_run(context.run_config))
        for name, value in summary(coordinate(grid, settings).result).items():
            log.info("%s: %s", name, value)
        log.info("run folder: %s", settings.output)


@contextmanager
def _printing() -> Iterator[None]:
    """Under a SuperLink, standard output is the only way to the user."""
    print_log()
    try:
        yield
    except UserError as error:
        print(f"Error: {printable(str(error))}", flush=True)
        raise


def _from_flwr_run(config: UserConfig) -> Settings:
    overrides = [f"{name}={config[key]}" for key, name in _SHORTCUTS.items() if config[key] != ""]
    try:
        overrides += shlex.split(str(config["overrides"]))
    except ValueError as error:
        raise UserError(f"Cannot split the overrides: {error}.") from None
    settings = compose(overrides, base=None)
    return settings.but(runtime="simulation") if settings.runtime == "local" else settings
