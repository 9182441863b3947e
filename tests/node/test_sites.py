"""Nodes that hold their own files, answering in this process."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flwr.app import Error, Message
from sklearn.metrics import roc_auc_score

from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.inference.predictor import Predictor
from fl_app.learners.network.private_rounds import ClippedGradients
from fl_app.learners.node_evaluation import Evaluate
from fl_app.node.handler import answer
from fl_app.node.site.ledger import Ledger
from fl_app.node.site.policy import Site
from fl_app.privacy.masking import unmask
from fl_app.protocol.counting import CountRows
from fl_app.protocol.messages import Ask, Request, code_hash
from fl_app.runtimes.local import LocalGrid
from fl_app.server import nodes
from fl_app.server.coordinator import coordinate
from fl_app.tasks.population import load_population

DATA = Path(__file__).parents[2] / "data"
NAMES = ("alder", "birch", "cedar")
PRIVATE = ("dp=record", "dp.epsilon=4", "data.classes=0,1", "data.positive=1")


@pytest.fixture(autouse=True)
def log_left_alone(monkeypatch):
    monkeypatch.setattr("fl_app.node.handler.print_log", lambda: None)


@pytest.fixture
def configs(tmp_path):
    return {
        name: {
            "name": name,
            "data.path": shutil.copy(DATA / "banks" / f"{name}.csv", tmp_path),
            "data.label": "fraud",
            "folder": str(tmp_path / name),
            "require-dp": False,
        }
        for name in NAMES
    }


@pytest.fixture
def no_scorecard(monkeypatch):
    monkeypatch.setattr("fl_app.node.site.delivery.make_site_model", lambda *_: None)


def grid(configs, watch=None):
    sites = LocalGrid(len(configs), watch)
    for context, config in zip(sites.contexts.values(), configs.values(), strict=True):
        context.node_config = config
    return sites


def settings(*overrides):
    return compose(
        ["task=fraud", "runtime=deployment", "num_nodes=3", "rounds=2", "dp=none", *overrides]
    )


def train(configs, *overrides, watch=None):
    return coordinate(grid(configs, watch), settings(*overrides))


def spent(config):
    return Ledger.load(Site.from_config(config, 0)).spent(1e-5)


@pytest.mark.slow
def test_a_site_ends_with_the_model_its_record_and_a_scorecard_of_its_own_rows(configs, tmp_path):
    outcome = train(configs, "model=mlp", "rounds=10")
    (folder,) = (tmp_path / "alder" / "runs").iterdir()
    (start,) = json.loads((folder / "run.json").read_text())["starts"]
    assert start["code"] == code_hash() and start["settings"]["rounds"] == 10
    predictor = Predictor.load(folder / "shared")
    assert np.array_equal(predictor.model.weights, outcome.model.weights)

    own = load_population(Site.from_config(configs["alder"], 0).apply(settings()), "alder")
    rows = pd.read_csv(configs["alder"]["data.path"]).iloc[own.rows.positions[own.span(Split.TEST)]]
    card = json.loads((folder / "scorecard.json").read_text())
    auc = card["figures"]["auc"]
    assert card["test_rows"] == len(rows)
    expected = roc_auc_score(rows["fraud"], predictor.predict(rows)["p_1"])
    assert auc["federated"] == pytest.approx(expected, abs=1e-3)
    blended = Predictor.load(folder / "tested").predict(rows)["p_1"]
    assert auc["blend"] == pytest.approx(roc_auc_score(rows["fraud"], blended), abs=1e-3)
    assert auc["alone"] > 0.6 and auc["difference"] == auc["blend"] - auc["alone"]
    assert auc["interval"][0] < auc["difference"] < auc["interval"][1]


@pytest.mark.slow
def test_poor_settings_of_the_federation_do_not_weaken_the_lone_model(configs, tmp_path):
    train(configs, "client.lr=1e-6")
    (file,) = (tmp_path / "alder" / "runs").glob("*/scorecard.json")
    assert json.loads(file.read_text())["figures"]["auc"]["alone"] > 0.6


@pytest.mark.parametrize("absent", NAMES)
@pytest.mark.parametrize("returns", [True, False])
def test_rounds_are_compared_on_the_same_sites(configs, monkeypatch, no_scorecard, absent, returns):
    def app(message, context):
        steps.append(Request.model_validate_json(message.content["ask"]["request"]).round)
        away = steps[-1] == 3 if returns else max(steps) >= 3
        if away and context.node_config["name"] == absent:
            return Message(Error(0, "lost"), reply_to=message)
        return answer(message, context)

    steps = []
    monkeypatch.setattr("fl_app.client_app.app", app)
    configs = {name: config | {"allow-unmasked": True} for name, config in configs.items()}
    # Steps so small that every round is better than the last, at either site.
    outcome = train(configs, "secure_sum=false", "rounds=5", "client.lr=0.002")
    assert outcome.result["best_round"] == 5


def test_neither_side_learns_the_other_s_paths(configs, tmp_path, no_scorecard):
    texts = []

    def watch(message, reply):
        for content in (message.content, reply.content):
            texts.extend(str(dict(record)) for record in content.config_records.values())

    configs["alder"]["data.encoding"] = "latin-1"
    train(configs, f"output={tmp_path}/run", "data.path=/srv/x.csv", watch=watch)
    assert texts
    assert not [word for word in (str(tmp_path), "/srv", "latin") if word in "".join(texts)]


@pytest.mark.parametrize(
    ("rule", "overrides", "reason"),
    [
        ({}, ["secure_sum=false"], "nothing unmasked"),
        ({"require-dp": True}, [], "requires differential privacy"),
        ({"max-epsilon": 3}, PRIVATE, "past max-epsilon=3"),
        ({"task": "fraud"}, ["task=spam"], "for task=fraud"),
        ({"data.columns": "amount,hour"}, ["data.columns=amount,merchant"], "a column"),
        ({"data.columns": "amount,hour"}, ["task=spam"], "a column"),
        ({"data.attributes": "age"}, ["task=journey", "data.attributes=Income"], "a column"),
        ({}, ["task=journey", "data.attributes=Income"], "a column"),
        ({"data.text": "merchant"}, [], "for task=spam"),
        ({"data.drop": "income"}, ["task=journey", "data.attributes=Income"], "a column"),
        ({}, ["model._target_=torch.nn.Identity"], "does not trust"),
    ],
)
def test_a_site_s_rules_stop_a_run_before_it_spends(configs, rule, overrides, reason):
    configs["alder"] |= rule
    with pytest.raises(UserError, match=f"^alder refuses: .*{reason}"):
        train(configs, *overrides)
    assert Ledger.load(Site.from_config(configs["alder"], 0)).runs == {}


def test_the_server_hears_that_training_has_left_the_secure_sum_s_range(configs):
    with pytest.raises(UserError, match=r"^alder refuses: .*lower the learning rate\.$"):
        train(configs, "client.lr=1e12", "client.batch_size=1000")


@pytest.mark.slow
def test_the_run_says_which_numbers_are_categories(configs, no_scorecard):
    plain, coded = (train(configs, *o).model.spec for o in ([], ["data.categories=hour"]))
    assert coded.roles.categories == ("hour",) and coded.agreed != plain.agreed


def test_an_activity_that_only_opens_cases_is_known_to_the_model(tmp_path, no_scorecard):
    paths = [("web", "pay"), ("phone", "call")] * 50 + [("stray", "pay")]
    events = [(case, activity) for case, path in enumerate(paths) for activity in path]
    pd.DataFrame(events, columns=["case", "activity"]).to_csv(tmp_path / "log.csv", index=False)
    own = {"path": str(tmp_path / "log.csv"), "case": "case", "activity": "activity"}
    own["require-dp"] = False
    configs = {name: {"name": name, "folder": str(tmp_path / name), **own} for name in NAMES}
    classes = train(configs, "task=journey").result["classes"]
    assert classes == ["<end>", "call", "pay", "phone", "web"]


def test_a_site_refuses_a_server_with_other_code(configs, monkeypatch):
    monkeypatch.setattr(nodes, "code_hash", lambda: "another")
    with pytest.raises(UserError, match="alder refuses: this node's fl-app"):
        train(configs)


def test_a_node_without_a_file_does_not_fall_back_to_generated_data(configs):
    configs["birch"] = {"name": "birch", "partition-id": 1, "num-partitions": 2}
    with pytest.raises(UserError, match=r"^birch could not answer"):
        train(configs)


@pytest.mark.slow
def test_the_ledger_adds_up_runs_and_stops_at_the_limit(configs, no_scorecard):
    configs["birch"]["max-epsilon"] = 6.5
    stated = train(configs, *PRIVATE).result["privacy"]["epsilon"]
    assert spent(configs["birch"]) == {"record": pytest.approx(stated)}
    train(configs, *PRIVATE)
    twice = spent(configs["birch"])
    assert stated < twice["record"] < 6.5
    with pytest.raises(UserError, match=r"birch refuses: .* past max-epsilon=6\.5"):
        train(configs, *PRIVATE)
    assert spent(configs["birch"]) == twice


def test_a_site_charges_the_noise_that_it_adds_not_the_stated_budget(configs, monkeypatch):
    configs["alder"]["max-epsilon"] = 5
    monkeypatch.setattr("fl_app.privacy.protection.DifferentialPrivacy.multiplier", lambda *_: 0.4)
    with pytest.raises(UserError, match=r"more than its dp\.epsilon=4"):
        train(configs, *PRIVATE)
    assert spent(configs["alder"]) == {}


@pytest.mark.slow
def test_the_lone_model_is_the_same_whether_or_not_the_run_had_dp(configs, tmp_path):
    train(configs, "model=mlp", "data.positive=1")
    train(configs, "model=mlp", *PRIVATE)
    cards = (tmp_path / "alder" / "runs").glob("*/scorecard.json")
    one, other = (json.loads(card.read_text())["figures"]["loss"] for card in cards)
    assert one["alone"] == other["alone"] and one["federated"] != other["federated"]


@pytest.mark.slow
def test_under_dp_exact_metrics_stay_at_the_site(configs, recorder, monkeypatch):
    monkeypatch.setattr("fl_app.server.one_party.train_alone", lambda *_: None)
    sites = recorder(3, configs.values())
    coordinate(sites, settings(*PRIVATE, "model=mlp"))
    for kind in (CountRows, Evaluate):
        assert not unmask([heard.sent for heard in sites.of(kind)[-3:]]).any()
    heard = sites.of(ClippedGradients)[-1]
    plan, request = heard.plan.but(noise=None).model_dump_json(), heard.request.but(counter=10**6)
    reply = nodes.exchange(sites, [heard.node], Ask.SUM, plan, request, heard.arrays, 60)
    assert "a sum without noise" in reply[heard.node].error.reason


@pytest.mark.slow
def test_a_finished_exact_run_gets_no_more_rounds_on_changed_data(configs, tmp_path, no_scorecard):
    train(configs, f"output={tmp_path}/run")
    file = Path(configs["birch"]["data.path"])
    file.write_text(file.read_text().replace("shop", "online", 1))
    with pytest.raises(UserError, match="birch refuses: its data has changed"):
        coordinate(grid(configs), compose([f"resume={tmp_path}/run", "rounds=3"]))


def test_a_site_answers_no_query_from_code_that_it_does_not_trust(configs, monkeypatch):
    monkeypatch.setattr(CountRows, "__module__", "strangers")
    with pytest.raises(UserError, match=r"alder refuses: .* trust the code strangers:CountRows"):
        train(configs)


@pytest.mark.slow
def test_a_user_s_own_task_gets_a_scorecard_under_dp(configs, tmp_path):
    (tmp_path / "conf" / "task").mkdir(parents=True)
    task = "task: {name: own, _target_: fl_app.jobs.payments.payment_task.Fraud, bins: 16}"
    model = "model: {_target_: fl_app.tasks.models.MLP, hidden: 4}"
    (tmp_path / "conf" / "task" / "own.yaml").write_text(f"# @package _global_\n{task}\n{model}")
    own = ["task=own", "runtime=deployment", "num_nodes=3", "rounds=2", *PRIVATE]
    coordinate(grid(configs), compose(own, str(tmp_path / "conf")))
    (file,) = (tmp_path / "alder" / "runs").glob("*/scorecard.json")
    assert json.loads(file.read_text())["figures"]["auc"]["alone"] > 0.6


@pytest.mark.slow
def test_a_site_lost_during_counting_is_waited_for_with_pauses(configs, monkeypatch):
    def app(message, context):
        asked.append(message.metadata.message_type)
        counting = "CountCells" in message.content["ask"]["request"]
        if counting and context.node_config["name"] == "birch":
            return Message(Error(0, "lost"), reply_to=message)
        return answer(message, context)

    asked = []
    monkeypatch.setattr("fl_app.client_app.app", app)
    configs = {name: config | {"allow-unmasked": True} for name, config in configs.items()}
    with pytest.raises(UserError, match="birch did not answer within deadline"):
        train(configs, "secure_sum=false", "deadline=0.9")
    assert len(asked) < 30
