"""The default settings on public data: mean test figures over three seeds."""

import numpy as np
import pandas as pd
import pytest

from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.tasks.population import load_population

pytestmark = pytest.mark.slow
SEEDS = [f"seed={seed}" for seed in range(3)]


def mean_figures(federate, *overrides):
    return pd.DataFrame([federate(*overrides, seed).result["test"] for seed in SEEDS]).mean()


@pytest.mark.parametrize(
    ("overrides", "floors"),
    [
        ("dataset=sms", {"auc": 0.99}),
        ("dataset=bank_marketing", {"auc": 0.94, "macro_f1": 0.785}),
        ("data.path={}/creditcard_10k.csv data.label=Class", {"average_precision": 0.9}),
        (
            "data.path={}/fraud_oracle.csv data.label=FraudFound_P data.client=RepNumber",
            {"auc": 0.77},
        ),
    ],
)
def test_texts_and_tables(federate, real_data, overrides, floors):
    metrics = mean_figures(federate, *(item.format(real_data) for item in overrides.split()))
    for metric, floor in floors.items():
        assert metrics[metric] >= floor


def successor_loss(*overrides):
    """The test loss of each activity's successor frequencies, with add-one smoothing."""
    population = load_population(compose(overrides))
    _, current = np.unique(population.rows["HISTORY"][:, 0], return_inverse=True)
    following = population.rows.labels.remove_unused_categories().codes
    train, test = population.span(Split.TRAIN), population.span(Split.TEST)
    table = np.ones((current.max() + 1, following.max() + 1))
    np.add.at(table, (current[train], following[train]), 1)
    return -np.log(table / table.sum(axis=1, keepdims=True))[current[test], following[test]].mean()


@pytest.mark.parametrize(("name", "floor"), [("helpdesk", 0.82), ("eshop", 0.68)])
def test_journeys(federate, real_data, name, floor):
    metrics = mean_figures(federate, f"dataset={name}")
    assert metrics["accuracy"] >= floor
    assert metrics["loss"] < np.mean([successor_loss(f"dataset={name}", seed) for seed in SEEDS])


def test_small_cohorts_come_close_to_pooled_data_and_never_collapse(federate):
    pooled = mean_figures(federate, "task=journey", "num_clients=1", "strategy=fedavg", "rounds=30")
    runs = [federate("task=journey", "rounds=50", "clients_per_round=32", seed) for seed in SEEDS]
    assert np.mean([run.result["test"]["accuracy"] for run in runs]) > pooled["accuracy"] - 0.02
    for run in runs:
        curve = pd.DataFrame(run.history)["validation_accuracy"]
        assert (curve.cummax() - curve)[10:].max() < 0.04  # the first rounds still climb unevenly


@pytest.mark.parametrize(
    ("file", "roles", "rows", "counts"),
    [
        ("as-posted/spam.csv", "data.label=v1 data.text=v2", 5572, {"spam": 747}),
        ("as-posted/fraud_oracle_dirty.csv", "data.label=FraudFound_P", 15423, {"1": 925}),
        (
            "as-posted/smishing_Dataset_5971.csv",
            "data.label=label data.text=text",
            5971,
            {"ham": 4844, "smishing": 638, "spam": 489},
        ),
        ("SMSSpamCollection", "data.header=false data.label=0 data.text=1", 5574, {"spam": 747}),
    ],
)
def test_files_as_people_posted_them(cli, real_data, file, roles, rows, counts):
    settings = [f"data.path={real_data / file}", *roles.split()]
    lines = [line.split() for line in cli("inspect", *settings).splitlines() if line]
    assert ["rows", f"{rows:,}"] in [line[:2] for line in lines]
    for name, count in counts.items():
        assert [name, f"{count:,}"] in [line[:2] for line in lines]
    cli("train", *settings, "rounds=1", "output=run")
    cli("predict", "run=run", f"input={real_data / file}", "output=scored.csv")
    assert len(pd.read_csv("scored.csv")) == rows
