"""A real SuperLink and Ray, running a small app that reports what it sees."""

import ipaddress
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from fl_app.errors import UserError
from fl_app.runtimes import bundle, simulation
from fl_app.settings import Settings

SERVER_APP = """
import json, pathlib, time
from flwr.app import Message, RecordDict
from flwr.serverapp import ServerApp
from flwr.supercore.exit import add_exit_handler

app = ServerApp()

@app.main()
def main(grid, context):
    settings = json.loads(context.run_config["settings"])
    if settings["dataset"] == "mistake":
        print("Error: no such column")
    if settings["dataset"] in ("mistake", "bug"):
        raise ValueError("out of range")
    while len(nodes := list(grid.get_node_ids())) < (settings["num_nodes"] or 2):
        time.sleep(0.05)
    replies = grid.send_and_receive([Message(RecordDict(), n, "train") for n in nodes], timeout=200)
    seen = [dict(reply.content["seen"]) for reply in replies]
    if settings["output"]:
        add_exit_handler(pathlib.Path(settings["output"]).touch, run_before_force_exit=True)
    print("seen", json.dumps([settings["dataset"], seen]))
    if settings["output"]:
        time.sleep(200)
"""
CLIENT_APP = """
import os
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()

@app.train()
def train(message, context):
    import plugin
    seen = ConfigRecord({"data": os.environ["FL_APP_DATA_DIR"], "plugin": plugin.__file__})
    return Message(RecordDict({"seen": seen}), reply_to=message)
"""
COMMAND = """
import pathlib, sys
from fl_app.runtimes import bundle, simulation
from fl_app.settings import Settings

bundle.PACKAGE = pathlib.Path("probe")
run = Settings.model_construct(dataset="", num_nodes=1, output=sys.argv[1])
simulation.run(run, lambda line: print(line, flush=True))
"""
IDLE_COMMAND = """
import time
from fl_app.runtimes.simulation import own_superlink

with own_superlink() as link:
    print(link.environment["FLWR_HOME"], flush=True)
    time.sleep(200)
"""


@pytest.fixture(autouse=True)
def probe(tmp_path, monkeypatch):
    files = {
        "probe/__init__.py": "",
        "probe/server_app.py": SERVER_APP,
        "probe/client_app.py": CLIENT_APP,
        "plugins/plugin.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(bundle, "PACKAGE", tmp_path / "probe")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.setenv("PYTHONPATH", "plugins")
    monkeypatch.setenv("FL_APP_DATA_DIR", "data")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def settings(dataset="", num_nodes=None):
    return Settings.model_construct(dataset=dataset, num_nodes=num_nodes, output=None)


def survivors(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return list(filter(alive, processes))


def test_a_run_gets_its_settings_and_environment_stays_on_loopback_and_leaves_nothing(tmp_path):
    (tmp_path / "fl_app").mkdir()
    (tmp_path / "fl_app" / "__init__.py").write_text("raise ImportError('a stale package')")
    text = "a \"b\" 'c' \\d\\\\ e=f\n\t${g} Schadenhöhe 😀 .toml"
    earlier = set(psutil.Process().children(recursive=True))
    reports, started, hosts = [], set(), set()

    def on_line(line):
        if line.startswith("seen "):
            reports.append(json.loads(line.removeprefix("seen ")))
        for process in set(psutil.Process().children(recursive=True)) - earlier:
            started.add(process)
            with suppress(psutil.Error):
                hosts.update(c.laddr.ip for c in process.net_connections() if c.status == "LISTEN")

    simulation.run(settings(text, num_nodes=3), on_line)
    seen = {"data": str(tmp_path / "data"), "plugin": str(tmp_path / "plugins" / "plugin.py")}
    assert reports == [[text, [seen] * 3]]
    assert hosts and all(ipaddress.ip_address(h.removeprefix("::ffff:")).is_loopback for h in hosts)
    assert started and not survivors(started)


@pytest.mark.parametrize(
    ("failure", "message"),
    [("mistake", "^no such column$"), ("bug", "(?s)did not complete.*ValueError: out of range")],
)
def test_a_failed_run_raises_its_reason(failure, message):
    with pytest.raises(UserError, match=message):
        simulation.run(settings(failure), print)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_command_lets_the_app_save_and_leaves_no_process(tmp_path, stop):
    saved = tmp_path / "saved"
    with psutil.Popen([sys.executable, "-c", COMMAND, saved], stdout=subprocess.PIPE) as command:
        assert any(line.startswith(b"seen ") for line in command.stdout)
        started = command.children(recursive=True)
        command.send_signal(stop)
        assert command.wait(60) != 0
    assert started and not survivors(started)
    assert saved.exists()


def test_the_superlink_ends_even_if_the_command_is_killed_outright():
    with psutil.Popen([sys.executable, "-c", IDLE_COMMAND], stdout=subprocess.PIPE) as command:
        home = command.stdout.readline().decode().strip()
        started = command.children(recursive=True)
        command.kill()
    assert len(started) >= 2 and not survivors(started)
    shutil.rmtree(home)


def test_a_crashed_superlink_fails_the_run_and_leaves_no_process():
    earlier, started = set(psutil.Process().children()), []

    def crash(line):
        if not started:
            (superlink,) = set(psutil.Process().children()) - earlier
            started.extend(superlink.children(recursive=True))
            superlink.kill()

    with pytest.raises(UserError, match="no answer from the SuperLink"):
        simulation.run(settings(), crash)
    assert len(started) >= 2 and not survivors(started)
