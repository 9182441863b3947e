"""An alert budget is refused if the validation rows cannot resolve it, and else reported."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

import fl_app
from fl_app.config.compose import compose
from fl_app.studies.compare import scikit_learn
from fl_app.tasks.population import load_population

RUN = "train", "task=fraud", "data.size=4000", "rounds=3"


@pytest.mark.parametrize("name", ["alert_rate", "false_positive_rate"])
def test_a_rate_below_one_row_is_refused_with_the_rows_that_it_needs(cli, name):
    printed = " ".join(cli(*RUN, f"threshold.{name}=0.00001", fails=True).split())
    assert f"threshold.{name}=1e-05 needs at least 100,000 validation rows" in printed


def test_the_summary_shows_the_rate_reached(cli):
    printed = " ".join(cli(*RUN, "threshold.alert_rate=0.05", "output=run").split())
    test = json.loads(Path("run/result.json").read_text())["test"]
    assert f"{100 * test['alerts'] / test['rows']:.3g}% on the test rows (set for 5%)" in printed


@pytest.mark.parametrize("extra", [(), ("secure_sum=true",), ("model=linear",)])
def test_sampled_rows_give_the_figures_and_the_threshold_of_all_traffic(cli, extra):
    random = np.random.default_rng(0)
    traffic = pd.DataFrame({"fraud": random.random(200_000) < 0.01})
    traffic["x"] = random.normal(2.5 * traffic["fraud"])
    traffic["weight"] = np.where(traffic["fraud"], 1, 12.5)
    traffic[random.random(len(traffic)) < 1 / traffic["weight"]].to_csv("sample.csv", index=False)
    roles = "data.path=sample.csv", "data.label=fraud", "data.weight=weight"
    cli("train", *roles, "threshold.alert_rate=0.03", "rounds=25", "output=run", *extra)
    test = json.loads(Path("run/result.json").read_text())["test"]

    scored = fl_app.load("run").predict(traffic[["x"]])
    alerts = scored["prediction"] == scored.columns[-1].removeprefix("p_")
    assert alerts.mean() == pytest.approx(0.03, rel=0.3)
    assert test["precision"] == pytest.approx(traffic["fraud"][alerts].mean(), rel=0.25)
    expected = average_precision_score(traffic["fraud"], scored.iloc[:, -1])
    assert test["average_precision"] == pytest.approx(expected, abs=0.1)


def sampled_traffic():
    """A tenth of the rows are frauds, and each other row stands for ten."""
    random = np.random.default_rng(0)
    sample = pd.DataFrame({"fraud": (random.random(3000) < 0.1).astype(int)})
    sample["x"] = random.normal(2 * sample["fraud"])
    sample["weight"] = np.where(sample["fraud"], 1, 10)
    sample.to_csv("sample.csv", index=False)
    return sample, ("data.path=sample.csv", "data.label=fraud", "data.weight=weight")


def test_predict_counts_each_row_by_its_weight(cli):
    sample, roles = sampled_traffic()
    cli("train", *roles, "model=linear", "rounds=5", "output=run")
    printed = cli("predict", "run=run", "input=sample.csv", "output=scored.csv")
    scores = pd.read_csv("scored.csv")["p_1"]
    expected = average_precision_score(sample["fraud"], scores, sample_weight=sample["weight"])
    shown = re.search(r"average precision\s+([\d.]+)", printed)
    assert float(shown[1]) == pytest.approx(expected, abs=0.005)


def test_scikit_learn_s_arm_gives_the_chances_of_all_traffic():
    sample, roles = sampled_traffic()
    settings = compose([*roles, "model=linear", "rounds=1"])
    population = load_population(settings)
    schema = fl_app.load(fl_app.train(*roles, "model=linear", "rounds=1").folder).model.spec.agreed
    logits = scikit_learn.fit(population, schema, 0).logits(np.arange(len(sample)))
    chance = np.average(np.exp(logits[:, 1]), weights=population.rows.weights)
    assert chance == pytest.approx(np.average(sample["fraud"], weights=sample["weight"]), rel=0.3)


def test_a_positive_class_that_is_the_large_majority_is_pointed_out(cli):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=600), "approved": random.random(600) < 0.9})
    frame.astype({"approved": int}).to_csv("loans.csv", index=False)
    run = "train", "data.path=loans.csv", "data.label=approved", "rounds=2"
    assert "data.positive=0" in cli(*run)
    assert "data.positive" not in cli(*run, "data.positive=1")
