"""Five skewed clients against LightGBM on the pooled rows, on public tables."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes
from sklearn.metrics import root_mean_squared_error

from fl_app.data.splits import Split
from fl_app.tasks.population import load_population

pytestmark = pytest.mark.slow

# Each table's reader, its label and the number of seeds, which is larger for a small one.
TABLES = {
    "diabetes": (lambda _: load_diabetes(as_frame=True).frame, "target", 10),
    "age": (lambda folder: pd.read_csv(folder / "adult.csv.gz"), "age", 1),
    "gain": (lambda folder: pd.read_csv(folder / "adult.csv.gz"), "gain", 1),
    "duration": (
        lambda folder: pd.read_csv(folder / "bank-additional-full.csv", sep=";"),
        "duration",
        1,
    ),
}


def pooled_error(frame, label, population):
    texts = frame.select_dtypes(exclude="number").columns
    inputs = frame.astype(dict.fromkeys(texts, "category")).drop(columns=label)
    places = (population.rows.positions[population.span(split)] for split in Split)
    train, validation, test = ((inputs.iloc[rows], frame[label].iloc[rows]) for rows in places)
    model = lightgbm.LGBMRegressor(n_estimators=2000, learning_rate=0.05, n_jobs=1, verbose=-1)
    model.fit(*train, eval_set=[validation], callbacks=[lightgbm.early_stopping(50, verbose=False)])
    return root_mean_squared_error(test[1], model.predict(test[0]))


def measured(federate, frame, label, seeds, path, *settings):
    """The means over the seeds of our error, of LightGBM's and of the interval's coverage."""
    frame.to_parquet(path)
    run = f"data.path={path}", f"data.label={label}", "num_clients=5", "partition=dirichlet"
    found = []
    for seed in range(seeds):
        outcome = federate(*run, f"seed={seed}", *settings)
        test = outcome.result["test"]
        theirs = pooled_error(frame, label, load_population(outcome.settings))
        found.append((test["rmse"], theirs, test["coverage"]))
    return np.mean(found, axis=0)


@pytest.mark.parametrize("name", TABLES)
def test_the_error_is_lightgbms_and_the_interval_holds(federate, real_data, tmp_path, name):
    read, label, seeds = TABLES[name]
    frame = read(real_data)
    ours, theirs, coverage = measured(federate, frame, label, seeds, tmp_path / "rows.parquet")
    assert ours < 1.02 * theirs
    assert 0.75 < coverage < 0.85
