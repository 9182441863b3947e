"""`runtime=simulation`, on a real SuperLink and Ray."""

import ipaddress
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from fl_app import api
from fl_app.errors import UserError
from fl_app.server.checkpoint import CHECKPOINT, load_checkpoint

BANKS = Path(__file__).parents[2] / "data" / "banks"
IDLE_COMMAND = """
import time
from fl_app.runtimes.simulation import own_superlink

with own_superlink() as link:
    print(link.environment["FLWR_HOME"], flush=True)
    time.sleep(200)
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def survivors(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return list(filter(alive, processes))


def gap(one, other):
    return np.abs(
        load_checkpoint(one.folder)[1].arrays["weights"]
        - load_checkpoint(other.folder)[1].arrays["weights"]
    ).max()


def test_two_supernodes_give_the_local_weights():
    folder = shutil.copytree(BANKS, "a \"b\" 'c' \\d e=f ${g} Schadenhöhe 😀 .toml")
    settings = "task=fraud", f"data.path={folder}", "data.label=fraud", "model.dropout=0"
    local = api.train(*settings, "rounds=3")
    assert gap(local, api.train(*settings, "rounds=3", "runtime=simulation", "num_nodes=2")) < 1e-4


@pytest.mark.slow
def test_three_supernodes_resume_a_local_run_to_the_local_weights():
    settings = "task=spam", "data.size=600", "model.dropout=0", "clients_per_round=3"
    begun = api.train(*settings, "rounds=1")
    ended = api.train(f"resume={begun.folder}", "rounds=4", "runtime=simulation", "num_nodes=3")
    assert gap(api.train(*settings, "rounds=4"), ended) < 1e-4


@pytest.mark.slow
def test_a_node_s_mistake_fails_the_run_with_its_sentence():
    with pytest.raises(UserError, match=r'^data\.label: .* has no column "nope"[^\n]*$'):
        api.train("task=fraud", "data.label=nope", "runtime=simulation", "num_nodes=1")


@pytest.mark.slow
def test_a_run_stays_on_loopback_and_ctrl_c_leaves_a_checkpoint_and_no_process(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    settings = ["task=fraud", "rounds=100000", "runtime=simulation", "num_nodes=1", "output=run"]
    with psutil.Popen(
        [sys.executable, "-m", "fl_app", "train", *settings], stderr=subprocess.PIPE, text=True
    ) as command:
        run = tmp_path / "run"
        while not ((run / CHECKPOINT).exists() and load_checkpoint(run)[1].round):
            assert command.poll() is None
            time.sleep(0.2)
        started, hosts = command.children(recursive=True), set()
        for process in started:
            with suppress(psutil.Error):
                hosts.update(c.laddr.ip for c in process.net_connections() if c.status == "LISTEN")
        command.send_signal(signal.SIGINT)
        assert f"resume={run}" in command.stderr.read()
        assert command.wait() == 130
    assert hosts and all(ipaddress.ip_address(h.removeprefix("::ffff:")).is_loopback for h in hosts)
    assert not survivors(started)
    rounds = load_checkpoint(run)[1].round + 1
    assert api.train("resume=run", "runtime=local", f"rounds={rounds}").result["rounds"] == rounds


@pytest.mark.slow
def test_the_superlink_ends_even_if_the_command_is_killed_outright():
    with psutil.Popen([sys.executable, "-c", IDLE_COMMAND], stdout=subprocess.PIPE) as command:
        home = command.stdout.readline().decode().strip()
        started = command.children(recursive=True)
        command.kill()
    assert len(started) >= 3 and not survivors(started)
    shutil.rmtree(home)
