"""Other programs, such as Flower's SuperLink, that must end when the command does."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import psutil

from fl_app.errors import UserError
from fl_app.runtimes import supervisor

LOOPBACK = "127.0.0.1"
START_SECONDS = 120
_LEAST_FREE_BYTES = 8 * 2**20


def superlink(
    command: Sequence[str], port: int, environment: dict[str, str], log: Path
) -> AbstractContextManager[psutil.Popen]:
    """A SuperLink on loopback that installs nothing, as a `service`."""
    options = [f"--host={LOOPBACK}", f"--port={port}", "--disable-runtime-dependency-installation"]
    return service([*command, *options], (LOOPBACK, port), environment, log)


@contextmanager
def service(
    command: Sequence[str], address: tuple[str, int], environment: dict[str, str], log: Path
) -> Iterator[psutil.Popen]:
    """A program that runs beside its log. The block begins once it listens at `address`."""
    with (
        log.open("a") as output,
        psutil.Popen(
            [sys.executable, "-P", supervisor.__file__, *command],
            cwd=log.parent,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,  # a line for every request
            stderr=output,
            start_new_session=True,  # Ctrl-C comes to us alone, and we stop the run first
        ) as process,
    ):
        members = [process]
        try:
            if not _comes_to_listen(process, address):
                check_disk(log.parent)
                tail = log.read_text()[-2000:]
                raise UserError(f"{log.stem} did not start; its log ends:\n{tail}")
            members += process.children(recursive=True)  # known now, in case it crashes
            yield process
        finally:
            supervisor.kill_sessions(members)


def flower_environment(home: Path) -> dict[str, str]:
    """Ours, fit for processes that start in another folder, and without Flower's telemetry."""
    bypass_proxy()
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.5",
    }
    if os.environ.get("PYTHONPATH"):
        paths = os.environ["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(map(_absolute, paths))
    if os.environ.get("FL_APP_DATA_DIR"):
        environment["FL_APP_DATA_DIR"] = _absolute(os.environ["FL_APP_DATA_DIR"])
    return environment


def bypass_proxy() -> None:
    """Flower's HTTP clients, here and in the children, would send loopback traffic to a proxy."""
    exempt = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")).split(",")
    if not {LOOPBACK, "*"} & set(exempt):
        os.environ["no_proxy"] = ",".join(filter(None, [*exempt, LOOPBACK]))


def check_disk(folder: Path) -> None:
    """Name a full disk, which Flower would report only as an internal error."""
    if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise UserError(f"The disk that holds {folder} is full; free some space.")


def is_alive(process: psutil.Process) -> bool:
    """Whether a process still runs. One that has ended may stay listed until its parent looks."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port() -> int:
    """A port on loopback on which nothing listens."""
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _comes_to_listen(process: psutil.Popen, address: tuple[str, int]) -> bool:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(address, timeout=1):
            return True
        time.sleep(0.05)
    return False
