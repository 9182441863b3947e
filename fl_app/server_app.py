"""The Flower ServerApp."""

import shlex
from collections.abc import Iterator
from contextlib import closing, contextmanager

from flwr.app import Context, UserConfig
from flwr.serverapp import Grid, ServerApp

from fl_app.config.compose import compose
from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.folder import with_folder
from fl_app.log import log, print_log, printable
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
    if "settings" in context.run_config:  # our own commands have composed them already
        settings = Settings.model_validate_json(str(context.run_config["settings"]))
        if settings.runtime == "local":
            coordinate(grid, settings)
        else:
            with _printing():
                _run(grid, settings)
        return
    with _printing():
        settings = with_folder(_from_flwr_run(context.run_config))
        for name, value in summary(_run(grid, settings).result).items():
            log.info("%s: %s", name, value)
        log.info("run folder: %s", settings.output)


def _run(grid: Grid, settings: Settings) -> Outcome:
    """Under a SuperLink, whose kind settles the runtime."""
    from flwr.proto.control_pb2 import ListNodesRequest
    from flwr.supercore.control import ControlHttpClient
    from flwr.superlink.grid import HttpGrid

    if not isinstance(grid, HttpGrid):
        if settings.runtime == "deployment":
            raise UserError("This SuperLink only simulates; name another with connection=.")
        return coordinate(grid, settings.but(runtime="simulation"))
    if settings.data.path or settings.dataset != "demo":
        log.warning("Each site reads its own file, so data.path and dataset do not apply.")
    registered = {}
    if not grid._insecure:  # without TLS nodes register themselves, and may never come back
        # A grid shows only the nodes that are online.
        control = ControlHttpClient.from_server_address(grid._addr, False, grid._cert, [])
        with closing(control):
            nodes = control.ListNodes(ListNodesRequest()).nodes_info
        registered = {
            node.node_id: node.name or f"node {node.node_id}"
            for node in nodes
            if node.status != "unregistered"
        }
    return coordinate(grid, settings.but(runtime="deployment"), registered)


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
    return compose(overrides, base=None)
