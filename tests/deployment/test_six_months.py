"""Three kits, and one bank's endpoint on its `latest`, through half a year of retraining."""

import subprocess
import sys
import time
from contextlib import suppress

import httpx
import numpy as np
import pytest

import fl_app
from fl_app.data.transactions import transactions
from fl_app.errors import UserError
from fl_app.inference.saved_model import ModelSpec
from fl_app.node.site import approvals

pytestmark = pytest.mark.deploy

ROLES = "data.time=time", "data.entity=card", "data.amount=amount", "data.counterparty=merchant"
NEW_SITE, BAD_LABELS, ROLLBACK, KILLS = 3, 4, 5, (2, 5)  # the months in which they happen


def seven_months():
    """Generated payments, and the month of each from 1."""
    export = transactions(20_000).astype(dict.fromkeys(["card", "merchant", "category"], "str"))
    start = export["time"].min()
    times = (start + 1.75 * (export["time"] - start)).dt.floor("s")
    return export.assign(time=times.astype("str")), times.dt.month


class Endpoint:
    def __init__(self, run, memory):
        self.command = [sys.executable, "-m", "fl_app", "endpoint", f"run={run}", "port=0"]
        self.command.append(f"memory={memory}")
        self.process, self.served = None, set()

    def start(self, *options):
        self.process = subprocess.Popen(
            [*self.command, *options], stdout=subprocess.PIPE, text=True
        )
        self.address = self.process.stdout.readline().split()[-1]

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.communicate()

    def post(self, route, frame):
        rows = frame.to_dict("records")
        response = httpx.post(self.address + route, json=rows, timeout=120, trust_env=False)
        assert response.status_code == 200, response.text
        return response.json()

    def await_model(self, checksum):
        deadline = time.monotonic() + 60
        while True:
            model = httpx.get(self.address + "/health", timeout=60, trust_env=False).json()["model"]
            self.served.add(model)
            if model == checksum:
                return
            assert time.monotonic() < deadline
            time.sleep(0.1)


def stream(endpoint, payments, kills):
    """Each payment's score. Some requests are sent twice, and one across a kill."""
    scores = []
    for number, first in enumerate(range(0, len(payments), 40)):
        request = payments[first : first + 40]
        scores += [row["p_1"] for row in endpoint.post("/predict", request)]
        if kills and number == 6:
            endpoint.kill()
            endpoint.start()
        if number % 5 == 0:
            (again,) = endpoint.post("/predict", request[-1:])
            assert again["p_1"] == pytest.approx(scores[-1], rel=1e-4)
    return scores


def finish_with_approvals(deployment, *settings):
    """Train, while each owner agrees to what waits, such as a new site."""
    run, deadline = deployment.train(*settings), time.monotonic() + 300
    while run.process.poll() is None:
        assert time.monotonic() < deadline, run.output
        for machine in deployment.machines.values():
            review = approvals.waiting(machine.folder / "kit")
            if review:
                assert not review.failure
                with suppress(UserError):  # it has been approved meanwhile
                    approvals.approve(machine.folder / "kit", review.id)
        time.sleep(0.2)
    run.finish()


def test_the_bad_model_is_never_served_and_every_score_is_that_of_predict(
    provisioned, tmp_path, request
):
    export, months = seven_months()
    is_alder = export["bank"] == "alder"
    own = export[is_alder].drop(columns="bank")
    alder = provisioned.machines["alder"]
    latest = alder.folder / "kit" / "latest"
    endpoint = Endpoint(latest, tmp_path / "memory.sqlite")
    request.addfinalizer(endpoint.kill)
    current = {}

    for month in range(1, 7):
        if month == NEW_SITE:
            provisioned.provision("add=elm")
            provisioned.machines["elm"] = provisioned.hand_over("elm")
        for name, machine in provisioned.machines.items():
            rows = export[(export["bank"] == name) & (months <= month)].drop(columns="bank")
            if month == BAD_LABELS:
                rows["fraud"] = 1 - rows["fraud"]
            rows.to_csv(machine.folder / "own.csv", index=False)
            if name not in provisioned.sites:
                provisioned.start_site(name, *ROLES)
        provisioned.start()
        before = set((alder.folder / "kit" / "runs").glob("*"))
        finish_with_approvals(provisioned, "dp=none", "rounds=15", f"output=month{month}")
        assert len(provisioned.result(f"month{month}")["sites"]) == 3 + (month >= NEW_SITE)
        (new,) = set((alder.folder / "kit" / "runs").glob("*")) - before
        if month == BAD_LABELS:
            bad = ModelSpec.load(new / "model").checksum
        if month == ROLLBACK:
            assert latest.resolve() != current[1]
            alder.run("fl-app", "promote", "kit", f"run={current[1].name}")
        current[month] = latest.resolve()

        if month == 1:
            endpoint.start(f"history={alder.folder / 'own.csv'}")
        endpoint.await_model(ModelSpec.load(latest / "model").checksum)
        earlier, arriving = own[months[is_alder] <= month], own[months[is_alder] == month + 1]
        unlabelled = arriving.drop(columns="fraud")
        scores = stream(endpoint, unlabelled, kills=month in KILLS)
        expected = fl_app.load(latest).predict(unlabelled, history=earlier)["p_1"]
        np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-7)
        for first in range(0, len(arriving), 1000):
            endpoint.post("/labels", arriving[first : first + 1000])

    assert bad not in endpoint.served and current[BAD_LABELS] == current[BAD_LABELS - 1]
    assert current[ROLLBACK] == current[1] != current[6]
