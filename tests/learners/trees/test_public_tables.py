"""The default model on public tables, with five clients of skewed labels."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.tasks.population import load_population

pytestmark = pytest.mark.slow
SKEWED = ["num_clients=5", "partition=dirichlet"]
TABLES = {
    "bank": ("bank-additional-full.csv", "y", SKEWED),
    "adult": ("adult.csv.gz", "income", SKEWED),
    "oracle": ("fraud_oracle.csv", "FraudFound_P", ["data.client=RepNumber"]),
    "creditcard": ("creditcard_10k.csv", "Class", SKEWED),
}


def overrides_for(name, folder, seed):
    file, label, clients = TABLES[name]
    return [f"data.path={folder / file}", f"data.label={label}", *clients, f"seed={seed}"]


def pooled_lightgbm(overrides, metric=roc_auc_score):
    """Its test metric, with the same columns and splits, from the file as pandas reads it."""
    settings = compose(overrides)
    population, path = load_population(settings), settings.data.path
    frame = pd.read_csv(path, sep=";" if "bank" in path else ",")
    features = frame[list(population.rows.columns)]
    features = features.astype(dict.fromkeys(features.select_dtypes("str"), "category"))
    labels = pd.factorize(frame[settings.data.label], sort=True)[0]
    train, validation, test = (population.rows.positions[population.span(s)] for s in Split)
    data = lightgbm.Dataset(features.iloc[train], labels[train])
    options = {"objective": "binary", "learning_rate": 0.05, "early_stopping_rounds": 50}
    booster = lightgbm.train(
        options | {"verbose": -1, "num_threads": 1},
        data,
        num_boost_round=2000,
        valid_sets=[data.create_valid(features.iloc[validation], labels[validation])],
    )
    return metric(labels[test], booster.predict(features.iloc[test], num_threads=1))


@pytest.mark.parametrize(("name", "floor"), [("bank", 0.948), ("adult", 0.928), ("oracle", 0.835)])
def test_the_auc_is_that_of_pooled_lightgbm(federate, real_data, name, floor):
    runs = [overrides_for(name, real_data, seed) for seed in range(3)]
    ours = np.mean([federate(*run).result["test"]["auc"] for run in runs])
    theirs = np.mean([pooled_lightgbm(run) for run in runs])
    print(f"{name}: {ours:.4f}, LightGBM {theirs:.4f}")
    assert ours >= max(floor, theirs - 0.004)


@pytest.mark.parametrize(("name", "floor"), [("bank", 0.93), ("adult", 0.90), ("oracle", 0.74)])
def test_the_auc_at_epsilon_1(federate, real_data, name, floor):
    private = "dp=record", "dp.epsilon=1"
    aucs = []
    for seed in range(5):
        evenly = [o for o in overrides_for(name, real_data, seed) if o != "partition=dirichlet"]
        aucs.append(federate(*evenly, *private).result["test"]["auc"])
    print(f"{name} at epsilon 1: {np.mean(aucs):.4f} ± {np.std(aucs, ddof=1):.4f}")
    assert np.mean(aucs) >= floor


def test_the_average_precision_on_card_payments(federate, real_data):
    runs = [overrides_for("creditcard", real_data, seed) for seed in range(3)]
    ours = np.mean([federate(*run).result["test"]["average_precision"] for run in runs])
    theirs = np.mean([pooled_lightgbm(run, average_precision_score) for run in runs])
    print(f"creditcard: {ours:.4f}, LightGBM {theirs:.4f}")
    assert ours >= 0.93
