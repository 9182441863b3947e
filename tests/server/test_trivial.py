"""`train` sets its result beside the trivial guess, and says when it falls short."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier

from fl_app.server.trivial import beats_guess
from fl_app.targets.class_scores import ClassScores

NO_BETTER = "does not clearly beat the trivial guess"
IMPROVING = "still improving at the last round"


@pytest.mark.parametrize("shares", [[0.9, 0.1], [0.2, 0.5, 0.1, 0.2]])
def test_the_guess_is_scikit_learns_dummy(shares):
    random = np.random.default_rng(0)
    labels = random.choice(len(shares), 500, p=shares)
    dummy = DummyClassifier().fit(labels, labels)
    guess = ClassScores.of(random.normal(size=(500, len(shares))), labels).trivial_guess()
    predicted, probabilities = dummy.predict(labels), dummy.predict_proba(labels)
    assert guess["accuracy"] == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert guess["macro_f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    assert guess["loss"] == pytest.approx(metrics.log_loss(labels, probabilities))
    if len(shares) == 2:
        expected = metrics.average_precision_score(labels, probabilities[:, 1])
        assert guess["average_precision"] == pytest.approx(expected)


def test_random_scores_seldom_pass_for_better_than_the_guess():
    random = np.random.default_rng(0)
    labels = (random.random(200) < 0.15).astype(int)
    runs = [ClassScores.of(random.normal(size=(200, 2)), labels, bins=512) for _ in range(300)]
    assert np.mean([beats_guess(run.metrics(), run.trivial_guess()) for run in runs]) < 0.05


def test_train_says_when_there_is_nothing_to_learn(cli):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=600), "y": random.random(600) < 0.3})
    frame.to_csv("noise.csv", index=False)
    printed = " ".join(cli("train", "data.path=noise.csv", "data.label=y").split())
    assert "(trivial guess 0.5000)" in printed
    assert NO_BETTER in printed and IMPROVING not in printed


def test_train_says_when_more_rounds_would_help(cli):
    printed = " ".join(cli("train", "task=fraud", "data.size=2000", "rounds=4").split())
    assert IMPROVING in printed and NO_BETTER not in printed
