"""Flower's Simulation Runtime, on a SuperLink that lives as long as the command."""

import os
import signal
import site
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from fl_app.errors import UserError
from fl_app.runtimes import tether
from fl_app.settings import Settings

HOST = "127.0.0.1"
START_SECONDS = 120
STOP_SECONDS = 10


@dataclass(frozen=True)
class SuperLink:
    address: str
    environment: dict[str, str]  # under which `flwr` commands use this SuperLink


def run(settings: Settings, on_line: Callable[[str], None]) -> None:
    with own_superlink() as link:
        # Imported only now, while the SuperLink is busy starting its own helper.
        from flwr.cli.typing import SuperLinkConnection
        from flwr.proto.federation_config_pb2 import SimulationConfig

        from fl_app.runtimes.superlink import submit

        nodes = settings.num_nodes or 2
        simulation = SimulationConfig(num_supernodes=nodes, client_resources_num_cpus=1)
        if link.environment["RAY_ADDRESS"] == "local":
            # Flower starts a worker per CPU, and each one loads PyTorch and the data.
            simulation.init_args_num_cpus = min(nodes, os.cpu_count() or 1)
        connection = SuperLinkConnection("simulation", address=link.address, insecure=True)
        submit(settings, connection, on_line, simulation)


@contextmanager
def own_superlink() -> Iterator[SuperLink]:
    """A simulation SuperLink on loopback, which ends with the block, as do Ray's processes."""
    # Flower's HTTP clients, here and in the children, would send loopback traffic to a proxy.
    exempt = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")).split(",")
    if not {HOST, "*"} & set(exempt):
        os.environ["no_proxy"] = ",".join(filter(None, [*exempt, HOST]))

    # In /tmp, because Ray's sockets lie deep inside and their paths may have only 103 bytes.
    with _exit_on_sigterm(), TemporaryDirectory(prefix="fl-app-", dir="/tmp") as folder:
        home, port = Path(folder), _free_port()
        link = SuperLink(f"{HOST}:{port}", _environment(home))
        (home / "config.toml").write_text(
            '[superlink]\ndefault = "simulation"\n'
            f'[superlink.simulation]\naddress = "{link.address}"\ninsecure = true\n'
        )
        # Ray's workers prefer packages in their working directory to the bundle's, so it is empty.
        (home / "empty").mkdir()
        command = [sys.executable, "-m", tether.__name__, "--insecure", "--simulation"]
        command += [f"--host={HOST}", f"--port={port}", "--disable-runtime-dependency-installation"]
        with (
            (home / "superlink.log").open("w") as log,
            psutil.Popen(
                command,
                cwd=home / "empty",
                env=link.environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C comes to us alone, and we stop the run first
            ) as process,
        ):
            superexecs = []
            try:
                _await_port(process, port, Path(log.name))
                superexecs = process.children()  # known now, in case the SuperLink crashes
                yield link
            except (KeyboardInterrupt, SystemExit):
                _interrupt_runs(superexecs)
                raise
            finally:
                tether.kill_sessions([process, *superexecs])


def _environment(home: Path) -> dict[str, str]:
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # or Ray hides the GPUs from `device=cuda`
    }
    for name in ("PYTHONPATH", "FL_APP_DATA_DIR"):
        if value := os.environ.get(name):
            paths = value.split(os.pathsep) if name == "PYTHONPATH" else [value]
            environment[name] = os.pathsep.join(str(Path(p).expanduser().absolute()) for p in paths)
    if (os.environ.get("RAY_ADDRESS") or "local") == "local":
        environment |= _private_ray(home)
    return environment


def _private_ray(home: Path) -> dict[str, str]:
    # Even with usage statistics off, Ray asks the cloud providers' metadata addresses where it is
    # running, unless it finds this file in the home folder.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ADDRESS": "local",  # not whichever cluster was last started on this machine
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on loopback
        "RAY_TMPDIR": str(home),
        # Flower's workers need an environment of their own, so prestarted ones go unused.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends Python without running any clean-up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def _await_port(process: psutil.Popen, port: int, log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((HOST, port), timeout=1):
            return
        time.sleep(0.05)
    raise UserError(f"Flower's SuperLink did not start; its log ends:\n{log.read_text()[-2000:]}")


def _interrupt_runs(superexecs: list[psutil.Process]) -> None:
    """Let the runs' exit handlers work. Left alone, a stopped run may take 20 s to notice."""
    deadline = time.monotonic() + STOP_SECONDS
    with suppress(psutil.NoSuchProcess):
        for run in [run for superexec in superexecs for run in superexec.children()]:
            run.send_signal(signal.SIGINT)
            # Flower does not reap its runs, so one that has ended stays a zombie.
            while run.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.05)
