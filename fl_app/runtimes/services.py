"""Other programs, such as Flower's SuperLink, that must end when the command does."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import psutil

from fl_app.errors import UserError
from fl_app.runtimes import supervisor

HOST = "127.0.0.1"
START_SECONDS = 120


def superlink(
    options: Sequence[str], port: int, environment: dict[str, str], log: Path
) -> AbstractContextManager[psutil.Popen]:
    command = ["flower-superlink", f"--host={HOST}", f"--port={port}", *options]
    command += ["--disable-runtime-dependency-installation"]
    return service(command, (HOST, port), environment, log)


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
            if not _listens(process, address):
                name, tail = Path(command[0]).name, log.read_text()[-2000:]
                raise UserError(f"{name} did not start; its log ends:\n{tail}")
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
    for name in ("PYTHONPATH", "FL_APP_DATA_DIR"):
        if value := os.environ.get(name):
            paths = value.split(os.pathsep) if name == "PYTHONPATH" else [value]
            environment[name] = os.pathsep.join(str(Path(p).expanduser().absolute()) for p in paths)
    return environment


def bypass_proxy() -> None:
    """Flower's HTTP clients, here and in the children, would send loopback traffic to a proxy."""
    exempt = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")).split(",")
    if not {HOST, "*"} & set(exempt):
        os.environ["no_proxy"] = ",".join(filter(None, [*exempt, HOST]))


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends Python without running any clean-up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def _listens(process: psutil.Popen, address: tuple[str, int]) -> bool:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(address, timeout=1):
            return True
        time.sleep(0.05)
    return False
