import json

import numpy as np
import pandas as pd
import pytest

from fl_app.configuration import compose
from fl_app.data.splits import Part
from fl_app.study import audit
from fl_app.study.audit_words import Wiretap, recoveries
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
    return "task=spam", f"data.path={path}", *roles, "task.buckets=65536"


def attacked(federate, sites, *overrides):
    model = federate(*overrides, grid=(tap := Wiretap(sites)).grid).model
    found = recoveries(tap, model, load_population(compose(overrides)))
    return {(one["observer"], one["evidence"]): one for one in found}


@pytest.mark.parametrize("secure", [False, True])
def test_each_observer_learns_what_its_view_holds(federate, dialects, secure):
    found = attacked(federate, 3, *dialects, "rounds=2", f"secure_sum={secure}")
    server = 1 / 3 if secure else 1
    precisions = [server, server, 1 / 2, 1 / 3]  # updates, counts, another site, the model
    assert [one["precision"] for one in found.values()] == pytest.approx(precisions, abs=0.01)
    assert all(one["recall"] > 0.98 for one in found.values())
    assert found["server", "updates"]["guessing"]["precision"] == pytest.approx(1 / 3, abs=0.01)


def test_updates_give_away_nearly_all_of_a_client_s_words(federate, real_data):
    found = attacked(federate, 2, "dataset=sms", "rounds=3")["server", "updates"]
    assert found["recall"] >= 0.95 and found["precision"] >= 0.95
    assert found["guessing"]["recall"] < 0.8


def test_an_audit_finds_memorised_rows_that_dp_hides(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "REFERENCES", 2)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1500, 30))).add_prefix("x")
    frame.assign(y=rng.integers(2, size=1500)).to_csv("noise.csv", index=False)
    run = "task=fraud", "data.path=noise.csv", "data.label=y", "rounds=3", "task.bins=256"
    cli("audit", *run, "client.epochs=10", "dp.sample_rate=1", "dp.epsilon=0.2", "output=a")
    arms = json.loads((tmp_path / "a" / "result.json").read_text())["arms"]
    assert [arm["epsilon"] for arm in arms] == [None, None, 0.2]
    plain, masked, private = (arm["membership"][0] for arm in arms)
    assert plain["auc"] > 0.56 and masked["auc"] == pytest.approx(plain["auc"], abs=0.02)
    assert private["auc"] < 0.5 + 5 * private["chance_deviation"]
    population = load_population(compose(run))
    assert plain["non_members"] == len(population.span(Part.TEST))


@pytest.mark.parametrize("kind", ["record", "client"])
def test_the_report_shows_every_protection_and_can_be_rebuilt(
    cli, tmp_path, dialects, monkeypatch, kind
):
    monkeypatch.setattr(audit, "REFERENCES", 1)
    printed = cli("audit", *dialects, "rounds=1", f"dp={kind}", "dp.epsilon=1,8", "output=a")
    html = (report := tmp_path / "a" / "report.html").read_text()
    for text in ("no protection", "secure sum", "epsilon 8", "epsilon 1", "proves nothing"):
        assert text in html and text in printed
    assert html.count("<img") == 4 and "<b>texts" not in html
    report.unlink()
    cli("report", "run=a")
    assert report.read_text() == html


def test_journeys_are_attacked_case_by_case(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "REFERENCES", 1)
    cli("audit", "task=journey", "data.size=200", "rounds=1", "dp.epsilon=4", "output=a")
    for arm in json.loads((tmp_path / "a" / "result.json").read_text())["arms"]:
        attack = arm["membership"][0]
        assert arm["unit"] == "case" and 160 < attack["members"] + attack["non_members"] < 200


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("dp=none", "takes dp=record or dp=client"),
        ("dp.epsilon=1,x", "dp.epsilon=x"),
        ("runtime=simulation", "its own simulations"),
        ("strategy=cyclic", "does not cover"),
        ("num_clients=1", "at least two"),
    ],
)
def test_an_audit_that_cannot_run_says_why_and_writes_nothing(cli, tmp_path, setting, reason):
    assert reason in cli("audit", "task=spam", "data.size=100", setting, fails=True)
    assert not list(tmp_path.iterdir())
