"""Alerts by expected loss, and constraints on the amount."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import fl_app
from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.data.transactions import transactions
from fl_app.errors import UserError
from fl_app.inference.endpoint.service import Service
from fl_app.tasks.population import load_population

EXPORT = transactions(6000).astype({"time": "str", "card": "str"})
ROLES = "data.label=fraud", "data.time=time", "data.amount=amount", "data.client=bank"
COST = "threshold.review_cost=4"


@pytest.mark.parametrize("history", [(), ("data.entity=card",)])
def test_alerts_and_results_follow_the_expected_loss(cli, tmp_path, history):
    EXPORT.to_csv("export.csv", index=False)
    printed = cli(
        "train", "data.path=export.csv", *ROLES, *history, COST, "rounds=20", "output=run"
    )
    assert "money saved" in printed and "from p =" not in printed
    assert "money saved" in cli("predict", "run=run", "input=export.csv", "output=out.csv")
    scored = EXPORT.join(pd.read_csv("out.csv"))
    losses = scored["p_1"] * scored["amount"]
    np.testing.assert_allclose(scored["expected_loss"], losses, rtol=1e-4)
    assert scored["prediction"].tolist() == (losses > 4).tolist()
    alerts = scored["prediction"] == 1
    assert scored["p_1"][alerts].min() < scored["p_1"][~alerts].max()  # so no one threshold does it

    population = load_population(compose(["resume=run"]))
    test = scored.iloc[population.rows.positions[population.span(Split.TEST)]]
    truth, raised = test["fraud"], test["prediction"]
    caught = test["amount"] @ (truth * raised)
    expected = {
        "money_saved": caught - 4 * raised.sum(),
        "alerts": raised.sum(),
        "precision": metrics.precision_score(truth, raised),
        "recall": metrics.recall_score(truth, raised),
        "accuracy": metrics.accuracy_score(truth, raised),
        "macro_f1": metrics.f1_score(truth, raised, average="macro"),
    }
    result = json.loads((tmp_path / "run" / "result.json").read_bytes())
    assert {name: result["test"][name] for name in expected} == pytest.approx(expected)
    assert result["payments"]["value_caught"] == pytest.approx(caught)
    cli("report", "run=run")
    assert "expected loss over 4" in (tmp_path / "run" / "report.html").read_text()

    service = Service(tmp_path / "run", (), {}, None, tmp_path / "memory.sqlite")
    first = EXPORT.iloc[0].to_dict()
    served, blank = service.predict([first, first | {"amount": None}], 0)
    assert served["expected_loss"] == pytest.approx(scored["expected_loss"][0], rel=1e-4)
    assert blank["expected_loss"] is None and blank["prediction"] == str(int(blank["p_1"] > 0.5))


@pytest.mark.parametrize(
    "settings",
    [ROLES[:2], (*ROLES, "threshold.alert_rate=0.1"), (*ROLES, "model.class_weight=balanced")],
)
def test_a_review_cost_that_cannot_work_is_refused(settings):
    with pytest.raises(UserError, match="review_cost"):
        compose(["data.path=export.csv", *settings, COST])


@pytest.mark.parametrize("sign", [1, -1], ids=["amounts", "debits as negative amounts"])
def test_a_constraint_on_the_amount_binds_the_features_made_of_it(tmp_path, sign):
    """Frauds are small for their card here, which would make the score fall with the amount."""
    random = np.random.default_rng(0)
    export = EXPORT.assign(fraud=1 * (random.random(len(EXPORT)) < 0.1))
    usual = export["card"].map(lambda card: 20 + 10 * (int(card[1:]) % 30))
    shares = random.uniform(0.7, 1.3, len(export)) * np.where(export["fraud"], 0.2, 1)
    export["amount"] = (sign * usual * shares).round(2)
    constraint = f"model.monotone_constraints={{amount:{sign}}}"
    settings = *ROLES, "data.entity=card", constraint, "rounds=30", f"output={tmp_path / 'run'}"
    model = fl_app.load(fl_app.train(*settings, data=export).folder)
    payment = export.iloc[-1].to_dict() | {"time": "2024-05-03 10:00:00"}
    payments = [payment | {"amount": sign * size} for size in np.geomspace(1, 3000, 40)]
    assert (np.diff(model.predict(payments, history=export)["p_1"]) >= -1e-7).all()
