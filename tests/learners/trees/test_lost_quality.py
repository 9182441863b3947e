"""Tables on which coarse bins would lose what LightGBM finds. All are generated."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fl_app
from fl_app.tasks.encoders.bins import features_of


def trained(tmp_path, table, *settings):
    run = "task=fraud", "data.label=y", "num_clients=3", f"output={tmp_path / 'run'}"
    return fl_app.load(fl_app.train(*run, *settings, data=table).folder)


def aucs(tmp_path, table, *settings):
    """Ours and LightGBM's, on the last quarter of the rows."""
    cut = 3 * len(table) // 4
    folds = np.where(np.arange(cut) % 20, "train", "validation")
    model = trained(tmp_path, table[:cut].assign(fold=folds), "data.split=fold", *settings)
    ours = model.predict(table[cut:])["p_1"]
    inputs = table.drop(columns="y")
    peer = lightgbm.LGBMClassifier(n_estimators=40, verbose=-1, n_jobs=1)
    theirs = peer.fit(inputs[:cut], table["y"][:cut]).predict_proba(inputs[cut:])[:, 1]
    return [roc_auc_score(table["y"][cut:], scores) for scores in (ours, theirs)]


@pytest.mark.parametrize("digits", [5, 6, 8, 11])
def test_neighbouring_large_numbers_get_bins_of_their_own(tmp_path, digits):
    random = np.random.default_rng(0)
    firsts = random.integers(2 * 10 ** (digits - 1), 9 * 10 ** (digits - 1), 4)
    issuers = (firsts[:, None] + np.arange(8)).ravel()
    issuer = random.integers(0, 32, 4000)
    fraud = random.random(4000) < np.where(issuer % 3 == 1, 0.6, 0.02)
    table = pd.DataFrame({"v": issuers[issuer], "a": random.random(4000), "y": fraud.astype(int)})
    ours, theirs = aucs(tmp_path, table, "rounds=40")
    assert ours > theirs - 0.02 > 0.8


@pytest.mark.slow
def test_thousands_of_categories_get_bins(tmp_path):
    random = np.random.default_rng(0)
    town = random.integers(0, 2500, 60_000)
    risk = 1 / (1 + np.exp(2.5 - 1.5 * random.normal(size=2500)[town]))
    table = pd.DataFrame(
        {
            "town": pd.Categorical([f"T{number}" for number in town]),
            "a": random.random(60_000),
            "y": (random.random(60_000) < risk).astype(int),
        }
    )
    ours, theirs = aucs(tmp_path, table)
    assert ours > theirs - 0.025 > 0.7  # the trees are still improving at their last round


@pytest.mark.parametrize("rows", [5_000, 100_000])
def test_ids_and_large_amounts_add_hardly_any_bins(tmp_path, rows):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "note": [f"n{number}" for number in range(rows)],
            "price": random.lognormal(13, 1, rows).round(),
            "y": random.integers(0, 2, rows),
        }
    )
    model = trained(tmp_path, table, "rounds=1", "data.columns=note,price")
    features = features_of(model.model.spec.agreed)
    assert sum(len(feature.levels) for feature in features) < 20
    assert not any(feature.exact for feature in features)
