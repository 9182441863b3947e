import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

import fl_app
from fl_app.config.compose import compose
from fl_app.runtimes.local import LocalGrid
from fl_app.server.coordinator import coordinate


@pytest.fixture
def claims(cli):
    """Generated. Only the amount matters."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "amount": rng.normal(100, 20, 3000).round(2),
            "age": rng.integers(18, 90, 3000),
            "region": rng.choice(["north", "<b>south</b>"], 3000),
            "bank": rng.choice(["alder", "birch"], 3000),
            "day": pd.date_range("2020-01-01", periods=3000),
            "fold": np.resize(["train", "train", "validation", "test"], 3000),
        }
    )
    frame["y"] = (frame["amount"] + rng.normal(0, 10, 3000) > 115).astype(int)
    frame.to_csv("claims.csv", index=False)
    return frame


def card_of(cli, *settings):
    roles = "data.label=y", "data.client=bank", "data.split=fold", "data.drop=region"
    cli("train", "data.path=claims.csv", *roles, "output=run", *settings)
    return json.loads(Path("run/card.json").read_text())


@pytest.mark.parametrize(("by", "setting"), [("bank", "seed=0"), ("region", "data.segment=region")])
def test_the_card_agrees_with_scikit_learn(cli, claims, by, setting):
    card = card_of(cli, "rounds=30", setting)
    test = claims[claims["fold"] == "test"]
    test = test.assign(p=fl_app.load("run").predict(test)["p_1"])
    found = {name: metrics["auc"] for name, metrics in card["groups"]["results"].items()}
    expected = {name: roc_auc_score(own["y"], own["p"]) for name, own in test.groupby(by)}
    assert found == pytest.approx(expected, abs=2e-3)
    observed, _ = calibration_curve(test["y"], test["p"], n_bins=10)
    assert [part["observed"] for part in card["calibration"]] == pytest.approx(observed, abs=0.05)
    assert next(iter(card["importance"])) == "amount"
    assert card["period"] == ["2020-01-01", "2028-03-18"]
    assert card["columns"] == {"age": "number", "amount": "number", "day": "date"}
    assert {"bank (client)", "y (label)", "fold (split)"} < set(card["left_out"])

    cli("report", "run=run")
    page = Path("run/report.html").read_text()
    assert "Model card" in page and "Importance" in page and card["model_hash"] in page
    assert "<b>south" not in page


@pytest.mark.slow
def test_a_private_runs_card_tells_nothing_of_its_rows(cli, claims):
    card = card_of(cli, "dp=record", "dp.epsilon=8", "model=mlp")
    assert not {"groups", "period", "rows"} & card.keys()
    assert "epsilon" in card["privacy"]
    assert next(iter(card["importance"])) == "amount"


@pytest.mark.slow
def test_a_site_has_its_own_card_and_keeps_its_conventions(cli, tmp_path, monkeypatch, samples):
    monkeypatch.setattr("fl_app.node.handler.print_log", lambda: None)
    grid = LocalGrid(3)
    for name, context in zip(["alder", "birch", "cedar"], grid.contexts.values(), strict=True):
        frame = pd.read_csv(samples / "banks" / f"{name}.csv")
        frame.to_csv(f"{name}.csv", index=False, sep=";", decimal="," if name == "alder" else ".")
        context.node_config = {
            "name": name,
            "data.path": str(tmp_path / f"{name}.csv"),
            "data.label": "fraud",
            "folder": str(tmp_path / name),
            "require-dp": False,
        }
    settings = "runtime=deployment", "num_nodes=3", "dp=none", "rounds=3", "output=run"
    coordinate(grid, compose(settings))
    assert not any(one.decimal for one in fl_app.load("run").model.spec.roles.contracts)
    contracts = fl_app.load("alder/latest").model.spec.roles.contracts
    assert {contract.key: contract.decimal for contract in contracts}["amount"] == ","
    cli("report", "run=alder/latest")
    page = Path("alder/latest/report.html").read_text()
    assert "alder.csv at alder" in page and "alder, birch, cedar" in page
