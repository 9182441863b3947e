"""A server and three sites, set up from their kits as docs/deployment.md says."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fl_app import api
from fl_app.deployment import authority
from fl_app.node.site.ledger import Ledger
from fl_app.privacy.accounting import epsilon
from fl_app.runtimes.services import free_port

pytestmark = pytest.mark.deploy

BANKS = Path(__file__).parents[2] / "data" / "banks"
NAMES = ("alder", "birch", "cedar")
# Rounds long enough to be interrupted in the middle.
LONG = ("model=mlp", "dp=none", "rounds=4", "client.epochs=50", "client.lr=0.01")
PROBE = """
import http.client, json, socket, ssl, sys
host, port, superlink, *paths = sys.argv[1:]
context, statuses = ssl.create_default_context(cafile="kit/ca.crt"), {}
for path in paths:
    connection = http.client.HTTPSConnection(host, int(port), context=context)
    connection.request("POST", path, b"", {"Content-Type": "application/protobuf"})
    reply = connection.getresponse()
    statuses[path] = [reply.status, b"nginx" in reply.read()]
print(json.dumps([statuses, socket.socket().connect_ex((host, int(superlink))) == 0]))
"""


@pytest.fixture(scope="module")
def undisturbed(provisioned):
    provisioned.start()
    provisioned.train(*LONG, "output=undisturbed").finish()
    return provisioned.weights("undisturbed")


def test_a_secure_run_equals_its_simulation_and_each_site_can_use_the_model(deployment, tmp_path):
    settings = "model=mlp", "dp=none", "rounds=3", "model.dropout=0"
    assert "with alder, birch, cedar." in deployment.train(*settings, "output=first").finish()
    result = deployment.result("first")
    assert result["secure_sum"] and result["sites"] == list(NAMES)
    (tmp_path / "files").mkdir()
    for name in NAMES:
        shutil.copy(BANKS / f"{name}.csv", tmp_path / "files")
    files = f"data.path={tmp_path}/files", "data.label=fraud"
    local = api.train("task=fraud", *files, *settings, f"output={tmp_path}/run")
    assert result["best_round"] == 3
    assert np.abs(deployment.weights(local.folder) - deployment.weights("first")).max() < 1e-4

    assert result["model_at"] == list(NAMES)
    for name, machine in deployment.machines.items():
        deployment.sites[name].expect("has completed")
        folder = machine.folder / "kit" / "latest"
        assert folder.resolve() == max((machine.folder / "kit" / "runs").iterdir()).resolve()
        assert np.array_equal(deployment.weights(folder / "shared"), deployment.weights("first"))
        assert json.loads((folder / "scorecard.json").read_text())["figures"]["auc"]["interval"]
    machine.run("fl-app", "predict", f"run={folder}", "input=own.csv", "output=scored.csv")
    scored, own = ((machine.folder / name).read_text() for name in ("scored.csv", "own.csv"))
    assert scored.count("\n") == own.count("\n")
    assert not list(deployment.server.folder.rglob("scorecard.json"))


def test_a_site_reaches_the_fleet_api_and_nothing_else(deployment):
    hidden = ["/health", "/docs", "/openapi.json"]
    for path in ("control/list-nodes", "runtime/acquire-task", "mailbox/collect"):
        hidden += [f"/v1/{path}", f"//v1/{path}", f"/v1/fleet/pull-messages/../../{path}"]
        hidden += [f"/v1/fleet/{up}{path}" for up in ("../", "%2e%2e/", "..%2f", "%252e%252e/")]
    ((host, port),) = deployment.server.listening(deployment.superlink())
    address = deployment.server.address, deployment.port
    fleet = ["/v1/fleet/pull-messages", "/v1/fleet/swap-messages", "/v1/fleet/get-run-status"]
    probe = sys.executable, "-c", PROBE, *address, port, *fleet, *hidden
    statuses, direct = json.loads(deployment.machines["alder"].run(*probe))
    assert [statuses.pop(path) for path in fleet] == [[401, False]] * 3
    assert statuses == {path: [404, True] for path in hidden}
    assert host == "127.0.0.1" and direct != deployment.network.separate
    assert deployment.machines["alder"].listening(deployment.sites["alder"].process) == []


def test_a_site_joins_with_its_own_key_and_wrong_keys_and_certificates_are_refused(deployment):
    key = deployment.network.folder / "elm.key"
    subprocess.run(
        ["ssh-keygen", "-q", "-t", "ecdsa", "-b", "384", "-N", "", "-f", key], check=True
    )
    deployment.provision("add=elm", f"key={key}.pub")
    elm = deployment.hand_over("elm")
    kit = elm.folder / "kit"
    assert not (kit / "site.key").exists()
    (kit / "site.key").write_bytes(authority.new_node_key()[0])
    assert "does not accept this site's key" in elm.run("kit/start", "own.csv", status=77)

    shutil.copy(key, kit / "site.key")
    (kit / "ca.crt").write_bytes(authority.certify(deployment.server.address)[0])
    assert "ca.crt does not vouch for" in elm.run("kit/start", "own.csv", status=1)

    shutil.copy(deployment.server.folder / "kits" / "server" / "ca.crt", kit)
    site = elm.start("kit/start", "own.csv").expect("waits for runs")
    other = deployment.server.folder / "kits" / "server" / "sites" / "alder.pub"
    intact = other.read_text()
    other.write_text("damaged")
    deployment.provision("revoke=elm")
    assert "does not accept this site's key" in site.finish(77)
    other.write_text(intact)
    assert "alder is revoked" not in deployment.service.output
    assert "does not accept this site's key" in elm.run("kit/start", "own.csv", status=77)


def test_a_site_killed_in_mid_round_rejoins_and_changes_nothing(deployment, undisturbed):
    run = deployment.train_until_round(2, *LONG, "output=site-killed")
    deployment.sites["birch"].kill()
    deployment.start()
    assert "No usable answer from birch" in run.finish()
    assert np.array_equal(deployment.weights("site-killed"), undisturbed)


def test_a_run_survives_a_killed_superlink_and_ctrl_c(deployment, undisturbed):
    run = deployment.train_until_round(2, *LONG, "output=resumed")
    deployment.superlink().kill()
    assert "superlink ended" in deployment.service.finish(1)
    assert "resume=" in run.finish(1)
    deployment.start()

    run = deployment.train_until_round(3, "resume=resumed")
    run.process.send_signal(signal.SIGINT)
    assert "resume=" in run.finish(130)
    assert not (deployment.server.folder / "resumed" / "result.json").exists()
    deployment.resume("resumed")
    assert np.array_equal(deployment.weights("resumed"), undisturbed)


def test_under_dp_a_run_goes_on_without_a_site_and_no_restart_forgets_budget(deployment):
    def spent(name):
        ledger = (deployment.machines[name].folder / "kit" / "ledger.json").read_bytes()
        (run,) = (run for run in Ledger.model_validate_json(ledger).runs.values() if run.releases)
        return epsilon(run.releases, 1e-5)

    run = deployment.train_until_round(2, "model=mlp", "rounds=10", "deadline=2", "output=private")
    deployment.sites["birch"].stop()
    assert "within deadline=2 s. The run goes on with alder, cedar." in run.finish()
    deployment.start()
    assert f"epsilon {spent('birch'):.3g} at delta" in deployment.sites["birch"].output
    stated = deployment.result("private")["privacy"]["epsilon"]
    assert 0 < spent("birch") < spent("alder") == pytest.approx(spent("cedar"))
    assert spent("alder") <= stated + 1e-6 and stated <= 4


def test_a_bad_row_is_quoted_in_the_site_s_log_and_nowhere_on_the_server(deployment):
    secret, cedar = "Jane Doe 4111-1111", deployment.machines["cedar"]
    file = Path(shutil.copy(cedar.folder / "own.csv", cedar.folder / "growing.csv"))
    deployment.sites["cedar"].stop()
    site = cedar.start("kit/start", file, "data.time=account_days", "require-dp=false")
    site.expect("waits for runs")
    file.write_text(f"{file.read_text()}56.22,14,5.3,{secret},1,shop,clothes,0\n")
    output = deployment.train("dp=none", "output=failed").finish(1)
    site.stop()
    assert "cedar could not answer; its own log says why." in output
    assert secret in site.output
    files = [path for path in deployment.server.folder.rglob("*") if path.is_file()]
    assert "superlink.db" in [path.name for path in files]
    assert not [path for path in files if secret.encode() in path.read_bytes()]


def test_without_the_secure_sum_a_quorum_goes_on(deployment):
    for name, site in deployment.sites.items():
        assert site.stop() == []
        arguments = "own.csv", "require-dp=false", "allow-unmasked=true"
        deployment.sites[name] = deployment.machines[name].start("kit/start", *arguments)
    run = deployment.train_until_round(2, *LONG, "secure_sum=false", "output=quorum")
    deployment.sites["birch"].stop()
    assert "No usable answer from birch" in run.finish()
    metrics = np.genfromtxt(
        deployment.server.folder / "quorum/metrics.csv", delimiter=",", names=True
    )
    assert metrics["clients"].tolist() == [3, 2, 2, 2]


def test_flwr_run_waits_for_every_site_and_takes_a_supernode_started_by_hand(deployment):
    deployment.sites["cedar"].stop()
    output = deployment.server.folder / "plain"
    config = f'model="mlp" num-server-rounds=1 output="{output}" overrides="dp=none"'
    app = deployment.network.app
    run = deployment.server.start("flwr", "run", app, "deployment", "--stream", "-c", config)
    run.expect("Waiting for cedar.")
    node = deployment.machines["cedar"].start(
        "flower-supernode",
        f"--superlink={deployment.server.address}:{deployment.port}",
        "--root-certificates=kit/ca.crt",
        "--auth-supernode-private-key=kit/site.key",
        f"--port={free_port()}",
        '--node-config=name="cedar" data.path="own.csv" data.label="fraud" folder="kit" '
        "require-dp=false",
    )
    assert "test AUC" in run.finish()
    result = deployment.result("plain")
    assert result["secure_sum"] and result["sites"] == list(NAMES)
    assert (deployment.machines["cedar"].folder / "kit" / "latest" / "scorecard.json").exists()
    node.stop()


def test_a_stopped_server_leaves_no_process(provisioned):
    assert provisioned.service.process.poll() is None
    assert provisioned.service.stop() == []
