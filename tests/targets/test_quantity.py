"""A label that is a number. The rows are generated, unless a test names a public set."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.linear_model import Ridge

import fl_app
from fl_app.config.compose import compose
from fl_app.config.settings import Threshold
from fl_app.data.splits import Split
from fl_app.learners.noised_errors import CELLS, error_cells, error_intervals
from fl_app.server.summary import summary
from fl_app.targets.metrics import OF_A_QUANTITY
from fl_app.targets.quantity import Quantity
from fl_app.tasks.numeric_labels import has_quantity
from fl_app.tasks.population import load_population

RUN = "data.path=rows.csv", "data.label=y"
LABELS = {
    "plain": lambda signal, noise: 3 * signal + noise,
    "millions": lambda signal, noise: np.round(4e6 * np.exp(0.5 * signal + 0.1 * noise)),
    "far from zero": lambda signal, noise: 1e9 + 3 * signal + noise,
    "tiny": lambda signal, noise: 1e-7 * (3 * signal + noise),
    "claims": lambda signal, noise: np.round(900 * (signal + 0.4 * noise - 0.8).clip(0) ** 1.5, 2),
}


def table(kind="plain", rows=3000, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": random.normal(size=rows), "other": random.normal(size=rows)})
    frame["town"] = random.choice(["north", "south", "west"], rows)
    signal = frame["x"] + 0.5 * (frame["town"] == "west")
    return frame.assign(y=LABELS[kind](signal, random.normal(size=rows)))


def train(cli, frame, *settings):
    frame.to_csv("rows.csv", index=False)
    cli("train", *RUN, "output=run", *settings)
    return json.loads(Path("run/result.json").read_text())


def covered(frame, scored):
    return frame["y"].between(scored["low"], scored["high"]).mean()


@pytest.mark.parametrize("kind", LABELS)
def test_any_size_and_shape_is_learnt_with_an_interval_that_holds(cli, kind):
    frame = table(kind)
    result = train(cli, frame, "num_clients=5", "partition=dirichlet")
    assert result["classes"] == [] and result["test"]["r2"] > 0.7
    fresh = table(kind, seed=1)
    scored = fl_app.load("run").predict(fresh.drop(columns="y"))
    assert list(scored) == ["prediction", "low", "high"]
    assert 0.75 < covered(fresh, scored) < 0.85
    assert scored["prediction"].between(scored["low"], scored["high"]).all()
    assert frame["y"].min() < 0 or scored["low"].min() >= 0

    population = load_population(compose([*RUN, "num_clients=5", "partition=dirichlet"]))
    test = frame.iloc[population.rows.positions[population.span(Split.TEST)]]
    scored = fl_app.load("run").predict(test)
    expected = {
        "rmse": metrics.root_mean_squared_error(test["y"], scored["prediction"]),
        "mae": metrics.mean_absolute_error(test["y"], scored["prediction"]),
        "r2": metrics.r2_score(test["y"], scored["prediction"]),
        "coverage": covered(test, scored),
    }
    assert {name: result["test"][name] for name in expected} == pytest.approx(expected, rel=3e-3)


@pytest.mark.parametrize(
    ("values", "settings", "is_quantity"),
    [
        (np.arange(5), (), False),
        (np.arange(1, 11) / 2, (), False),
        (np.arange(77), (), False),
        (np.arange(17, 91), (), True),
        (np.arange(30) / 4, (), True),
        (np.arange(5), ("task.predict=number",), True),
        (np.arange(17, 91), ("task.predict=class",), False),
        ([f"{code:04}" for code in range(0, 900, 9)], (), False),
    ],
)
def test_what_is_plainly_a_quantity(cli, values, settings, is_quantity):
    table().assign(y=np.resize(values, 3000)).to_csv("rows.csv", index=False)
    assert has_quantity(load_population(compose([*RUN, *settings])).dataset.roles) == is_quantity


def test_a_label_as_a_spreadsheet_saves_it_reads_like_a_clean_one(cli):
    frame = table("millions").round(3)
    frame.loc[:9, "y"] = np.nan
    clean = train(cli, frame, "rounds=5")
    spelled = [f"{value:,.2f} €".translate(str.maketrans(",.", ".,")) for value in frame["y"]]
    frame.assign(y=["n/a"] * 10 + spelled[10:]).to_csv("de.csv", sep=";", decimal=",", index=False)
    cli("train", "data.path=de.csv", "data.label=y", "rounds=5", "output=de")
    assert json.loads(Path("de/result.json").read_text())["test"] == pytest.approx(clean["test"])
    assert "problem" not in fl_app.load("de").predict(frame.drop(columns="y"))


def test_the_linear_model_is_ridge_regression(cli):
    frame = table().drop(columns="town")
    train(cli, frame, "model=linear", "patience=null", "model.l2=1e-6", "refit=true")
    inputs = frame[["x", "other"]]
    expected = Ridge(alpha=1e-6).fit(inputs, frame["y"]).predict(inputs)
    found = fl_app.load("run").predict(frame)["prediction"]
    assert metrics.r2_score(expected, found) > 0.98  # its inputs are compressed in the tails


@pytest.mark.parametrize(
    "settings",
    [
        "strategy=fedavg",
        "strategy=fedavg model._target_=tests.targets.test_quantity.Line",
        "dp=record",
        *(
            pytest.param(settings, marks=pytest.mark.slow)
            for settings in (
                *(f"strategy={name}" for name in ("fedprox", "scaffold", "fedper", "median")),
                *(f"dp=record model={name}" for name in ("linear", "mlp")),
            )
        ),
    ],
)
def test_networks_and_private_models_learn_it(cli, settings):
    rounds = [] if "dp=" in settings else ["rounds=8"]
    settings = settings.replace("tests.targets.test_quantity", __name__).split()
    result = train(cli, table("millions", 8000), "num_clients=3", *rounds, *settings)
    assert result["test"]["r2"] > 0.6
    assert 0.72 < result["test"]["coverage"] < 0.88


def test_too_few_rows_for_noised_scores_get_a_wide_interval(cli):
    train(cli, table(rows=1000), "dp=record")
    fresh = table(seed=1)
    assert covered(fresh, fl_app.load("run").predict(fresh)) > 0.75


class Line(torch.nn.Linear):
    def __init__(self, features, classes):
        super().__init__(features, classes)


def test_reasons_add_up_to_the_prediction_in_the_labels_unit(cli):
    frame = table("millions")
    train(cli, frame, "rounds=60")
    model = fl_app.load("run")
    rows = frame.nlargest(5, "x")
    scored = model.predict(rows, explain=1)
    assert scored["reason_1"].str.fullmatch(r"x = .* \(\+[\d,]{9,}\)").all()
    parts = model.contributions(rows)
    assert parts.sum(axis=1).to_numpy() == pytest.approx(scored["prediction"], rel=1e-4)


@pytest.mark.slow
def test_every_command_takes_it(cli):
    frame = table("claims", 1200)
    train(cli, frame, "rounds=10")
    assert "up to 0" in cli("inspect", *RUN)
    printed = cli("predict", "run=run", "input=rows.csv", "output=scored.csv")
    assert "root mean squared error" in printed and "days" not in printed
    cli("report", "run=run")
    page = Path("run/report.html").read_text()
    assert "root mean squared error" in page and "(days)" not in page
    cli("export", "run=run", "output=model.onnx")
    assert "nothing is ranked" not in cli("train", "-m", *RUN, "model=trees,linear", "rounds=3")
    cli("train", "resume=run", "rounds=12")
    frame.assign(y=frame["y"].clip(upper=3).round()).to_csv("few.csv", index=False)
    cli("train", "data.path=few.csv", "init=run", "rounds=2", "output=next")
    assert "low" in fl_app.load("next").predict(frame)
    assert "no classes or alerts" in cli("train", *RUN, "threshold.alert_rate=0.1", fails=True)
    assert "needs numbers" in cli(
        "train", RUN[0], "data.label=town", "task.predict=number", fails=True
    )


@pytest.mark.slow
def test_a_comparison_blends_each_clients_model(cli):
    frame = table("millions", 2400).assign(bank=np.resize(["a", "b"], 2400))
    frame.loc[frame["bank"] == "b", "y"] *= 2
    frame.to_csv("rows.csv", index=False)
    printed = cli("compare", *RUN, "data.client=bank", "seeds=2", "output=c")
    assert "R²" in printed
    arms = json.loads(Path("c/result.json").read_text())["own_rows"]["arms"]
    errors = {arm: found["rmse"]["mean"] for arm, found in arms.items()}
    assert max(errors["best"], errors["deployed"]) < 1.05 * errors["local"] < errors["federated"]
    assert "Majority" not in Path("c/report.html").read_text()

    blend = fl_app.load("c/best/1")
    rows = frame[frame["bank"] == "a"][:50]
    predicted = blend.predict(rows)["prediction"]
    assert metrics.r2_score(rows["y"], predicted) > 0.8
    assert blend.contributions(rows).sum(axis=1).to_numpy() == pytest.approx(predicted, rel=1e-4)
    cli("export", "run=c/best/1", "output=blend.onnx")


@pytest.mark.slow
def test_sites_make_their_models_under_dp(federate, recorder, tmp_path, monkeypatch):
    monkeypatch.setattr("fl_app.node.handler.print_log", lambda: None)
    sites = []
    for seed, name in enumerate(["alder", "birch", "cedar"]):
        table("millions", seed=seed).to_csv(tmp_path / f"{name}.csv", index=False)
        files = {"data.path": str(tmp_path / f"{name}.csv"), "folder": str(tmp_path / name)}
        sites.append({"name": name, "data.label": "y", **files})
    outcome = federate("task=fraud", "runtime=deployment", grid=recorder(3, sites))
    fresh = table("millions", seed=9)
    (run,) = (tmp_path / "alder" / "runs").iterdir()
    shared, blend = (fl_app.load(folder).predict(fresh) for folder in (run / "shared", run))
    true_error = metrics.root_mean_squared_error(fresh["y"], shared["prediction"])
    true_mae = metrics.mean_absolute_error(fresh["y"], shared["prediction"])
    assert outcome.result["test"]["mae"] == pytest.approx(true_mae, rel=0.15)
    low, high = outcome.result["intervals"]["test"]["rmse"]
    assert low < true_error < high
    assert "hidden" not in summary(outcome.result)["test mean absolute error"]
    assert metrics.r2_score(fresh["y"], blend["prediction"]) > 0.9
    assert 0.73 < covered(fresh, blend) < 0.87 and 0.73 < covered(fresh, shared) < 0.87


@pytest.mark.parametrize("tail", [0.0, 0.5])
def test_noised_intervals_hold_the_exact_metrics(tail):
    random = np.random.default_rng(0)
    target = Quantity.of(np.sort(random.normal(size=999)), np.ones(999))
    held = []
    for _ in range(10):
        signal = random.normal(size=(2, 1500))
        labels = signal + 0.5 * random.normal(size=signal.shape) * np.exp(tail * signal)
        cells = (
            error_cells(target, own[:, None], true)
            for own, true in zip(signal, labels, strict=True)
        )
        counts = np.array([np.bincount(own.ravel(), minlength=CELLS) for own in cells]) / 3**0.5
        intervals = error_intervals(random.normal(counts, 1.5), target, 1.5, split=1, margin=0.7)
        exact = target.score(signal[1][:, None], labels[1]).metrics(0.7)
        held += [intervals[name][0] < exact[name] < intervals[name][1] for name in OF_A_QUANTITY]
        assert intervals["mae"][1] < 1.3 * exact["mae"]
    assert np.mean(held) > 0.9


def test_weighted_scores_of_parties_add_up_to_scikit_learns():
    random = np.random.default_rng(0)
    labels, weights = random.normal(size=500), random.random(500)
    logits = (labels + random.normal(size=500))[:, None]
    target = Quantity.of(np.linspace(-9, 9, 99), np.ones(99))
    parts = (target.score(logits[at::2], labels[at::2], weights=weights[at::2]) for at in (0, 1))
    scores = sum(parts, target.no_scores())
    found = scores.metrics(
        scores.choose_margin(Threshold(alert_rate=None, false_positive_rate=None))
    )
    assert found["r2"] == pytest.approx(metrics.r2_score(labels, logits, sample_weight=weights))
    assert found["coverage"] == pytest.approx(0.8, abs=0.01)
