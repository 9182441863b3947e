"""Runs that are disturbed at random moments end with the undisturbed model."""

import random
import threading
import time
from itertools import count

import numpy as np
import pandas as pd
import pytest

from fl_app.runtimes.services import is_alive

pytestmark = pytest.mark.deploy

# Twenty for each model. Most of the test's time goes into restarting what was killed.
FAULTS = ["site"] * 6 + ["command"] * 2 + ["server app"] * 2 + ["superlink"] * 2 + ["reset"] * 8
MODELS = {
    "trees": ["model=trees"],
    "network": ["model=mlp", "rounds=150", "patience=null"],
}
LONGEST_SILENCE = 45


class Operator:
    """Keeps a run going: resumes it when it fails, and starts another when it has completed."""

    def __init__(self, deployment, name, settings):
        self.deployment = deployment
        self.completed = []
        self.silence = 0.0
        self._settings = settings
        self._outputs = (f"{name}-{number}" for number in count())
        self._start_anew()

    def tend(self):
        status = self.run.process.poll()
        if status is None:
            return
        assert "Traceback" not in self.run.output
        assert status == 0 or self.disturbed, self.run.output
        self.deployment.start()
        if status == 0:
            self.completed.append(self.output)
            self._start_anew()
        elif (self.deployment.server.folder / self.output / "config.yaml").exists():
            self._start(f"resume={self.output}")
        else:
            self._start_anew()

    def wait_for_rounds(self, rounds):
        """Or until the command has ended."""
        site = self.deployment.sites["alder"]
        target = site.output.count("Training round") + rounds
        while site.output.count("Training round") < target and self.run.process.poll() is None:
            time.sleep(0.01)

    def _start_anew(self):
        self.output = next(self._outputs)
        self._start(*self._settings, "dp=none", "deadline=120", f"output={self.output}")

    def _start(self, *overrides):
        self.disturbed = False  # by something that the command cannot outlast
        self.run = self.deployment.train(*overrides)
        threading.Thread(target=self._listen, args=[self.run], daemon=True).start()

    def _listen(self, run):
        size, heard_at = 0, time.monotonic()
        # Not `poll`, which would record the status 0 if the test's thread reaps the process first.
        while is_alive(run.process):
            if run.log.stat().st_size > size:
                size, heard_at = run.log.stat().st_size, time.monotonic()
            self.silence = max(self.silence, time.monotonic() - heard_at)
            time.sleep(0.2)


def inflict(fault, operator, chance):
    deployment = operator.deployment
    if fault == "reset":
        deployment.reset_connections()
    elif fault == "site":
        deployment.sites[chance.choice(sorted(deployment.sites))].kill()
        deployment.start()
    else:
        operator.disturbed = True
        if fault == "command":
            operator.run.kill()
        elif fault == "superlink":
            deployment.superlink().kill()
            deployment.service.finish(1)
        else:
            for process in deployment.server_apps():
                process.kill()
        operator.run.process.wait(120)


def losses(deployment, output):
    """Of every round, since the model is only that of the best one."""
    return pd.read_csv(deployment.server.folder / output / "metrics.csv")[
        "validation_loss"
    ].tolist()


@pytest.mark.parametrize("model", MODELS)
def test_twenty_faults_change_nothing_and_no_run_falls_silent(deployment, model):
    deployment.train(*MODELS[model], "dp=none", f"output={model}").finish()
    chance = random.Random(model)
    operator = Operator(deployment, model, MODELS[model])
    for fault in chance.sample(FAULTS, len(FAULTS)):
        operator.tend()
        operator.wait_for_rounds(chance.randint(1, 15))
        while operator.run.process.poll() is not None:  # it has completed first
            operator.tend()
            operator.wait_for_rounds(1)
        time.sleep(chance.uniform(0, 0.05))
        inflict(fault, operator, chance)
    operator.tend()
    operator.run.finish()
    for output in [*operator.completed, operator.output]:
        assert np.array_equal(deployment.weights(output), deployment.weights(model))
        assert losses(deployment, output) == losses(deployment, model)
    for machine in deployment.machines.values():
        last = max((machine.folder / "kit" / "runs").iterdir())
        assert np.array_equal(deployment.weights(last / "shared"), deployment.weights(model))
        assert (last / "model").is_dir() and (machine.folder / "kit" / "latest").exists()
    assert operator.silence < LONGEST_SILENCE
