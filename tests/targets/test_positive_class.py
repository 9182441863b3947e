"""The positive class is settled once, so training and `predict` count the same history."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.targets.classes import Classes
from fl_app.tasks.population import load_population

SPELLINGS = [
    ("legit", "fraud"),
    ("genuine", "stolen"),
    ("0", "1"),
    ("no", "yes"),
    ("FALSE", "TRUE"),
    ("1", "-1"),
    ("N", "F"),
    ("2", "1"),
]
SHARES = [0.1, 0.44, 0.48, 0.5, 0.52, 0.56, 0.9]
ROLES = "data.label=y", "data.time=time", "data.client=bank"
HISTORIES = [
    (),
    ("data.counterparty=merchant",),
    ("data.counterparty=merchant", "data.entity=card", "data.amount=amount"),
    ("data.counterparty=merchant", "share_risk=true"),
]


def payments(seed, share, names, rows=900):
    """Generated payments, whose second class is likelier at every other merchant."""
    random = np.random.default_rng(seed)
    merchants = random.integers(20, size=rows)
    amounts = random.lognormal(3, 1, rows).round(2)
    risk = 2.5 * (merchants % 2) + 0.5 * np.log(amounts) + random.normal(size=rows)
    days = np.sort(random.uniform(0, 40, rows))
    return pd.DataFrame(
        {
            "time": (pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")).round("s"),
            "bank": random.choice(["a", "b"], rows),
            "card": [f"K{card}" for card in random.integers(60, size=rows)],
            "merchant": [f"M{merchant}" for merchant in merchants],
            "amount": amounts,
            "y": np.where(risk > np.quantile(risk, 1 - share), names[1], names[0]),
        }
    )


def assert_predict_repeats_training(cli, frame, *settings, run="run"):
    frame.to_csv(f"{run}.csv", index=False)
    settings = f"data.path={run}.csv", *ROLES, *settings
    cli("train", *settings, "rounds=6", f"output={run}")
    cli("predict", f"run={run}", f"input={run}.csv", "output=scored.csv")
    result = json.loads(Path(run, "result.json").read_text())
    population = load_population(compose(settings))
    test = population.rows.positions[population.span(Split.TEST)]
    positive = result["classes"][1]
    scored = pd.read_csv("scored.csv", dtype={"prediction": str}).iloc[test]
    truth = frame["y"].iloc[test] == positive
    chances = scored[f"p_{positive}"]
    assert metrics.log_loss(truth, chances) == pytest.approx(result["test"]["loss"], abs=1e-4)
    assert metrics.roc_auc_score(truth, chances) == pytest.approx(result["test"]["auc"], abs=5e-3)
    assert (scored["prediction"] == positive).sum() == result["test"]["alerts"]
    Path("scored.csv").unlink()
    return result


@pytest.mark.parametrize("seed", range(len(SHARES) * len(HISTORIES)))
def test_predict_gives_the_test_rows_the_scores_of_training(cli, seed):
    random = np.random.default_rng(seed)
    share, history = SHARES[seed % len(SHARES)], HISTORIES[seed % len(HISTORIES)]
    names = SPELLINGS[random.integers(len(SPELLINGS))]
    declared = [f"data.positive={random.choice(names)}"] if random.random() < 0.25 else []
    model = f"model={random.choice(['trees', 'linear'])}"
    frame = payments(seed, share, names)
    assert_predict_repeats_training(cli, frame, *history, *declared, model, f"seed={seed}")


@pytest.mark.parametrize("history", HISTORIES[1::2])
def test_init_keeps_the_positive_class_when_the_balance_turns(cli, history):
    names = "legit", "fraud"
    assert_predict_repeats_training(cli, payments(0, 0.2, names), *history, run="first")
    turned = payments(1, 0.8, names)
    result = assert_predict_repeats_training(cli, turned, *history, "init=first")
    assert result["classes"] == list(names)
    other = "data.path=run.csv", "init=first", "data.positive=legit"
    assert 'positive class is not "legit"' in " ".join(cli("train", *other, fails=True).split())


def test_a_site_counts_the_federations_positive_class(tmp_path):
    frame = payments(0, 0.8, ("legit", "fraud"))
    frame.to_csv(tmp_path / "site.csv", index=False)
    settings = compose([f"data.path={tmp_path / 'site.csv'}", *ROLES, *HISTORIES[1]])
    population = load_population(settings, "site").for_target(Classes(("legit", "fraud")))
    assert population.timeline.payments.frauds.tolist() == (frame["y"] == "fraud").tolist()
