"""The threshold and the metrics of a private run, against the exact ones."""

import numpy as np
import pandas as pd
import pytest
from flwr.app import Error, Message

from fl_app import client_app
from fl_app.config.compose import compose
from fl_app.data import generated
from fl_app.data.splits import Split
from fl_app.learners.noised_evaluation import NoisedEvaluate, read_scores
from fl_app.node.site.ledger import Ledger
from fl_app.node.site.policy import Site
from fl_app.privacy.noise import noised
from fl_app.protocol.shard import Shard
from fl_app.tasks.population import load_population

PRIVATE = "task=fraud", "model=mlp", "data.size=20000", "dp=record", "rounds=4"


def asked(federate, recorder, *run):
    grid = recorder(1)
    outcome = federate(*run, grid=grid)
    return outcome, grid.heard[-1], load_population(compose(run))


def test_a_private_model_alerts_within_its_budget(federate):
    test = federate(*PRIVATE).result["test"]
    assert test["recall"] > 0.2 and test["precision"] > 0.2
    test = federate(*PRIVATE, "threshold.alert_rate=0.05").result["test"]
    assert test["alerts"] / test["rows"] == pytest.approx(0.05, abs=0.025)


@pytest.mark.parametrize(
    "run", [PRIVATE, ("task=journey", "data.size=6000", "dp=record", "rounds=2")]
)
def test_noised_metrics_are_near_the_exact_ones(federate, recorder, run):
    outcome, heard, population = asked(federate, recorder, *run)
    shard = Shard("node 1", heard.plan, population, range(population.clients))
    query = NoisedEvaluate({"weights": outcome.model.weights})
    counts = query.compute(shard)["counts"]
    classes = len(heard.plan.schema.classes)
    _, test = read_scores(noised(counts.ravel(), 1.0).reshape(2, -1), classes, 1.0)
    found, exact = test.metrics(outcome.model.spec.margin), outcome.result["test"]
    # A case counts about as much as one row, whatever its length.
    for name, tolerance in {"auc": 0.04, "accuracy": 0.02 if classes == 2 else 0.1}.items():
        assert found.get(name, 0) == pytest.approx(exact.get(name, 0), abs=tolerance)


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
