"""Going on with a run that was stopped."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from fl_app import api
from fl_app.errors import UserError
from fl_app.runtimes.local import LocalGrid
from fl_app.server.checkpoint import load_checkpoint

PAYMENTS = Path(__file__).parents[2] / "data" / "payments.csv"
# Forks, so that PyTorch is imported once. Each kill comes at a random point of a round or a save.
KILLER = """
import os, random, signal, sys, threading, time
from fl_app import api
from fl_app.server import rounds
from fl_app.server import training
from fl_app.runtimes import local

rounds.Rounds.checkpoint_seconds, advance = 0, rounds.Rounds.advance
overrides, kills = [*sys.argv[1:], "output=killed"], 0

def doomed(self, state):
    started, state = time.monotonic(), advance(self, state)
    delay = random.expovariate(1 / (3 * (time.monotonic() - started)))
    if state.round % 4 == 0 and random.random() < 0.7:
        threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
    return state

rounds.Rounds.advance = doomed
while True:
    if not (child := os.fork()):
        api.train(*overrides)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        break
    overrides, kills = ["resume=killed"], kills + 1
print(kills)
sys.exit(status)
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run():
    shutil.copy(PAYMENTS, "own.csv")
    return api.train(
        "task=fraud", "data.path=own.csv", "data.label=fraud", "rounds=2", "output=run"
    )


@pytest.mark.slow
def test_a_run_killed_at_random_moments_resumes_to_identical_weights():
    settings = ["task=fraud", f"data.path={PAYMENTS}", "data.label=fraud", "data.client=bank"]
    settings += ["strategy=fedadam", "clients_per_round=3", "model.dropout=0.2", "rounds=80"]
    assert int(subprocess.check_output([sys.executable, "-c", KILLER, *settings])) >= 3
    whole = api.train(*settings)
    killed = api.Run(Path("killed"), {})
    for run in (whole, killed):
        assert run.metrics.index.tolist() == list(range(1, 81))
    assert whole.metrics.drop(columns="seconds").equals(killed.metrics.drop(columns="seconds"))
    one, other = (run.folder / "model" / "weights.safetensors" for run in (whole, killed))
    assert one.read_bytes() == other.read_bytes()


def test_resume_follows_a_moved_file_but_refuses_a_changed_one(run):
    moved = Path("own.csv").rename("moved.csv")
    assert api.train("resume=run", "data.path=moved.csv", "rounds=3").result["rounds"] == 3
    moved.write_text(moved.read_text().replace("shop", "online", 1))
    with pytest.raises(UserError, match="data has changed"):
        api.train("resume=run", "rounds=4")
    assert Path("run/result.json").exists()


@pytest.mark.parametrize("change", ["model.max_depth=3", "seed=1", "data.drop=hour"])
def test_resume_refuses_changed_settings(run, change):
    with pytest.raises(UserError, match="cannot go on with"):
        api.train("resume=run", change)


def test_resume_refuses_a_run_that_is_still_going_on(run, monkeypatch):
    monkeypatch.setattr("fl_app.server.coordinator.HANDOVER_SECONDS", 0)
    with FileLock("run/.lock"), pytest.raises(UserError, match="still going on"):
        api.train("resume=run")


def test_ctrl_c_leaves_the_last_finished_round(federate, tmp_path):
    def interrupt(message, reply):
        if '"round":3' in message.content["ask"]["request"]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        federate("data.size=500", "rounds=5", "output=run", grid=LocalGrid(1, interrupt))
    assert load_checkpoint(tmp_path / "run")[1].round == 2
    resumed, whole = federate("resume=run"), federate("data.size=500", "rounds=5")
    assert resumed.model.weights.tobytes() == whole.model.weights.tobytes()
