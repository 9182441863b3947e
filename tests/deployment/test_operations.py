"""A deployment from day to day: seeing and stopping runs, and what goes wrong around them.

Its kits have format 1.
"""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest

from fl_app.runtimes.services import free_port

pytestmark = pytest.mark.deploy

NAMES = ["alder", "birch", "cedar"]
ENDLESS = "model=mlp", "dp=none", "rounds=100000", "patience=null"
TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "
# `fl-app` with a clock that is ahead by the seconds in the file `ahead`.
WRONG_CLOCK = """
import datetime, pathlib, time
from flwr.supernode import node_auth_http_interceptor as signer
from fl_app.__main__ import program

true_time = time.time
time.time = lambda: true_time() + float(pathlib.Path("ahead").read_text() or 0)
signer.now = lambda: datetime.datetime.fromtimestamp(time.time(), datetime.UTC)
program()
"""


@contextmanager
def small_disk(folder, megabytes):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("only root can mount a small disk")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with suppress(OSError), (disk / "filler").open("wb", buffering=0) as file:
        while file.write(bytes(4096)):
            pass


def site_status(deployment, name):
    return json.loads(deployment.machines[name].run("fl-app", "status", "kit", "--json"))


def test_a_site_waits_for_its_server_and_a_damaged_database_is_made_anew(provisioned):
    for config in provisioned.network.folder.glob("**/kit*/**/s*.toml"):  # as 0.1.0 wrote them
        config.write_text(config.read_text().replace("format = 2", "format = 1"))
        config.with_name("ledger.json").unlink(missing_ok=True)
    site = provisioned.start_site("alder").expect("does not answer")
    state = provisioned.server.folder / "kits" / "server" / "state"
    state.mkdir()
    (state / "superlink.db").write_text("damaged" * 1000)
    provisioned.start()
    assert provisioned.sites["alder"] is site
    assert "superlink.db was damaged" in provisioned.service.output
    assert re.search(TIME + "alder is connected", site.output)


def test_check_names_each_site_s_objection_and_spends_nothing(deployment):
    check = "fl-app", "check", "task=fraud", "model=mlp"
    private = "dp=record", "dp.epsilon=1", "data.classes=0,1"
    assert "alder waits for its owner" in deployment.server.run(*check, *private, status=1)
    assert "Every site is ready" in deployment.server.run(*check, *private)
    deployment.sites["cedar"].stop()
    output = deployment.server.run(*check, "dp=none", "data.columns=amuont", status=1)
    assert "cedar is offline" in output
    for name in ("alder", "birch"):
        assert f'{name} could not answer: data.columns: its file has no column "amuont"' in output
    assert "nearest" not in output
    status = site_status(deployment, "alder")
    assert status["budget"]["spent"] == {} and status["runs"] == []
    assert not (deployment.server.folder / "outputs").exists()
    assert not [run for run in deployment.status()["runs"] if run["status"] == "completed"]


def test_a_detached_run_can_be_seen_and_stopped(deployment):
    deployment.train_until_round(20, *ENDLESS, "--detach", "output=detached").finish()
    deployment.sites["birch"].process.suspend()
    time.sleep(2)
    status = deployment.status()
    assert status["sites"] == [{"name": name, "online": True} for name in NAMES]
    run = status["runs"][-1]
    assert (run["status"], run["waiting_for"], run["rounds"]) == ("running", ["birch"], 100000)
    assert run["round"] >= 10
    assert re.search("waiting for +birch", deployment.server.run("fl-app", "status"))

    assert f"resume={run['folder']}" in deployment.server.run("fl-app", "stop")
    assert not deployment.server_apps()
    assert deployment.status()["runs"][-1]["status"] == "stopped"
    deployment.service.expect("detached has ended as stopped")
    deployment.sites["birch"].process.resume()  # its answer is now too late, which it survives
    for site in deployment.sites.values():
        site.expect("was stopped")
        assert site.process.poll() is None
    assert site_status(deployment, "birch")["runs"][-1]["status"] == "stopped"


def test_a_run_ends_with_its_killed_command(deployment):
    run = deployment.train_until_round(5, *ENDLESS, "output=orphan")
    (server_app,) = deployment.server_apps()
    run.kill()
    time.sleep(1)
    rounds = deployment.sites["alder"].output.count("Training round")
    psutil.wait_procs([server_app], timeout=10)
    assert not deployment.server_apps()
    assert deployment.sites["alder"].output.count("Training round") == rounds
    assert (deployment.server.folder / "orphan" / "metrics.csv").exists()


