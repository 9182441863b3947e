"""Submit a run to a SuperLink and follow it to its end, for simulation and deployment alike.

This uses the client behind `flwr run`. The command itself costs over a second per call, and its
exit code does not tell whether the run failed.
"""

import hashlib
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from queue import Empty, SimpleQueue

import httpx
from click import ClickException
from flwr.cli.flower_config import read_superlink_connection
from flwr.cli.typing import SuperLinkConnection
from flwr.common.serde import user_config_to_proto
from flwr.proto.control_pb2 import (
    ListRunsRequest,
    StartRunRequest,
    StopRunRequest,
    StreamLogsRequest,
)
from flwr.proto.fab_pb2 import Fab
from flwr.proto.federation_config_pb2 import SimulationConfig
from flwr.proto.run_pb2 import RunStatus
from flwr.supercore.control import ControlHttpClient

from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.runtimes import services
from fl_app.runtimes.flower import bundle

CONNECTION = "deployment"  # the name under which `fl-app serve` tells Flower of its SuperLink
START_SECONDS = 120
QUIET_SECONDS = 5
MISTAKE = "Error: "  # how the ServerApp starts the line that reports a UserError
COLOUR = re.compile(r"\x1b\[[\d;]*m")


class NoSuperLink(UserError):
    """The run, if it began, had no chance to say how to go on."""


def deploy(settings: Settings, on_line: Callable[[str], None]) -> None:
    """Run the app on the SuperLink that `settings.connection` names in Flower's config."""
    name = settings.connection or CONNECTION
    try:
        connection = read_superlink_connection(name)
    except ClickException as error:
        raise UserError(
            f"Flower has no usable connection named {name}; start the server's kit on this "
            "machine as this user, or give connection=."
        ) from error
    if str(connection.address or ":").startswith(":"):
        raise UserError(f"connection={name} is a simulation; use runtime=simulation for that.")
    services.bypass_proxy()
    with services.exit_on_sigterm():
        submit(settings, connection, on_line)


def control_client(connection: SuperLinkConnection) -> ControlHttpClient:
    path = connection.root_certificates
    try:
        authority = Path(path).read_bytes() if path else None
    except OSError as error:
        raise UserError(f"Cannot read the connection's {path}: {error.strerror}.") from None
    return ControlHttpClient.from_server_address(
        str(connection.address), connection.insecure, authority, interceptors=[]
    )


def submit(
    settings: Settings,
    connection: SuperLinkConnection,
    on_line: Callable[[str], None],
    simulation: SimulationConfig | None = None,
) -> None:
    """Run the app, passing each line of its log to `on_line`. Fails unless the run completes."""
    content = bundle.build()
    request = StartRunRequest(
        fab=Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content),
        override_config=user_config_to_proto({"settings": settings.model_dump_json()}),
        federation=connection.federation or "",
        override_federation_config=simulation,
    )
    try:
        with closing(control_client(connection)) as client:
            _follow(client, client.StartRun(request).run_id, on_line)
    except httpx.HTTPStatusError as error:
        raise UserError(
            f"the SuperLink at {connection.address} refused: {error.response.text}"
        ) from error
    except httpx.HTTPError as error:
        raise NoSuperLink(
            f"no answer from the SuperLink at {connection.address} ({error}); is it running?"
        ) from error


def _follow(client: ControlHttpClient, run_id: int, on_line: Callable[[str], None]) -> None:
    mistake, tail = None, deque[str](maxlen=20)
    try:
        for line in _log(client, run_id):
            if line.startswith(MISTAKE):
                mistake = line.removeprefix(MISTAKE)
            elif mistake is None:  # what follows a mistake is Flower's traceback of it
                tail.append(line)
                on_line(line)
        status = _status(client, run_id)
    finally:
        # Nobody is watching any more, so the run must not go on. A finished one refuses this.
        with suppress(httpx.HTTPError):
            client.StopRun(StopRunRequest(run_id=run_id))
    if status.sub_status != "completed":
        outcome = f"the run did not complete ({status.details or status.sub_status or 'no log'})"
        raise UserError(mistake or "\n".join([f"{outcome}; its log ends:", *tail]))


def _status(client: ControlHttpClient, run_id: int) -> RunStatus:
    return client.ListRuns(ListRunsRequest(run_id=run_id)).run_dict[run_id].status


def _log(client: ControlHttpClient, run_id: int) -> Iterator[str]:
    """The run's log. Flower's stream has no deadline, so silence is checked against the status."""
    chunks: SimpleQueue[str | None] = SimpleQueue()

    def receive() -> None:
        try:
            with suppress(httpx.HTTPError):  # the status will tell what went wrong
                for response in client.StreamLogs(StreamLogsRequest(run_id=run_id)):
                    chunks.put(response.log_output)
        finally:
            chunks.put(None)

    threading.Thread(target=receive, daemon=True).start()
    deadline, unfinished = time.monotonic() + START_SECONDS, ""
    while True:
        try:
            chunk = chunks.get(timeout=QUIET_SECONDS)
        except Empty:
            if _status(client, run_id).status == "pending" and time.monotonic() > deadline:
                raise UserError(
                    f"the SuperLink did not start the run in {START_SECONDS} s"
                ) from None
            continue
        if chunk is None:
            break
        *lines, unfinished = COLOUR.sub("", unfinished + chunk).split("\n")
        yield from lines
    if unfinished:
        yield unfinished
