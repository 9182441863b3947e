"""Flower's Simulation Runtime, on a SuperLink that lives as long as the command."""

import os
import site
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import tomli_w

from fl_app.config.settings import Settings
from fl_app.runtimes import services
from fl_app.runtimes.signals import exit_on_sigterm


@dataclass(frozen=True)
class SuperLink:
    """A running SuperLink."""

    address: str
    environment: dict[str, str]  # under which `flwr` commands use this SuperLink


def run(settings: Settings) -> None:
    """Start a SuperLink, and run the app on it to its end."""
    with own_superlink() as link:
        # Imported only now, while the SuperLink is busy starting its own helper.
        from fl_app.runtimes.flower import submission

        nodes = settings.num_nodes or 2
        cpus = None
        if link.environment["RAY_ADDRESS"] == "local":
            # Flower starts a worker per CPU, and each one loads PyTorch and the data.
            cpus = min(nodes, os.cpu_count() or 1)
        submission.simulate(settings, link.address, nodes, cpus)


@contextmanager
def own_superlink() -> Iterator[SuperLink]:
    """A simulation SuperLink on loopback, which ends with the block, as do Ray's processes."""
    # In /tmp, because Ray's sockets lie deep inside and their paths may have only 103 bytes.
    with exit_on_sigterm(), TemporaryDirectory(prefix="fl-app-", dir="/tmp") as folder:
        home = Path(folder)
        port = services.free_port()
        link = SuperLink(f"{services.LOOPBACK}:{port}", _environment(home))
        connections = {
            "default": "simulation",
            "simulation": {"address": link.address, "insecure": True},
        }
        (home / "config.toml").write_text(tomli_w.dumps({"superlink": connections}))
        # Ray's workers prefer packages in their working directory to the bundle's, so it has none.
        (home / "work").mkdir()
        log = home / "work" / "superlink.log"
        command = ["flower-superlink", "--insecure", "--simulation"]
        with services.superlink(command, port, link.environment, log):
            yield link


def _environment(home: Path) -> dict[str, str]:
    environment = services.flower_environment(home) | {
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # or Ray hides the GPUs from `device=cuda`
    }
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