def test_outages_and_a_wrong_clock_are_told_each_time_and_sigterm_leaves_a_hint(deployment):
    ahead = deployment.machines["cedar"].folder / "ahead"
    ahead.write_text("0")
    cedar = deployment.start_site(
        "cedar", command=[sys.executable, "-c", WRONG_CLOCK, "site", "kit"]
    )
    run = deployment.train_until_round(5, *ENDLESS, "output=outages")
    ahead.write_text("20")
    cedar.expect("s ahead of the server's")
    ahead.write_text("0")
    cedar.expect("Training round", after=len(cedar.output))
    assert "No usable answer" not in run.output

    for _ in range(2):
        seen = len(run.output)
        deployment.sites["birch"].stop()
        run.expect("No usable answer from birch", seen)
        deployment.start_site("birch").expect("Training round")
    run.process.terminate()
    assert re.search(TIME + "Warning: Stopped.* resume=", run.finish(128 + signal.SIGTERM))
    assert deployment.machines["cedar"].run("fl-app", "stop", "kit") == "The site has stopped.\n"
    cedar.finish(0)  # so that neither systemd nor Docker starts it again


def test_connection_resets_cost_no_private_round(deployment):
    private = "model=mlp", "dp=record", "dp.epsilon=1", "data.classes=0,1", "dp.sample_rate=1"
    run = deployment.train_until_round(1, *private, "rounds=40", "output=resets")
    for _ in range(10):
        deployment.reset_connections()
        time.sleep(0.2)
    assert "No usable answer" not in run.finish()
    status = site_status(deployment, "alder")
    epsilon = deployment.result("resets")["privacy"]["epsilon"]
    assert status["budget"]["spent"]["record"] == pytest.approx(epsilon)
    assert status["model_run"] == status["runs"][-1]["run"]


def test_a_default_run_waits_for_a_site_s_approval_and_is_delivered_again_for_free(deployment):
    alder = deployment.machines["alder"]
    deployment.start_site("alder", "approve-runs=true")
    run = deployment.train("output=approved").expect("alder waits for its owner")
    (pending,) = site_status(deployment, "alder")["pending"]
    alder.run("fl-app", "approve", "kit", f"id={pending['id']}")
    run.finish()
    spent = site_status(deployment, "alder")["budget"]["spent"]
    deployment.resume("approved")
    status = site_status(deployment, "alder")
    assert status["budget"]["spent"] == spent and not status["pending"]
    assert deployment.result("approved")["model_at"] == NAMES
    deployment.sites["alder"].stop()


def test_a_site_that_falls_silent_is_named_and_the_deadline_holds(deployment):
    run = deployment.train_until_round(5, *ENDLESS, "deadline=2", "output=silent")
    deployment.sites["birch"].process.suspend()
    started = time.monotonic()
    output = run.finish(1)
    waited = time.monotonic() - started
    deployment.sites["birch"].kill()
    assert "Waiting for birch" in output
    assert "birch did not answer within deadline=2 s" in output
    assert waited < 45


def test_a_site_with_a_full_disk_is_named_keeps_no_part_and_can_get_the_model_later(deployment):
    with small_disk(deployment.network.folder / "site-disk", 4) as disk:
        kit = deployment.machines["cedar"].folder / "kit"
        for file in [*kit.glob("*.json"), kit / "signing.key"]:
            shutil.copy(file, disk)
        cedar = deployment.start_site("cedar", f"folder={disk}")
        settings = "model=mlp", "dp=none", "rounds=60", "patience=null"
        run = deployment.train_until_round(2, *settings, "output=undelivered")
        fill(disk)
        assert re.search("cedar could not answer: .*No space left", run.finish())
        assert deployment.result("undelivered")["model_at"] == ["alder", "birch"]
        assert not list(disk.glob("runs/**/model"))
        assert not (disk / "latest").exists()

        (disk / "filler").unlink()
        deployment.resume("undelivered")
        assert deployment.result("undelivered")["model_at"] == NAMES
        assert np.array_equal(
            deployment.weights(disk / "latest" / "shared"), deployment.weights("undelivered")
        )
        cedar.stop()


def test_a_server_says_that_its_disk_is_full(network):
    with small_disk(network.folder / "server-disk", 32) as disk:
        machine = network.machine("cramped")
        machine.run("fl-app", "provision", f"server=localhost:{free_port()}", f"output={disk}")
        server = machine.start(disk / "server" / "start").expect("Sites can connect")
        run = machine.start("fl-app", "train", "task=fraud", "runtime=deployment", "dp=none")
        run.expect("The run has started")
        fill(disk)
        server.expect("is full")
        assert "is full; free some space" in run.finish(1)
        again = machine.run("fl-app", "train", "task=fraud", "runtime=deployment", status=1)
        assert "is full; free some space" in again
        server.stop()
