"""A blend's weights follow the evidence, and its chances are calibrated."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from fl_app.config.settings import Threshold
from fl_app.server.blend_fitting import Validation, choose_margin, fit_blend
from fl_app.targets.class_scores import ClassScores


def as_logits(margins):
    return log_softmax(np.column_stack([0 * margins, margins]), axis=1)


def problem(rows, own=1.5, shared=0.7, seed=0):
    """Two scores, and labels whose log-odds are these multiples of them, less 1."""
    random = np.random.default_rng(seed)
    scores = random.normal(size=(rows, 2))
    labels = (random.random(rows) < expit(scores @ [own, shared] - 1)).astype(int)
    return scores, labels


def fit(scores, labels, weights=None, exact=False):
    validation = Validation(labels, np.ones(len(labels)) if weights is None else weights)
    return fit_blend(as_logits(scores[:, 0]), as_logits(scores[:, 1]), validation, exact)


@pytest.mark.parametrize("weighted", [False, True])
def test_with_many_rows_it_is_as_good_as_logistic_regression_on_the_two_scores(weighted):
    scores, labels = problem(20_000)
    scores *= [3.0, 0.2]  # whatever their scales
    weights = np.where(labels & weighted, 3.0, 1.0)
    blend = fit(scores, labels, weights / weights.mean())
    expected = LogisticRegression(C=1e6).fit(scores, labels, weights)
    margins = scores @ [blend.own, blend.shared] + blend.bias[1] - blend.bias[0]
    ours = log_loss(labels, expit(margins), sample_weight=weights)
    assert ours < log_loss(labels, expected.predict_proba(scores), sample_weight=weights) + 0.001


@pytest.mark.parametrize("exact", [False, True])
def test_a_shared_model_that_ranks_backwards_moves_next_to_nothing(exact):
    blend = fit(*problem(1000, shared=-1.0), exact=exact)
    assert 0 < blend.shared < 0.03 * blend.own


def test_without_rows_exact_sums_are_trusted_more_than_noised_ones():
    nothing = np.zeros((0, 2)), np.zeros(0, int)
    assert fit(*nothing).share == pytest.approx(0.4, abs=0.01)
    assert fit(*nothing, exact=True).share > 0.8


def test_a_threshold_from_a_few_positives_is_steadier_than_their_labels_would_set():
    goal = Threshold(alert_rate=None, false_positive_rate=None)
    ours, by_labels = [], []
    for seed in range(20):
        scores, labels = problem(100, own=2.0, shared=0.0, seed=seed)
        validation = ClassScores.of(as_logits(2 * scores[:, 0] - 1), labels)
        ours.append(choose_margin(validation, goal))
        by_labels.append(validation.choose_margin(goal))
    assert np.std(ours) < np.std(by_labels) / 2 and -1 < np.mean(ours) < 0.3


def test_with_many_classes_a_useless_shared_part_leaves_a_calibrated_model_as_good():
    random = np.random.default_rng(0)
    own = log_softmax(2 * random.normal(size=(20_200, 60)), axis=1)
    shared = log_softmax(random.normal(size=own.shape), axis=1)
    labels = (own + random.gumbel(size=own.shape)).argmax(axis=1)
    blend = fit_blend(own[:200], shared[:200], Validation(labels[:200], np.ones(200)), exact=False)
    blended = log_softmax(blend.logits(own, shared, np.arange(60)).astype(float), axis=1)
    losses = [log_loss(labels[200:], np.exp(logits[200:])) for logits in (blended, own)]
    assert losses[0] < losses[1] + 0.02
