"""Submit a run to a SuperLink and follow it to its end, for simulation and deployment alike."""

import logging
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from queue import Empty, SimpleQueue

import httpx
import psutil
import tomli_w
from flwr.app import UserConfig
from flwr.cli.build import build_fab_from_files
from flwr.proto.federation_config_pb2 import SimulationConfig

from fl_app.config.loading import CONF
from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.log import facts, log, log_event, read_record
from fl_app.runtimes import services
from fl_app.runtimes.flower.control import CONNECTION, Connection, Control, RunLost
from fl_app.runtimes.signals import exit_on_sigterm

PACKAGE = Path(__file__).parents[2]

_START_SECONDS = 120
_QUIET_SECONDS = 3  # after which we look whether the run is still there
_REMINDER_SECONDS = 30
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def build_bundle() -> bytes:
    """Code and conf/ only: settings travel beside it, so its hash identifies the code."""
    files: dict[str, bytes | Path] = {"pyproject.toml": _pyproject().encode()}
    for name, folder, pattern in [("fl_app", PACKAGE, "*.py"), ("conf", CONF, "*.yaml")]:
        for path in folder.rglob(pattern):
            files[f"{name}/{path.relative_to(folder).as_posix()}"] = path
    content, _ = build_fab_from_files(files)
    return content


def _pyproject() -> str:
    """It names no dependencies, so Flower installs none and the apps use their environment."""
    app = {
        "publisher": "fl-app",
        "components": {"serverapp": "fl_app.server_app:app", "clientapp": "fl_app.client_app:app"},
        # `command` is the id of the process with which the run must end, or 0.
        "config": {"settings": "", "command": 0, "check": False},
    }
    project = {"name": "fl-app", "version": version("fl-app")}
    return tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})


def deploy(settings: Settings) -> None:
    """Run the app on the SuperLink that `settings.connection` names in Flower's config."""
    with _hinting_at_resume(settings), _submitted(settings, command=os.getpid()) as follower:
        follower.follow()


def deploy_detached(settings: Settings) -> None:
    """Like `deploy`, but return as soon as the SuperLink has the run."""
    with _submitted(settings):
        pass


def check(settings: Settings) -> None:
    """Like `deploy`, but only ask the sites whether they allow the run."""
    with _submitted(settings, command=os.getpid(), check=True) as follower:
        follower.follow()


def simulate(settings: Settings, address: str, nodes: int, cpus: int | None) -> None:
    """Run the app on a simulation SuperLink. `cpus` limits a Ray that starts for this run."""
    simulation = SimulationConfig(
        num_supernodes=nodes, client_resources_num_cpus=1, init_args_num_cpus=cpus
    )
    config: UserConfig = {"settings": settings.model_dump_json()}
    connection = Connection(address, insecure=True)
    with _hinting_at_resume(settings), connection.open() as control:
        run_id = control.start(build_bundle(), config, simulation=simulation)
        _RunFollower(connection, control, run_id, deployed=False).follow()


@contextmanager
def _submitted(settings: Settings, **more_config: int) -> Iterator["_RunFollower"]:
    connection = Connection.named(settings.connection or CONNECTION)
    config: UserConfig = {"settings": settings.model_dump_json(), **more_config}
    connection.check_disk()
    try:
        with exit_on_sigterm(), connection.open() as control:
            run_id = control.start(build_bundle(), config, connection.federation)
            log_event(f"The SuperLink at {connection.address} has taken the run.")
            yield _RunFollower(connection, control, run_id, deployed=True)
    except RunLost:
        connection.check_disk()  # the likeliest reason why the SuperLink gives no better one
        raise


@contextmanager
def _hinting_at_resume(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit, RunLost):
        if Path(str(settings.output), "config.yaml").exists():
            log_event(f"Stopped; go on with resume={settings.output}", logging.WARNING)
        raise


class _RunFollower:
    """Logs a run's records in this process, and notices when the run is gone."""

    def __init__(
        self, connection: Connection, control: Control, run_id: int, deployed: bool
    ) -> None:
        self._deployed = deployed
        self._connection = connection
        self._control = control
        self._run_id = run_id
        self._started_at = time.monotonic()
        self._heard_at = self._started_at
        self._server_app: psutil.Process | None = None
        self._mistake: str | None = None
        self._completed = False  # only a simulation says so itself
        self._other_output = deque[str](maxlen=20)

    def follow(self) -> None:
        """Return once the run has completed, and fail if it ends in any other way."""
        try:
            for line in self._lines():
                self._handle_line(line)
                # Flower needs seconds to wind Ray down, which the command is about to end anyway.
                if self._completed:
                    return
                if self._mistake and not self._deployed:
                    raise UserError(self._mistake)
            run = self._control.run(self._run_id)
        finally:
            with suppress(httpx.HTTPError):  # nobody watches any more, so it must not go on
                self._control.stop(self._run_id)
        if run.status == "completed":
            return
        if self._mistake:
            raise UserError(self._mistake)
        if run.status == "stopped":
            raise RunLost("The run was stopped.")
        reason = f"The run did not complete ({run.details or run.status}); its log ends:"
        raise RunLost("\n".join([reason, *self._other_output]))

    def _handle_line(self, line: str) -> None:
        record = read_record(line)
        if record is None:
            self._other_output.append(_COLOUR.sub("", line))
            return
        self._heard_at = time.monotonic()
        known = facts(record)
        if self._deployed:  # each line is news; only a simulation's workers repeat one another
            known["event"] = True
        if "process" in known:
            with suppress(psutil.NoSuchProcess):
                self._server_app = psutil.Process(known["process"])
        if "fatal" in known:
            self._mistake = known["fatal"]
        elif "completed" in known:
            self._completed = True
        elif log.isEnabledFor(record.levelno):
            log.handle(record)

    def _lines(self) -> Iterator[str]:
        """Flower's stream has no deadline, so a thread reads it while we watch the run."""
        pieces: SimpleQueue[str | None] = SimpleQueue()
        threading.Thread(target=self._receive, args=[pieces], daemon=True).start()
        unfinished = ""
        while True:
            try:
                piece = pieces.get(timeout=_QUIET_SECONDS)
            except Empty:
                self._check_run_is_alive()
                continue
            if piece is None:
                break
            *lines, unfinished = (unfinished + piece).split("\n")
            yield from lines
        if unfinished:
            yield unfinished

    def _receive(self, pieces: SimpleQueue[str | None]) -> None:
        try:
            with suppress(httpx.HTTPError):  # the run's status will tell what went wrong
                for piece in self._control.output(self._run_id):
                    pieces.put(piece)
        finally:
            pieces.put(None)

    def _check_run_is_alive(self) -> None:
        self._connection.check_disk()
        died = self._server_app and not services.is_alive(self._server_app)
        run = self._control.run(self._run_id)
        if died and not run.ended:  # Flower would notice only after a minute
            raise RunLost("The run's process on the server has died, perhaps for lack of memory.")
        now = time.monotonic()
        if run.status == "pending" and now > self._started_at + _START_SECONDS:
            raise RunLost(f"The SuperLink did not start the run within {_START_SECONDS} s.")
        if now > self._heard_at + _REMINDER_SECONDS:
            self._heard_at = now
            log_event(f"No news for {_REMINDER_SECONDS} s; the run is {run.status}.")
