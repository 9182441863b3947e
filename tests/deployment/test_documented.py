"""The docs' deployment commands, taken from the pages and run in order on one machine."""

import json
import re
import sys
import time

import pytest

from fl_app.runtimes.services import free_port
from tests import manual
from tests.manual import ROOT, Check

WALK_THROUGH = "docs/start.md", "docs/deployment.md"  # the second goes on from the first


class Reader:
    """Types a page's commands, and does what its prose says between them."""

    def __init__(self, machine):
        self.machine = machine
        self.port = free_port()
        self.services = {}  # by kit: the command that started it, and its process
        self.run_folder = None
        self.first_run = None  # which waits for the owners
        (machine.folder / "data").symlink_to(ROOT / "data")

    def type(self, command):
        words = [self._filled_in(word) for word in manual.shortened(command)]
        if words[0].startswith("kits/"):
            self._start(words[0].split("/")[1], *words)
        elif words[0] == "flower-supernode":
            self._replace_a_site(words)
        elif words[-1] == "id=ID":
            self._approve(words)
        elif words[0] == "flwr" or words[1] in ("train", "check"):
            self._ask_the_sites(words)
        elif words[1] == "endpoint":
            self.machine.start(*words).expect("Listening on").stop()
        elif words[1] == "stop" and words[2:]:
            self.machine.run(*words)
            self.services[words[2].removeprefix("kits/")][1].process.wait(60)
        else:
            self.machine.run(*words)

    def _filled_in(self, word):
        if word == ".":
            return self.machine.network.app
        if word == "port=8000":
            return f"port={free_port()}"
        if word == "run=RUN":
            return f"run={(self.machine.folder / 'kits/alder/latest').resolve().name}"
        word = re.sub(r"localhost(:8443)?$", f"localhost:{self.port}", word)
        return word.replace("RUN_DIR", str(self.run_folder))

    def _start(self, kit, *words):
        self.services[kit] = words, self.machine.start(*words)

    def _wait_for_services(self):
        """A site that an earlier command has stopped is started again."""
        for kit, (words, program) in list(self.services.items()):
            if program.process.poll() is not None:
                self._start(kit, *words)
        for words, program in self.services.values():
            if words[0].startswith("kits/"):
                program.expect("Sites can connect" if "server" in words[0] else "waits for runs")

    def _ask_the_sites(self, words):
        self._wait_for_services()
        if not self.first_run:
            self.first_run = self.machine.start(*words).expect("waits for its owner")
            return
        printed = self.machine.run(*words)
        if words[1] != "check" and "--detach" not in words:
            self._note_run(printed)

    def _note_run(self, printed):
        assert "test AUC" in printed
        self.run_folder = re.search(r"[Rr]un folder: (.*)", printed)[1]

    def _approve(self, words):
        """Each owner types the page's command for its own kit, and sees the same code."""
        codes = set()
        for kit in self.services.keys() - {"server"}:
            command = *words[:2], f"kits/{kit}"
            shown = self.machine.run(*command)
            codes.add(re.search(r"code is (\S+)", shown)[1])
            self.machine.run(*command, re.search(r"id=\S+", shown)[0])
        assert len(codes) == 1
        self._note_run(self.first_run.finish())

    def _replace_a_site(self, words):
        kit = re.search(r"kits/(\w+)", " ".join(words))[1]
        self.services[kit][1].stop()
        self._wait_until(kit, online=False)
        self._start(kit, *words, f"--port={free_port()}")
        self._wait_until(kit, online=True)

    def _wait_until(self, kit, online):
        for _ in range(60):
            sites = json.loads(self.machine.run("fl-app", "status", "--json"))["sites"]
            if any(site["name"] == kit and site["online"] == online for site in sites):
                return
            time.sleep(1)
        pytest.fail(f"{kit} is not {'online' if online else 'offline'}")

    def stop(self):
        for _, program in reversed(self.services.values()):
            program.stop()


def walked_commands():
    found = [
        command for page in WALK_THROUGH for command in manual.commands(page, Check.DEPLOYMENT)
    ]
    return list(dict.fromkeys(map(tuple, found)))


@pytest.mark.deploy
def test_the_walk_through_runs_in_order(network):
    reader = Reader(network.machine("walk-through"))
    for command in walked_commands():
        reader.type(command)
    reader.stop()
    assert reader.run_folder


@pytest.mark.deploy
def test_the_benchmark_of_deployed_rounds_runs(network):
    machine = network.machine("benchmark")
    command = sys.executable, "-m", "benchmarks.deployed", "kits"
    assert "3 kits |" in machine.run(*command, PYTHONPATH=str(ROOT))


def test_no_other_page_has_a_command_that_these_tests_leave_out():
    walked = walked_commands()
    for command in manual.all_commands(Check.DEPLOYMENT):
        assert command in walked or command[-1] == "benchmarks.deployed"
