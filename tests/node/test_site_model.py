"""A site's model is its own, improved by the shared one."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import fl_app
from fl_app.__main__ import main
from fl_app.config.compose import compose
from fl_app.data.transactions import transactions
from fl_app.errors import UserError
from fl_app.inference.endpoint.service import Service
from fl_app.runtimes.local import LocalGrid
from fl_app.server.coordinator import coordinate

# Each site's rows, and the column that its label follows.
RULES = {"large": (1500, "a"), "small": (150, "a"), "odd": (500, "b")}


def draw(rows, column, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 8)), columns=list("abcdefgh"))
    signal = frame[column] + 0.3 * frame[list("cdefgh")].sum(axis=1)
    return frame.assign(y=(signal + 0.4 * random.normal(size=rows) > 0).astype(int))


def deploy(folder, frames, *given, **config):
    grid = LocalGrid(len(frames))
    for context, (name, frame) in zip(grid.contexts.values(), frames.items(), strict=True):
        frame.to_csv(folder / f"{name}.csv", index=False)
        context.node_config = {
            "name": name,
            "folder": str(folder / name),
            "data.path": str(folder / f"{name}.csv"),
            "data.label": "y",
            "require-dp": False,
            **config,
        }
    return coordinate(grid, compose(["runtime=deployment", f"num_nodes={len(frames)}", *given]))


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setattr("fl_app.node.handler.print_log", lambda: None)


@pytest.fixture
def frames():
    return {name: draw(*rule, seed) for seed, (name, rule) in enumerate(RULES.items())}


def auc(run, rows):
    return roc_auc_score(rows["y"], fl_app.load(run).predict(rows)["p_1"])


@pytest.mark.slow
def test_under_dp_a_site_that_differs_keeps_its_skill(frames, tmp_path, cli):
    frames = {name: frame.assign(score=frame["a"]) for name, frame in frames.items()}
    outcome = deploy(tmp_path, frames, "model=linear", "output=run", **{"data.baseline": "score"})
    odd, small = tmp_path / "odd" / "latest", tmp_path / "small" / "latest"
    assert np.array_equal(fl_app.load(odd / "shared").model.weights, outcome.model.weights)
    fresh = draw(3000, "b", seed=7)
    assert auc(odd / "shared", fresh) < 0.85 < 0.93 < auc(odd, fresh)
    assert log_loss(fresh["y"], fl_app.load(odd).predict(fresh)["p_1"]) < 0.33

    cards = [json.loads((run / "scorecard.json").read_text()) for run in (odd, small)]
    assert cards[0]["shared_weight"] < cards[1]["shared_weight"] / 2
    figures = cards[0]["figures"]["auc"]
    assert figures["baseline"] < 0.65 and figures["blend"] > figures["alone"] - 0.01

    # The model in use has also trained on the rows that tested it.
    served, tested = (fl_app.load(run).predict(fresh)["p_1"] for run in (odd, odd / "tested"))
    assert not np.allclose(served, tested)
    hashes = [json.loads((run / "card.json").read_text()) for run in (odd, small, tmp_path / "run")]
    assert len({card["shared_hash"] for card in hashes}) == 1
    assert len({card["model_hash"] for card in hashes}) == 3
    assert main(["report", f"run={odd}"]) == 0
    assert hashes[0]["shared_hash"] in (odd / "report.html").read_text()

    model = fl_app.load(small)
    chances = model.predict(fresh[:30], explain=1)
    log_odds = np.log(chances["p_1"] / chances["p_0"])
    parts = model.contributions(fresh[:30])
    assert parts.sum(axis=1).to_numpy() == pytest.approx(log_odds, abs=1e-3)
    assert parts["(base)"].std() < 1e-3  # so the columns explain all that differs between rows
    assert model.predict(fresh.iloc[0].to_dict())["p_1"][0] == pytest.approx(chances["p_1"][0])
    fresh.assign(c=fresh["c"] + 3).to_csv("moved.csv", index=False)
    assert "Drift since training" in cli("predict", f"run={odd}", "input=moved.csv", "output=o.csv")

    shutil.rmtree(odd / "model" / "shared")
    shutil.copytree(small / "model" / "shared", odd / "model" / "shared")
    (odd / "model" / "shared" / "weights.safetensors").write_bytes(b"")
    with pytest.raises(UserError, match="damaged"):
        fl_app.load(odd)


@pytest.mark.slow
def test_a_site_keeps_a_class_that_the_federation_does_not_name(tmp_path):
    def labelled(rows, seed, classes):
        frame = draw(rows, "a", seed)
        names = np.where(frame["a"] > 0, "high", "low").astype(object)
        names[(frame["b"] > 1) & (classes > 2)] = "wide"
        names[(frame["b"] < -1.9) & (classes > 3)] = "rare"
        return frame.assign(y=names)

    frames = {"one": labelled(1200, 0, 4), "two": labelled(600, 1, 3), "three": labelled(600, 2, 3)}
    outcome = deploy(tmp_path, frames, "model=linear", "dp=none", **{"min-count": 40})
    assert "rare" not in outcome.model.spec.agreed.classes
    model, fresh = fl_app.load(tmp_path / "one" / "latest"), labelled(2000, 9, 4)
    assert set(model.classes) == {"high", "low", "wide", "rare"}
    predicted = model.predict(fresh, explain=1)
    assert (predicted["prediction"] == fresh["y"]).mean() > 0.93
    far_out = predicted[fresh["b"] < -2.4]
    assert (far_out["prediction"] == "rare").mean() > 0.5
    assert far_out["reason_1"].str.startswith("b = ").mean() > 0.5


@pytest.mark.slow
def test_a_site_with_one_class_gets_the_shared_model(frames, tmp_path):
    frames["small"] = frames["small"][frames["small"]["y"] == 0]
    outcome = deploy(tmp_path, frames, "model=linear", "data.classes=0,1")
    model = fl_app.load(tmp_path / "small" / "latest").model
    assert model.shared is None and np.array_equal(model.weights, outcome.model.weights)


@pytest.mark.slow
def test_a_refit_puts_the_shared_model_of_all_rows_into_each_blend(frames, tmp_path):
    outcome = deploy(tmp_path, frames, "model=linear", "dp=none", "refit=true")
    tested, refitted = sorted((tmp_path / "odd" / "runs").iterdir())
    assert (tmp_path / "odd" / "latest").resolve() == refitted
    assert np.array_equal(fl_app.load(refitted / "shared").model.weights, outcome.model.weights)
    before, after = (fl_app.load(run).model for run in (tested, refitted))
    assert np.array_equal(before.weights, after.weights)
    assert not np.array_equal(before.shared.weights, after.shared.weights)
    assert auc(refitted, draw(2000, "b", seed=7)) > 0.93


def test_a_failure_of_the_own_part_stays_in_the_sites_log(frames, tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise ValueError("the row of Ms Secret")

    monkeypatch.setattr("fl_app.server.one_party.train_alone", fail)
    outcome = deploy(tmp_path, frames, "model=linear", "rounds=2")
    assert len(outcome.result["model_at"]) == 3 and "Ms Secret" in caplog.text
    assert not (tmp_path / "odd" / "latest").exists()
    assert list(tmp_path.glob("odd/runs/*/shared/model/schema.json"))


@pytest.mark.slow
def test_under_dp_only_the_own_part_has_the_weights(tmp_path, caplog):
    def sampled(seed):  # one negative in ten is kept
        frame = draw(3000, "a", seed)
        frame["y"] = (frame["a"] + np.random.default_rng(seed).normal(size=3000) > 1.5).astype(int)
        return frame[(frame["y"] == 1) | (frame.index % 10 == 0)].assign(w=10 - 9 * frame["y"])

    frames = {name: sampled(seed) for seed, name in enumerate(RULES)}
    deploy(tmp_path, frames, "model=linear", "data.weight=w", "patience=5")
    assert "the shared model does not use data.weight" in caplog.text
    latest, traffic = tmp_path / "odd" / "latest", draw(2000, "a", seed=7)
    own, shared = (fl_app.load(run).predict(traffic)["p_1"] for run in (latest, latest / "shared"))
    assert own.mean() == pytest.approx(0.144, abs=0.04)  # the chance that a + noise > 1.5
    assert shared.mean() > 0.3


@pytest.mark.slow
def test_under_dp_the_own_part_reads_counterparties_and_serves_with_history(tmp_path):
    export = transactions(6000).rename(columns={"fraud": "y"})
    banks = {name: own.drop(columns="bank") for name, own in export.groupby("bank", observed=True)}
    banks = dict(list(banks.items())[:2])
    roles = {"time": "time", "entity": "card", "amount": "amount", "counterparty": "merchant"}
    config = {f"data.{role}": name for role, name in roles.items()}
    deploy(tmp_path, banks, "data.classes=0,1", "rounds=5", **config)
    name, rows = next(iter(banks.items()))
    predictor = fl_app.load(tmp_path / name / "latest")
    columns = [part.spec.agreed.columns for _, part in predictor.model.parts]
    assert ["merchant: frauds in 7d" in own for own in columns] == [True, False]

    earlier, new = rows[:-20], rows[-20:].drop(columns="y")
    expected = predictor.predict(new, history=earlier, explain=2)
    service = Service(tmp_path / name / "latest", (), {}, None)
    as_requests = json.loads(rows.to_json(orient="records", date_format="iso", date_unit="us"))
    service.predict(as_requests[:-20], 0)
    served = [service.predict([row | {"y": None}], 2)[0] for row in as_requests[-20:]]
    assert [row["p_1"] for row in served] == pytest.approx(expected["p_1"].tolist(), abs=1e-6)
    assert [row["reason_1"] for row in served] == expected["reason_1"].tolist()


def test_with_exact_sums_a_site_refuses_a_network_that_would_ignore_its_weights(banks, recorder):
    banks[0]["data.weight"] = "amount"
    settings = compose(["runtime=deployment", "num_nodes=3", "model=mlp", "dp=none"])
    with pytest.raises(UserError, match=r"alder refuses: .*data\.weight"):
        coordinate(recorder(3, banks), settings)
