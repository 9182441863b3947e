"""Each site keeps the best model for its own rows, beside the shared one."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fl_app
from fl_app.__main__ import main
from fl_app.config.compose import compose
from fl_app.errors import UserError
from fl_app.runtimes.local import LocalGrid
from fl_app.server.coordinator import coordinate


@pytest.fixture
def sites(tmp_path, monkeypatch):
    """Trains over three sites. At "odd" the label follows another column than at the others."""
    monkeypatch.setattr("fl_app.node.handler.print_log", lambda: None)
    random = np.random.default_rng(0)
    grid = LocalGrid(3)
    rules = {"large": (1500, "a"), "small": (150, "a"), "odd": (500, "b")}
    for context, (name, (rows, column)) in zip(grid.contexts.values(), rules.items(), strict=True):
        frame = pd.DataFrame(random.normal(size=(rows, 2)), columns=["a", "b"])
        frame["y"] = (frame[column] + 0.3 * random.normal(size=rows) > 0).astype(int)
        frame["score"] = frame["a"]
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
        context.node_config = {
            "name": name,
            "folder": str(tmp_path / name),
            "data.path": str(tmp_path / f"{name}.csv"),
            "data.label": "y",
            "data.baseline": "score",
            "require-dp": False,
        }

    def train(*given):
        return coordinate(grid, compose(["runtime=deployment", "num_nodes=3", "dp=none", *given]))

    return train


def auc(run, rows):
    return roc_auc_score(rows["y"], fl_app.load(run).predict(rows)["p_1"])


def test_a_site_that_differs_gets_a_better_model_than_the_shared_one(sites, tmp_path):
    sites("model=linear")
    (folder,) = (tmp_path / "odd" / "runs").iterdir()
    card = json.loads((folder / "scorecard.json").read_text())
    losses = {origin: metrics["loss"] for origin, metrics in card["validation"].items()}
    assert card["best"] == min(losses, key=losses.get) != "federated"
    assert card["figures"]["auc"]["baseline"] < 0.65

    rows = pd.read_csv(tmp_path / "odd.csv")
    assert auc(folder, rows) < 0.8 < 0.95 < auc(folder / "best", rows)
    assert main(["report", f"run={folder / 'best'}"]) == 0
    result = json.loads((folder / "best" / "result.json").read_text())
    assert result["test"]["auc"] == pytest.approx(card["figures"]["auc"][card["best"]])


def test_a_refit_renews_each_sites_best_model_and_scores_none(sites, tmp_path):
    outcome = sites("model=linear", "refit=true")
    tested, refitted = sorted((tmp_path / "odd" / "runs").iterdir())
    assert np.array_equal(fl_app.load(refitted).model.weights, outcome.model.weights)
    assert (tested / "scorecard.json").exists() and not (refitted / "scorecard.json").exists()
    rows = pd.read_csv(tmp_path / "odd.csv")
    before, after = (fl_app.load(run / "best").predict(rows)["p_1"] for run in (tested, refitted))
    assert not np.allclose(before, after)
    assert auc(refitted / "best", rows) > 0.95


@pytest.mark.parametrize("run", ["model=mlp dp=none", "model=trees dp=record"])
def test_a_site_refuses_a_run_that_would_ignore_its_weights(banks, recorder, run):
    banks[0]["data.weight"] = "amount"
    settings = compose(["runtime=deployment", "num_nodes=3", "rounds=2", *run.split()])
    with pytest.raises(UserError, match=r"alder refuses: .*data\.weight"):
        coordinate(recorder(3, banks), settings)


def test_a_model_is_judged_at_the_threshold_that_it_is_saved_with(sites, tmp_path):
    outcome = sites("model=linear", "select=accuracy")
    cards = [json.loads(path.read_text()) for path in tmp_path.glob("*/runs/*/scorecard.json")]
    at_sites = [card["validation"]["federated"] for card in cards]
    right = sum(metrics["accuracy"] * metrics["rows"] for metrics in at_sites)
    together = outcome.result["validation"]
    assert right == pytest.approx(together["accuracy"] * together["rows"])
