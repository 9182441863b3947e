"""What sites give away by default, and what a server that breaks the protocol gets from them."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fl_app.config.compose import compose
from fl_app.errors import UserError
from fl_app.learners.network.private_rounds import ClippedGradients
from fl_app.learners.network.strategies.fedavg import TrainCohort
from fl_app.node.site import approvals
from fl_app.node.site.identity import own_fingerprint, signing_key
from fl_app.node.site.ledger import Ledger
from fl_app.node.site.policy import Site
from fl_app.privacy import masking, signing
from fl_app.privacy.protection import protection_of
from fl_app.protocol.manifest import Manifest
from fl_app.protocol.messages import Ask, Fault, Plan, Request
from fl_app.server.nodes import exchange

RUN = "task=fraud", "runtime=deployment", "num_nodes=3", "model=mlp", "rounds=1"
RUN += ("dp.sample_rate=0.5",)
EXACT = *RUN[:-1], "dp=none"


@pytest.fixture
def sites(banks):
    """With no option set."""
    return [{key: bank[key] for key in bank if key != "require-dp"} for bank in banks]


@pytest.fixture
def train(federate, recorder):
    def run(configs, *overrides):
        grid = recorder(len(configs), configs)
        federate(*overrides, f"num_nodes={len(configs)}", grid=grid)
        return grid

    return run


def ledger(config):
    return Ledger.load(Site.from_config(config, 0))


def spent(config):
    return ledger(config).total(Site.from_config(config, 0))


def ask_again(grid, heard, plan=None, request=None, arrays=None):
    """Send one site a message like one that it has answered."""
    plan, request = plan or heard.plan, request or heard.request
    request = request.but(counter=request.counter + 10**6)
    arrays = arrays or heard.arrays
    text = plan.model_dump_json()
    return exchange(grid, [heard.node], Ask.SUM, text, request, arrays, 60)[heard.node]


def test_a_site_joins_no_exact_run_unless_its_owner_allows_it(train, sites):
    with pytest.raises(UserError, match="alder refuses: it requires differential privacy"):
        train(sites, *EXACT)


def test_an_exact_round_is_never_of_a_few_of_a_site_s_clients(train, banks):
    configs = [bank | {"data.client": "hour"} for bank in banks]
    with pytest.raises(UserError, match="min-cohort = 10"):
        train(configs, *EXACT, "clients_per_round=3")


@pytest.mark.slow
def test_understating_a_site_s_clients_does_not_single_one_out(train, banks):
    grid = train([bank | {"data.client": "hour"} for bank in banks], *EXACT)
    heard = grid.of(TrainCohort)[-3]
    plan = heard.plan.but(trainers=heard.plan.trainers | {"alder": 1})
    assert "min-cohort = 10" in ask_again(grid, heard, plan).error.reason


@pytest.mark.slow
def test_a_client_with_only_a_stray_label_does_not_stop_an_exact_run(train, banks, tmp_path):
    rows = pd.read_csv(banks[0]["data.path"], dtype=str)
    rows.loc[:3, ["hour", "fraud"]] = "99", "unsure"
    rows.to_csv(tmp_path / "alder.csv", index=False)
    banks[0]["data.path"] = str(tmp_path / "alder.csv")
    grid = train([bank | {"data.client": "hour"} for bank in banks], *EXACT)
    assert grid.heard[-1].ask == Ask.DELIVER


@pytest.mark.slow
def test_the_number_of_clients_is_noised_and_charged(train, sites):
    configs = [site | {"data.client": "hour", "max-epsilon": 100} for site in sites]
    told = [
        train(configs, *RUN, "dp=client", "data.classes=0,1").heard[-1].plan.trainers
        for _ in range(2)
    ]
    assert len({count for trainers in told for count in trainers.values()}) > 1
    cost = protection_of(compose([*RUN, "dp=client"])).greeting_release()
    runs = ledger(configs[0]).runs.values()
    assert [run.releases[0] for run in runs] == [cost] * 2  # the count comes first


def test_choosing_dp_client_does_not_stretch_the_budget_of_a_row(train, sites):
    train(sites, *RUN, "dp=client", "data.classes=0,1", "dp.epsilon=2")
    assert ledger(sites[0]).spent(1e-5)["client"] <= 2 and 3.8 < spent(sites[0]) < 5


@pytest.mark.slow
def test_a_site_s_monthly_files_are_one_client(train, sites, tmp_path, samples):
    shutil.copytree(samples / "banks", tmp_path / "months")
    sites[0]["data.path"] = str(tmp_path / "months")
    assert train(sites, *RUN, "dp=client", "data.classes=0,1").heard[-1].plan.trainers["alder"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("made_up", [1, 100])
def test_made_up_peers_neither_unmask_a_site_nor_thin_its_noise(train, sites, made_up):
    grid = train(sites, *RUN)
    heard = grid.of(ClippedGradients)[-3]
    before = ledger(sites[0])
    keys = {f"fake {n}": masking.public_key(masking.new_key()).hex() for n in range(made_up)}
    plan = heard.plan.but(trainers={"alder": 1} | dict.fromkeys(keys, 1))
    signers = {name: signing.new_key() for name in keys}
    listed = plan.but(peers=plan.peers | {name: signing.public_key(signers[name]) for name in keys})
    for forged, reason in ((plan, "not signed by a site"), (listed, "roster have changed")):
        statements = [Manifest.of(forged).statement(plan.run, *pair) for pair in keys.items()]
        signatures = list(map(signing.sign, signers.values(), statements))
        request = heard.request.but(
            roster=(heard.request.roster[0], *keys.values()),
            signatures=(heard.request.signatures[0], *signatures),
            counter=heard.request.counter + (forged is listed),
        )
        assert reason in ask_again(grid, heard, forged, request).error.reason
    assert ledger(sites[0]) == before


def test_one_known_site_cannot_stand_in_the_roster_many_times(recorder, sites):
    alder, birch = (Site.from_config(site, 0) for site in sites[:2])
    sites[0]["peers"] = own_fingerprint(birch)
    peers = {f"birch {n}": signing.public_key(signing_key(birch)) for n in range(100)}
    peers["alder"] = signing.public_key(signing_key(alder))
    plan = Plan(settings=compose([*RUN, "secure_sum=true"]), run="r", peers=peers).for_nodes()
    grid = recorder(3, sites)
    node = grid.get_node_ids()[0]
    reply = exchange(grid, [node], Ask.HELLO, plan, Request(), {}, 60)[node]
    assert "one key under several names" in reply.error.reason


def test_a_refusal_does_not_name_a_site_s_client(train, banks, tmp_path, caplog):
    rows = pd.read_csv(banks[0]["data.path"])
    rows["branch"] = np.where(rows.index % 3, "Quimper", "Zebulon")
    rows.loc[rows["branch"] == "Zebulon", "amount"] *= 10_000
    rows.to_csv(tmp_path / "alder.csv", index=False)
    banks[0] |= {"data.path": str(tmp_path / "alder.csv"), "data.client": "branch"}
    with pytest.raises(UserError, match="alder could not answer") as error:
        train(banks, *EXACT)
    assert "Zebulon" in caplog.text and "Zebulon" not in str(error.value)


@pytest.mark.slow
def test_the_server_cannot_swap_a_peer_s_masking_key(train, sites):
    grid = train(sites, *RUN)
    heard = grid.of(ClippedGradients)[-3]
    roster = *heard.request.roster[:2], masking.public_key(masking.new_key()).hex()
    reply = ask_again(grid, heard, request=heard.request.but(roster=roster))
    assert "not signed" in reply.error.reason


@pytest.mark.slow
def test_the_settings_cannot_change_during_a_run(train, sites):
    grid = train(sites, *RUN)
    heard = grid.of(ClippedGradients)[-3]
    plan = heard.plan.but(settings=heard.plan.settings.but(seed=1))
    assert "changed since it began" in ask_again(grid, heard, plan).error.reason


@pytest.mark.slow
@pytest.mark.parametrize("same", [True, False])
def test_showing_sites_different_models_gives_garbage(train, sites, same, monkeypatch):
    monkeypatch.setattr("fl_app.server.federation.Federation.deliver", lambda *_: None)
    monkeypatch.setattr("fl_app.privacy.accounting.is_within", lambda *_: True)
    grid = train(sites, *RUN)
    parts = []
    for number, heard in enumerate(grid.of(ClippedGradients)[-3:]):
        arrays = {key: array * (same or number > 0) for key, array in heard.arrays.items()}
        parts.append(ask_again(grid, heard, arrays=arrays).content["arrays"]["sum"].numpy())
    assert (np.median(np.abs(masking.unmask(parts))) < 1e3) == same


@pytest.mark.slow
def test_noise_and_sampling_rates_are_bounded(train, sites):
    grid = train(sites, *RUN)
    heard = grid.of(ClippedGradients)[-3]
    assert "hardly any noise" in ask_again(grid, heard, heard.plan.but(noise=1e-6)).error.reason
    (call,) = heard.request.queries
    request = heard.request.but(queries=(call.but(values={"rate": -1}),), counter=10**6)
    assert "out of bounds" in ask_again(grid, heard, request=request).error.reason


@pytest.mark.slow
def test_a_new_key_in_the_roster_waits_for_the_owner(train, sites, cli):
    train(sites, *RUN)
    shutil.rmtree(sites[2]["folder"])
    with pytest.raises(UserError, match=r"alder waits for its owner.*a new site or a new key"):
        train(sites, *RUN, "deadline=0.01")
    for site in sites[:2]:
        shown = cli("approve", site["folder"])
        assert own_fingerprint(Site.from_config(sites[2], 0)) in shown
        cli("approve", site["folder"], "id=AAAA", fails=True)
        cli("approve", site["folder"], re.search(r"\bid=\S+", shown)[0])
    train(sites, *RUN)
    assert "No run waits" in cli("approve", sites[0]["folder"])


@pytest.mark.slow
def test_an_exact_run_without_one_of_the_pinned_sites_waits(train, banks, tmp_path):
    fourth = banks[0] | {"name": "elm", "folder": str(tmp_path / "elm")}
    train([*banks, fourth], *EXACT)
    with pytest.raises(UserError, match="a site has left the roster"):
        train(banks, *EXACT, "deadline=0.01")


@pytest.mark.slow
def test_an_owner_who_approves_each_run_sees_it_before_anything_leaves(
    federate, recorder, train, sites
):
    sites[0]["approve-runs"] = True
    folder, grid = Path(sites[0]["folder"]), recorder(3, sites)
    with pytest.raises(UserError, match="alder waits for its owner"):
        federate(*RUN, "deadline=0.01", grid=grid)
    first, *others = [heard.reply for heard in grid.heard if heard.node == grid.heard[0].node]
    assert "distance_km" not in first.content["hello"]["json"] and not ledger(sites[0]).runs
    assert {reply.error.code for reply in others} == {Fault.UNAPPROVED}

    waiting = approvals.waiting(folder)
    assert "epsilon=4.0" in dict(waiting.settings)["dp"]
    approvals.approve(folder, waiting.id)
    with pytest.raises(UserError, match="it approves each run"):
        train(sites, *RUN, "seed=1", "deadline=0.01")
    train(sites, *RUN)
    with pytest.raises(UserError, match="it approves each run"):
        train(sites, *RUN, "deadline=0.01")


def test_no_sum_is_answered_without_a_roster_of_peers(recorder, sites):
    plan, grid = (
        Plan(settings=compose([*RUN, "secure_sum=true"]), run="r").for_nodes(),
        recorder(3, sites),
    )
    node = grid.get_node_ids()[0]
    reply = exchange(grid, [node], Ask.SUM, plan, Request(), {}, 60)[node]
    assert "does not list its own key" in reply.error.reason


@pytest.mark.slow
def test_delivering_again_costs_nothing(federate, recorder, sites, tmp_path):
    first = federate(*RUN, f"output={tmp_path}/run", grid=recorder(3, sites)).result
    before = ledger(sites[0])
    again = federate(f"resume={tmp_path}/run", "deadline=77", grid=recorder(3, sites)).result
    assert ledger(sites[0]) == before
    assert (again["test"], again["threshold"]) == (first["test"], first["threshold"])


@pytest.mark.slow
def test_a_site_that_leaves_after_its_greeting_takes_no_class_along(federate, recorder, sites):
    class Leaving(recorder):
        def get_node_ids(self):
            nodes = super().get_node_ids()
            return nodes[:2] if any(heard.request.names for heard in self.heard) else nodes

    result = federate(*RUN, "deadline=0.01", grid=Leaving(3, sites)).result
    assert result["classes"] == ["0", "1"] and result["model_at"] == ["alder", "birch"]


@pytest.mark.slow
def test_a_private_run_goes_on_without_a_site_and_keeps_its_noise(federate, recorder, sites):
    class Leaving(recorder):
        def get_node_ids(self):
            nodes = super().get_node_ids()
            return nodes[:2] if self.of(ClippedGradients) else nodes

    grid = Leaving(3, sites)
    run = *RUN, "rounds=2", "deadline=0.01", "model.hidden=512", "client.lr=1e-9"
    result = federate(*run, grid=grid).result
    assert result["model_at"] == ["alder", "birch"] and result["privacy"]["epsilon"] <= 4
    assert spent(sites[0]) == pytest.approx(result["privacy"]["epsilon"])
    asked = grid.of(ClippedGradients)
    for heard, variance in (asked[:3], 3 / 2), (asked[-2:], 2):
        total = masking.unmask([one.sent for one in heard])
        once = heard[0].plan.noise * heard[0].query.sensitivity(heard[0].plan).norm
        # Most entries of the gradient are small beside the noise.
        spread = np.median(np.abs(total)) / 0.6745
        assert spread == pytest.approx(once * variance**0.5, rel=0.12)
