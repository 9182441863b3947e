import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.jobs.text.word_attacks import WordAttacks
from fl_app.privacy import noise
from fl_app.reports.audit.membership import dp_limit
from fl_app.studies.audit import attack_runs
from fl_app.studies.audit.differencing import Differencing
from fl_app.studies.audit.wiretap import tapped_grid
from fl_app.tasks.population import load_population


@pytest.fixture
def dialects(tmp_path):
    """Three sites with 40 words of their own each, and labels that can only be memorised."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(letters) for letters in rng.choice(list("abcdefgh"), (120, 8))])
    sites = rng.integers(3, size=600)
    texts = [" ".join(words[40 * site + rng.choice(40, 4)]) for site in sites]
    frame = pd.DataFrame({"site": sites, "label": rng.integers(2, size=600), "text": texts})
    frame.to_csv(path := tmp_path / "<b>texts.csv", index=False)
    roles = "data.label=label", "data.client=site"
    return "task=spam", f"data.path={path}", *roles, "task.buckets=262144"


def remove_noise(monkeypatch):
    monkeypatch.setattr(noise, "gaussian", lambda size, deviation: np.zeros(size))


def arms_in(folder):
    return json.loads(Path(folder, "result.json").read_text())["arms"]


def attacked(federate, sites, *overrides):
    attacks = WordAttacks(sites)
    model = federate(*overrides, grid=tapped_grid(sites, [attacks])).model
    length = model.spec.agreed.encoder.get("length")
    found = attacks.recoveries(model, load_population(compose(overrides)), length)
    return {(one["observer"], one["evidence"]): one for one in found}


@pytest.mark.parametrize("model", ["linear", "gru"])
@pytest.mark.parametrize("secure", [False, True])
def test_each_observer_learns_what_its_view_holds(federate, dialects, secure, model):
    found = attacked(federate, 3, *dialects, f"model={model}", "rounds=2", f"secure_sum={secure}")
    precisions = {"server": 1 / 3 if secure else 1, "another site": 1 / 2, "model holder": 1 / 3}
    assert len(found) == {"linear": 4, "gru": 5}[model]
    for (observer, _), one in found.items():
        assert one["precision"] == pytest.approx(precisions[observer], abs=0.02)
    assert all(one["recall"] > 0.98 for one in found.values())
    assert found["server", "updates"]["guessing"]["precision"] == pytest.approx(1 / 3, abs=0.01)


def test_updates_give_away_nearly_all_of_a_client_s_words(federate, real_data):
    found = attacked(federate, 2, "dataset=sms", "rounds=3")["server", "updates"]
    assert found["recall"] >= 0.95 and found["precision"] >= 0.95
    assert found["guessing"]["recall"] < 0.8


@pytest.mark.slow
def test_only_the_noise_of_dp_hides_rare_words(cli, monkeypatch):
    monkeypatch.setattr(attack_runs, "REFERENCE_MODELS", 1)
    rng = np.random.default_rng(0)
    texts = [" ".join(map("".join, text)) for text in rng.choice(list("abcdefgh"), (60, 60, 10))]
    pd.DataFrame({"label": rng.integers(2, size=60), "text": texts}).to_csv("t.csv", index=False)
    run = "task=spam", "data.path=t.csv", "data.label=label", "task.buckets=65536", "rounds=1"
    run += "model=gru", "secure_sum=false"

    def counted(output):
        cli("audit", *run, "dp.epsilon=4", f"output={output}")
        words = (one for arm in arms_in(output) for one in arm["words"])
        return [one for one in words if one["evidence"] == "word counts"]

    plain, _, private = counted("noised")
    assert plain["recall_of_all_words"] > 0.9 and private["recall_of_all_words"] < 0.05
    remove_noise(monkeypatch)
    exposed = counted("bare")[-1]
    # DP reads 48 of each text's 60 words, and is scored on all that the other arms read.
    assert exposed["recall_of_all_words"] == pytest.approx(48 / 60, abs=0.05)
    assert exposed["precision"] > 0.9 and exposed["guessing"]["precision"] < 0.5
    assert all(one["guessing"]["named"] == one["named"] for one in (plain, private, exposed))


@pytest.mark.parametrize("task", ["spam", "fraud"])
def test_two_runs_give_an_added_row_away_unless_there_is_noise(federate, monkeypatch, task):
    def differenced(*protection):
        run = f"task={task}", "data.size=400", "num_clients=3", "rounds=1", *protection
        attack = Differencing(load_population(compose(run)))
        federate(*run, grid=tapped_grid(3, [attack]))
        return attack.result()

    masked = differenced("secure_sum=true")
    assert masked["found"] == 1 and masked["guessing"] < 0.8
    assert differenced("dp=record", "dp.epsilon=1")["found"] < 0.2
    remove_noise(monkeypatch)
    assert differenced("dp=record", "dp.epsilon=1")["found"] == 1


def test_without_its_noise_the_private_linear_model_would_show_a_site_s_words(
    federate, dialects, monkeypatch
):
    run = *dialects, "dp=record", "dp.epsilon=0.1", "rounds=2", "secure_sum=false"
    assert attacked(federate, 3, *run)["server", "updates"]["recall"] < 0.1
    remove_noise(monkeypatch)
    exposed = attacked(federate, 3, *run)
    assert exposed["server", "updates"]["recall"] > 0.95
    assert exposed["server", "updates"]["precision"] > 0.9
    assert exposed["model holder", "weights"]["recall"] > 0.95


@pytest.mark.slow
def test_an_audit_finds_memorised_rows_that_dp_hides(cli, monkeypatch):
    monkeypatch.setattr(attack_runs, "REFERENCE_MODELS", 1)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1500, 30))).add_prefix("x")
    frame.assign(y=rng.integers(2, size=1500)).to_csv("noise.csv", index=False)
    run = "task=fraud", "data.path=noise.csv", "data.label=y", "rounds=3", "task.bins=256"
    training = "client.epochs=10", "client.optimizer=adam", "client.lr=0.03"
    dp = "dp.epsilon=0.2", "dp.sample_rate=1", "dp.floor=0.001"
    cli("audit", *run, *training, *dp, "output=a")
    arms = arms_in("a")
    assert [arm["epsilon"] for arm in arms] == [None, None, 0.2]
    plain, masked, private = (arm["membership"][0] for arm in arms)
    assert plain["auc"] > 0.56 and masked["auc"] == pytest.approx(plain["auc"], abs=0.02)
    assert private["auc"] < 0.5 + 7 * private["chance_deviation"] < 0.65
    population = load_population(compose(run))
    assert plain["non_members"] == len(population.span(Split.TEST))
    remove_noise(monkeypatch)
    cli("audit", *run, *training, *dp, "output=bare")
    assert arms_in("bare")[-1]["membership"][0]["auc"] > 0.7


@pytest.mark.parametrize(
    ("unit", "cases_are_clients", "epsilons"),
    [("record", False, 1), ("client", True, 1), ("client", False, 2)],
)
def test_a_row_within_a_protected_client_has_twice_the_epsilon(unit, cases_are_clients, epsilons):
    privacy = {"epsilon": 1.0, "delta": 0.0, "unit": unit}
    arm = {"run": {"privacy": privacy}, "cases_are_clients": cases_are_clients}
    assert dp_limit(arm) == pytest.approx(0.01 * math.exp(epsilons))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["record", "client"])
def test_the_report_shows_every_protection_and_can_be_rebuilt(
    cli, tmp_path, dialects, monkeypatch, kind
):
    monkeypatch.setattr(attack_runs, "REFERENCE_MODELS", 1)
    (tmp_path / "mine").mkdir()
    run = *dialects, "--config-dir", "mine", "rounds=1", "strategy.mu=1"
    printed = cli("audit", *run, f"dp={kind}", "dp.epsilon=1,8", "dp.clip=2", "output=a")
    assert printed.count("does not use") == printed.count("does not use strategy.mu") == 1
    html = (report := tmp_path / "a" / "report.html").read_text()
    for text in ("no protection", "secure sum", "epsilon 8", "epsilon 1", "added row", "proves"):
        assert text in html and text in printed
    assert html.count("<img") == 4 and "<b>texts" not in html
    assert "audit --config-dir mine" in html and html.count("as many common words finds") == 2
    report.unlink()
    cli("report", "run=a")
    assert report.read_text() == html


@pytest.mark.slow
@pytest.mark.parametrize(("dp", "clients"), [((), 200), (("dp=record",), 2)])
def test_journeys_are_attacked_case_by_case(cli, monkeypatch, dp, clients):
    monkeypatch.setattr(attack_runs, "REFERENCE_MODELS", 1)
    cli("audit", "task=journey", "data.size=200", "rounds=1", *dp, "dp.epsilon=4", "output=a")
    assert [arm["run"]["clients"] for arm in arms_in("a")] == [200, 200, clients]
    assert ("200 clients" in Path("a/report.html").read_text()) == (clients == 200)
    for arm in arms_in("a"):
        attack = arm["membership"][0]
        assert arm["unit"] == "case" and 160 < attack["members"] + attack["non_members"] < 200


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("dp=none", "takes dp=record or dp=client"),
        ("dp.epsilon=1,x", "dp.epsilon=x"),
        ("runtime=simulation", "its own simulations"),
        ("strategy=cyclic", "each client's own update"),
        ("refit=true", "its own simulations"),
        ("num_clients=1", "at least two"),
        ("-m", "has no -m"),
        ("task=fraud dataset=fedprox_synthetic", "drawn anew"),
    ],
)
def test_an_audit_that_cannot_run_says_why_and_writes_nothing(cli, tmp_path, setting, reason):
    assert reason in cli("audit", "task=spam", "data.size=100", *setting.split(), fails=True)
    assert not list(tmp_path.iterdir())
