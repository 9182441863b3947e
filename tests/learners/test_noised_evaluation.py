"""The threshold and the metrics of a private run, against the exact ones."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from flwr.app import Error, Message

from fl_app import client_app
from fl_app.config.compose import compose
from fl_app.data import generated
from fl_app.data.splits import Split
from fl_app.node.site.ledger import Ledger
from fl_app.node.site.policy import Site
from fl_app.server.private_loop import PrivateRounds
from fl_app.server.summary import summary
from fl_app.targets.class_scores import ClassScores
from fl_app.targets.noised_scores import NoisedScores, score_cells, without_drowned
from fl_app.tasks.population import load_population

PRIVATE = "task=fraud", "model=mlp", "data.size=20000", "dp=record", "rounds=4"


@pytest.mark.slow
def test_a_private_model_alerts_within_its_budget(federate):
    test = federate(*PRIVATE).result["test"]
    assert test["recall"] > 0.2 and test["precision"] > 0.2
    test = federate(*PRIVATE, "threshold.alert_rate=0.05").result["test"]
    assert test["alerts"] / test["rows"] == pytest.approx(0.05, abs=0.025)


@pytest.fixture
def both_choices(monkeypatch):
    """For each simulation, what a deployment would report and what exact sums give."""
    found, choose = [], PrivateRounds.choose

    def choose_both(rounds, state):
        exact = choose(rounds, state)
        found.append((choose(replace(rounds, scored=False), state), exact.test_metrics))
        return exact

    monkeypatch.setattr(PrivateRounds, "choose", choose_both)
    return found


def holds(choice, exact, name):
    low, high = choice.intervals["test"].get(name, (0, None))
    return low <= exact[name] <= (np.inf if high is None else high)


@pytest.mark.parametrize("positives", [25, 100, 2000])
def test_the_intervals_hold_the_exact_metrics(positives):
    random = np.random.default_rng(positives)
    names = "auc", "average_precision", "precision", "recall", "accuracy", "loss", "rows"
    held = []
    for _ in range(12):
        labels = (np.arange(8000) < positives).astype(int)
        margins = random.normal(size=8000) * (1 + labels) - 5 + random.uniform(2, 8) * labels
        logits = np.column_stack([0 * margins, margins])
        counts = np.bincount(score_cells(logits, labels)[:, 0], minlength=256)
        noised = NoisedScores(counts + random.normal(0, 1.2, (1, 256)), np.full(256, 1.2), 2)
        exact, intervals = ClassScores.of(logits, labels).metrics(-2.0), noised.intervals(0, -2.0)
        held.append([intervals[name][0] <= exact[name] <= intervals[name][1] for name in names])
    assert np.mean(held) >= 0.9
    low, high = intervals["auc"]
    assert high - low < 0.03 or positives < 2000


@pytest.mark.slow
def test_over_a_hundred_runs_with_rare_positives_the_intervals_hold(
    federate, both_choices, tmp_path
):
    random = np.random.default_rng(0)
    # About 50 test positives. With fewer, most runs withhold the AUC, which tests little.
    frame = pd.DataFrame(random.normal(size=(30_000, 3)), columns=["a", "b", "c"])
    frame["fraud"] = 2 * frame["a"] + frame["b"] ** 2 + random.logistic(size=len(frame)) > 9
    frame.to_parquet(tmp_path / "rare.parquet")
    run = f"data.path={tmp_path / 'rare.parquet'}", "data.label=fraud", "dp=record", "rounds=12"
    for seed in range(100):
        federate(*run, "eval_every=12", f"seed={seed}")
    for name in ("auc", "average_precision", "recall", "accuracy", "loss", "rows"):
        held = sum(holds(choice, exact, name) for choice, exact in both_choices)
        told = sum(choice.test_metrics[name] is not None for choice, _ in both_choices)
        print(f"{name}: held in {held} of 100 runs, reported in {told}")
        assert held >= 90 and told >= 50


@pytest.mark.slow
def test_a_private_journey_counts_rows_and_not_cases(federate, both_choices, monkeypatch):
    monkeypatch.setattr("fl_app.server.budget.needs_scores", lambda *_: True)
    run = "task=journey", "data.size=6000", "rounds=1"
    paths = federate(*run, "dp=record").result["journey"]["map"]["paths"]
    ((choice, exact),) = both_choices
    assert choice.test_metrics["rows"] == pytest.approx(exact["rows"], rel=0.15)
    assert choice.test_metrics["accuracy"] == pytest.approx(exact["accuracy"], abs=0.1)
    real = federate(*run).result["journey"]["map"]["paths"]
    counts = [[path["count"] for path in own[:3]] for own in (paths, real)]
    assert counts[0] == pytest.approx(counts[1], rel=0.2)


def test_a_metric_that_the_noise_drowns_is_withheld():
    counts = np.zeros((1, 256))
    counts[0, 40:50], counts[0, 128 + 60] = 1000, 4
    noised = NoisedScores(counts, np.full(256, 3.0), 2)
    metrics = without_drowned(noised.estimate(0).metrics(-1.0), noised.intervals(0, -1.0))
    assert metrics["auc"] is None and metrics["average_precision"] is None
    assert metrics["accuracy"] > 0.99 and metrics["rows"] == 10_004


@pytest.mark.slow
def test_a_repeated_request_for_the_scores_is_free(federate, recorder, banks, monkeypatch):
    app, lost = client_app.app, []

    def losing(message, context):
        reply = app(message, context)
        if "NoisedEvaluate" in message.content["ask"]["request"] and not lost:
            lost.append(reply)
            return Message(Error(0, "lost"), reply_to=message)
        return reply

    monkeypatch.setattr(client_app, "app", losing)
    run = "task=fraud", "runtime=deployment", "num_nodes=3", "model=mlp", "rounds=2"
    result = federate(*run, grid=recorder(3, banks)).result
    assert lost and 150 < result["test"]["rows"] < 500
    spent = Ledger.load(Site.from_config(banks[0], 0)).spent(1e-5)["record"]
    assert spent == pytest.approx(result["privacy"]["epsilon"]) and spent <= 4


@pytest.mark.slow
def test_a_deployment_shows_its_intervals_in_the_summary_the_report_and_the_card(
    federate, recorder, banks, cli, tmp_path
):
    run = "task=fraud", "runtime=deployment", "num_nodes=3", "rounds=3", f"output={tmp_path / 'r'}"
    result = federate(*run, grid=recorder(3, banks)).result
    intervals = result["intervals"]["test"]
    assert intervals.keys() == result["test"].keys()
    low, high = intervals["rows"]
    shown = f"{result['test']['rows']:.0f} ({low:.0f} to {high:.0f})"
    assert summary(result)["test rows"] == shown
    cli("report", f"run={tmp_path / 'r'}")
    assert " ".join((tmp_path / "r" / "report.html").read_text().split()).count(shown) == 2


def test_declared_dates_split_the_rows_under_dp(federate, tmp_path):
    frame, _ = generated.demo("fraud", 2000)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(len(frame)) % 100, "D")
    frame.assign(day=days).to_csv(tmp_path / "a.csv", index=False)
    run = [f"data.path={tmp_path / 'a.csv'}", "data.label=fraud", "data.time=day", "dp=record"]
    run += [
        "split.validation_from=2024-03-01",
        "split.test_from=2024-03-21",
        "model=mlp",
        "rounds=1",
    ]
    population = load_population(compose(run))
    day = population.rows.positions % 100
    spans = [(day[population.span(s)].min(), day[population.span(s)].max()) for s in Split]
    assert spans == [(0, 59), (60, 79), (80, 99)]
    assert federate(*run).result["test"]["rows"] == (day >= 80).sum()
