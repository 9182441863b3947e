"""The text models on public data: five clients with skewed labels, and the mean of three seeds."""

import os

import numpy as np
import pandas as pd
import pytest

import fl_app

pytestmark = pytest.mark.slow
ON_REQUEST = pytest.mark.skipif(
    not os.environ.get("FL_APP_LONG_TESTS"), reason="encodes 13,000 texts; set FL_APP_LONG_TESTS=1"
)
SKEWED = "num_clients=5", "partition=dirichlet"


@pytest.mark.parametrize(
    ("data", "metric", "least"),
    [
        ("dataset=sms", "auc", 0.993),
        ("data.path={}/film_reviews.parquet data.label=label data.text=text", "auc", 0.92),
        (
            "data.path={}/as-posted/smishing_Dataset_5971.csv data.label=label data.text=text",
            "macro_f1",
            0.87,
        ),
    ],
)
def test_the_default_model(federate, real_data, data, metric, least):
    run = [setting.format(real_data) for setting in data.split()]
    results = [federate(*run, *SKEWED, f"seed={seed}").result for seed in range(3)]
    mean = np.mean([result["test"][metric] for result in results])
    print(f"{data}: {metric} {mean:.3f}")
    assert mean >= least


@pytest.mark.parametrize(
    ("model", "least"), [("linear", 0.885), pytest.param("pretrained", 0.91, marks=ON_REQUEST)]
)
def test_77_classes_on_their_published_test_file(cli, capsys, real_data, model, least):
    run = f"data.path={real_data}/banking77_train.csv", "data.label=category", "data.text=text"
    test = pd.read_csv(real_data / "banking77_test.csv")
    accuracies = []
    for seed in range(3):
        cli("train", *run, f"model={model}", *SKEWED, f"seed={seed}", f"output={seed}")
        predicted = fl_app.load(str(seed)).predict(test[["text"]])["prediction"]
        accuracies.append((predicted.str.lower() == test["category"].str.lower()).mean())
    with capsys.disabled():
        print(f"{model}: accuracy {np.mean(accuracies):.3f}")
    assert np.mean(accuracies) >= least
