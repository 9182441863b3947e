"""Machines for the tests: network namespaces with no route out, or else this one's loopback."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from fl_app.errors import UserError
from fl_app.node.site import approvals
from fl_app.runtimes.services import free_port

ROOT = Path(__file__).parents[2]
BANKS = ROOT / "data" / "banks"
NAMES = ("alder", "birch", "cedar")
PATIENCE = 300
LISTENING = """
import json, psutil, sys
sockets = psutil.Process(int(sys.argv[1])).net_connections()
print(json.dumps([socket.laddr for socket in sockets if socket.status == "LISTEN"]))
"""


class Program:
    """A process whose output is in a file."""

    def __init__(self, command, folder, environment):
        self.log = folder / f"{secrets.token_hex(4)}.log"
        with self.log.open("w") as file:
            self.process = psutil.Popen(
                command, cwd=folder, env=environment, stdout=file, stderr=file
            )

    @property
    def output(self):
        return self.log.read_text()

    def expect(self, text, after=0):
        deadline = time.monotonic() + PATIENCE
        while (running := self.process.poll() is None) and text not in self.output[after:]:
            assert time.monotonic() < deadline, self.output
            time.sleep(0.02)
        assert running or text in self.output[after:], self.output
        return self

    def finish(self, status=0):
        assert self.process.wait(PATIENCE) == status, self.output
        return self.output

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Ask it to end. Returns the processes that it leaves behind."""
        if self.process.poll() is not None:
            return []
        family = [self.process, *self.process.children(recursive=True)]
        self.process.terminate()
        with suppress(psutil.TimeoutExpired):
            self.process.wait(30)
        survivors = []
        for member in family:
            with suppress(psutil.NoSuchProcess):
                if member.is_running() and member.status() != psutil.STATUS_ZOMBIE:
                    survivors.append(member.cmdline())
                    member.kill()
        return survivors


@dataclass
class Machine:
    address: str
    folder: Path
    prefix: list[str]
    network: "Network"

    def start(self, *command, **variables):
        home = {"HOME": str(self.folder), "FLWR_HOME": str(self.folder / ".flwr")}
        environment = self.network.environment | home | variables
        program = Program([*self.prefix, *map(str, command)], self.folder, environment)
        self.network.programs.append(program)
        return program

    def run(self, *command, status=0, **variables):
        return self.start(*command, **variables).finish(status)

    def listening(self, process):
        return json.loads(self.run(sys.executable, "-c", LISTENING, process.pid))


class Network:
    def __init__(self, folder):
        self.folder, self.programs, self.namespaces = folder, [], []
        # A copy, so that an edit during the tests cannot make the machines' code differ.
        self.app = folder / "app"
        for part in ("fl_app", "conf"):
            shutil.copytree(ROOT / part, self.app / part)
        shutil.copy(ROOT / "pyproject.toml", self.app)
        path = [str(Path(sys.executable).parent), *os.get_exec_path(), "/usr/sbin"]
        self.environment = {
            name: value for name, value in os.environ.items() if "proxy" not in name.lower()
        } | {"PATH": os.pathsep.join(path), "PYTHONPATH": str(self.app), "OMP_NUM_THREADS": "1"}
        self.environment["FL_APP_VERBOSE"] = "1"  # the tests time their faults by a site's rounds
        # Ray notes its cluster's address here, and any later `flwr run` would try to join it.
        self._ray = TemporaryDirectory(prefix="fl-app-", dir="/tmp")
        self.environment["RAY_TMPDIR"] = self._ray.name
        try:
            self._switch = self._namespace()
            self._ip(self._switch, "link add switch up type bridge")
            self.separate = True
        except (OSError, subprocess.CalledProcessError):
            self.separate = False

    def machine(self, name):
        (folder := self.folder / name).mkdir()
        if not self.separate:
            return Machine("127.0.0.1", folder, [], self)
        own, number = self._namespace(), len(self.namespaces)
        self._ip(self._switch, f"link add port{number} type veth peer name eth0 netns {own}")
        self._ip(self._switch, f"link set port{number} master switch up")
        self._ip(own, f"address add 10.77.0.{number}/24 dev eth0")
        self._ip(own, "link set eth0 up")
        return Machine(f"10.77.0.{number}", folder, ["ip", "netns", "exec", own], self)

    def close(self):
        for program in reversed(self.programs):
            program.stop()
        for name in self.namespaces:
            self._ip(None, f"netns delete {name}")
        self._ray.cleanup()

    def _namespace(self):
        name = f"fl-app-{secrets.token_hex(4)}"
        self._ip(None, f"netns add {name}")
        self.namespaces.append(name)
        self._ip(name, "link set lo up")
        return name

    def _ip(self, namespace, arguments):
        command = ["ip", *(["-netns", namespace] if namespace else []), *arguments.split()]
        subprocess.run(command, check=True, capture_output=True, env=self.environment)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    # In a background job Ctrl-C is ignored, and children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    network = Network(tmp_path_factory.mktemp("network"))
    ended = threading.Event()
    owners = threading.Thread(target=approve_contracts, args=(network.folder, ended))
    owners.start()
    yield network
    ended.set()
    owners.join()
    network.close()


