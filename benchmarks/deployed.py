"""Time deployed rounds, each case on a SuperLink of its own behind the proxy.

python -m benchmarks.deployed [kits] [supernodes] [stock] [twenty] [trees]

A round lasts from one training message at a site to the next, so it includes evaluation.
"""

import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import cycle, islice, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.link import Link
from fl_app.deployment import kits
from fl_app.node.site import approvals
from fl_app.runtimes import services
from fl_app.runtimes.signals import exit_on_sigterm

HERE = Path(__file__).parent
FILES = sorted((HERE.parent / "data" / "banks").glob("*.csv"))
POLICY = {"data.label": "fraud", "require-dp": "false"}
EXACT = "task=fraud", "dp=none"
CHECKS = 10
DELAY_SECONDS = 0.05  # each way


class Program:
    """A process whose lines of output are kept with their times."""

    def __init__(self, stack: ExitStack, *command: object) -> None:
        self.lines: list[tuple[float, str]] = []
        self._process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        stack.callback(self._process.wait)
        stack.callback(self._process.terminate)
        threading.Thread(target=self._read, daemon=True).start()

    def times(self, text: str) -> list[float]:
        """When each line with this text came."""
        return [moment for moment, line in self.lines if text in line]

    def cpu_seconds(self) -> float:
        """What it and its descendants have used so far, those that have ended included."""
        process = psutil.Process(self._process.pid)
        seconds = 0.0
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                used = member.cpu_times()
                seconds += used.user + used.system + used.children_user + used.children_system
        return seconds

    def wait_for(self, text: str) -> None:
        """Return once a line has this text."""
        while not self.times(text):
            if self._process.poll() is not None:
                raise SystemExit("".join(line for _, line in self.lines))
            time.sleep(0.1)

    def _read(self) -> None:
        for line in self._process.stdout:
            self.lines.append((time.monotonic(), line))


class Deployment:
    """A running server, and for each file a kit whose config starts with `policy`."""

    def __init__(self, stack: ExitStack, files: Sequence[Path], policy: dict[str, str]) -> None:
        self._stack = stack
        self._policy = policy
        self.folder = Path(stack.enter_context(TemporaryDirectory(prefix="fl-app-benchmark-")))
        os.environ.update(services.flower_environment(self.folder), OMP_NUM_THREADS="1")
        self.port = services.free_port()
        self._address = f"{services.LOOPBACK}:{self.port}"
        self._files = {f"site{number}": file for number, file in enumerate(files)}
        self.kits = [self.folder / name for name in self._files]
        kits.provision(self.folder, self._address, list(self._files), policy)
        self.server = Program(stack, self.folder / "server" / "start")
        self.server.wait_for("Sites can connect")

    def start_kits(self, addresses: list[str] | None = None) -> list[Program]:
        """Start every site."""
        sites = []
        addresses = addresses or [self._address] * len(self._files)
        for (name, file), address in zip(self._files.items(), addresses, strict=True):
            start = self.folder / name / "start"
            sites.append(Program(self._stack, start, file, f"server={address}"))
        for site in sites:
            site.wait_for("waits for runs")
        return sites

    def start_supernodes(self) -> Program:
        """Start Flower's own SuperNode for every site, and return the first."""
        nodes = [Program(self._stack, *self._supernode(name)) for name in self._files]
        return nodes[0]

    def train(self, *settings: str) -> float:
        """The seconds that the command takes."""
        started = time.monotonic()
        run("fl-app", "train", "runtime=deployment", *settings, f"output={self.folder}/run")
        return time.monotonic() - started

    def approve(self, *settings: str) -> None:
        """A check shows each site the roster, so that its owner can agree before the timing."""
        for _ in range(CHECKS):  # a SuperNode may not have joined yet
            command = "fl-app", "check", *settings
            checked = subprocess.run(command, capture_output=True, text=True)
            if all(map(approvals.waiting, self.kits)):
                break
        else:
            raise SystemExit(checked.stdout + checked.stderr)
        for folder in self.kits:
            approvals.approve(folder, approvals.waiting(folder).id)

    def _supernode(self, name: str) -> list[str]:
        kit = self.folder / name
        config = self._policy | {"name": name, "data.path": self._files[name], "folder": kit}
        return [
            "flower-supernode",
            f"--superlink={self._address}",
            f"--root-certificates={kit}/ca.crt",
            f"--auth-supernode-private-key={kit}/site.key",
            f"--port={services.free_port()}",
            "--node-config=" + " ".join(f'{key}="{value}"' for key, value in config.items()),
        ]


def run(*command: object) -> None:
    """Run a command, and show its output only if it fails."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)


def on_samples(stack: ExitStack, sites: int) -> Deployment:
    """Sites that share the sample files, allow exact sums and log each round."""
    os.environ["FL_APP_VERBOSE"] = "1"
    return Deployment(stack, list(islice(cycle(FILES), sites)), POLICY)


def train_exactly(deployment: Deployment, *settings: str) -> float:
    """The seconds that a run without DP takes."""
    deployment.approve(*EXACT, *settings)
    return deployment.train(*EXACT, *settings)


def report(case: str, site: Program, remark: str = "") -> None:
    """Print a row for the rounds that this site has seen."""
    seconds = [after - before for before, after in pairwise(site.times("Training round"))]
    spread = f"{min(seconds):.3f} to {max(seconds):.3f}"
    print(f"| {case} | {statistics.median(seconds):.3f} | {spread} | {remark} |", flush=True)


def from_kits(stack: ExitStack, sites: int = 3) -> None:
    """Secure rounds of the network."""
    deployment = on_samples(stack, sites)
    site = deployment.start_kits()[0]
    train_exactly(deployment, "model=mlp", "rounds=30", "patience=null")
    report(f"fl-app, secure, {sites} kits", site)


def on_supernodes(stack: ExitStack) -> None:
    """The same on Flower's own nodes."""
    deployment = on_samples(stack, 3)
    site = deployment.start_supernodes()
    train_exactly(deployment, "model=mlp", "rounds=4")
    report("fl-app, secure, 3 SuperNodes", site)


def stock(stack: ExitStack) -> None:
    """Flower's own FedAvg, unprotected."""
    site = on_samples(stack, 3).start_supernodes()
    run("flwr", "run", HERE / "deployed_stock", "deployment", "--stream", "-c", "rounds=4 sites=3")
    report("stock FedAvg, unprotected, 3 SuperNodes", site)


def trees(stack: ExitStack) -> None:
    """A whole run of the default trees, over slow links."""
    deployment = on_samples(stack, 3)
    links = [Link(deployment.port, DELAY_SECONDS) for _ in range(3)]
    site = deployment.start_kits([link.address for link in links])[0]
    seconds = train_exactly(deployment, "model=trees")
    sent, received = (links[0].bytes[direction] / 1e6 for direction in ("up", "down"))
    remark = (
        f"{len(site.times('Training round'))} rounds, {seconds:.0f} s in all; "
        f"a site sends {sent:.1f} MB and receives {received:.1f} MB"
    )
    report("trees, secure, 3 kits, 50 ms each way", site, remark)


CASES = {
    "kits": from_kits,
    "supernodes": on_supernodes,
    "stock": stock,
    "twenty": lambda stack: from_kits(stack, 20),
    "trees": trees,
}

if __name__ == "__main__":
    print("| case | median seconds a round | range | |\n|---|---|---|---|")
    for chosen in sys.argv[1:] or CASES:
        with exit_on_sigterm(), ExitStack() as programs:
            CASES[chosen](programs)