def approve_contracts(machines, ended):
    """Play the owner of each machine's `kit`, who agrees to any contract but to no single run."""
    while not ended.wait(0.1):
        for file in [*machines.glob("*/kit/approvals.json"), *machines.glob("*/approvals.json")]:
            review = approvals.waiting(file.parent)
            if review and "contract" in review.reason and not review.settings:
                with suppress(UserError):  # something else waits by now
                    approvals.approve(file.parent, review.id)


class Deployment:
    """A server and three sites, set up from their kits as docs/deployment.md says."""

    def __init__(self, network):
        self.network = network
        self.port = free_port()
        self.server = network.machine("server")
        self.provision(
            f"server={self.server.address}:{self.port}",
            f"sites={','.join(NAMES)}",
            "task=fraud",
            "data.label=fraud",
        )
        self.machines = {name: self.hand_over(name) for name in NAMES}
        self.service = None
        self.sites = {}

    def provision(self, *options):
        self.server.run("fl-app", "provision", *options)

    def hand_over(self, name):
        machine = self.network.machine(name)
        shutil.move(self.server.folder / "kits" / name, machine.folder / "kit")
        shutil.copy(BANKS / f"{name}.csv", machine.folder / "own.csv")
        return machine

    def start(self):
        """Whatever is not running."""
        if not self.service or self.service.process.poll() is not None:
            self.service = self.server.start("kits/server/start")
        for name in self.machines:
            if name not in self.sites or self.sites[name].process.poll() is not None:
                self.start_site(name)
        self.service.expect("Sites can connect")
        for site in self.sites.values():
            site.expect("waits for runs")

    def start_site(self, name, *keys, command=("kit/start",)):
        if name in self.sites:
            self.sites[name].stop()
        self.sites[name] = self.machines[name].start(*command, "own.csv", "require-dp=false", *keys)
        return self.sites[name]

    def train(self, *overrides):
        return self.server.start("fl-app", "train", "task=fraud", "runtime=deployment", *overrides)

    def train_until_round(self, number, *overrides):
        """Returns while birch is training."""
        seen = len(self.sites["birch"].output)
        run = self.train(*overrides)
        deadline = time.monotonic() + PATIENCE
        while f"Training round {number} " not in self.sites["birch"].output[seen:]:
            assert run.process.poll() in (None, 0) and time.monotonic() < deadline, run.output
            time.sleep(0.02)
        return run

    def resume(self, output):
        return self.server.run("fl-app", "train", f"resume={output}")

    def status(self):
        return json.loads(self.server.run("fl-app", "status", "--json"))

    def superlink(self):
        return self._processes(lambda words: "".join(words[3:4]).endswith(".superlink"))[0]

    def server_apps(self):
        return self._processes(lambda words: "".join(words[1:2]).endswith("flwr-serverapp"))

    def reset_connections(self):
        """nginx replaces a dead worker at once, but every connection of the old one is gone."""
        for worker in self._processes(lambda words: "worker process" in " ".join(words)):
            worker.kill()

    def result(self, output):
        return json.loads((self.server.folder / output / "result.json").read_text())

    def weights(self, output):
        """Of a run folder on the server, or of one given by its absolute path."""
        tensors = load_file(self.server.folder / output / "model" / "weights.safetensors")
        return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])

    def _processes(self, matches):
        found = []
        for process in self.service.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if matches(process.cmdline()):
                    found.append(process)
        return found


@pytest.fixture(scope="module")
def provisioned(network):
    return Deployment(network)


@pytest.fixture
def deployment(provisioned):
    provisioned.start()
    return provisioned
