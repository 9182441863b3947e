import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as reference

from fl_app.config.settings import Threshold
from fl_app.privacy import masking
from fl_app.targets.class_scores import ClassScores


def pooled(logits, labels, owners):
    parts = [ClassScores.of(logits[owners == own], labels[owners == own]) for own in range(4)]
    return ClassScores(sum(part.vector for part in parts), logits.shape[1])


def two_classes(rows, rate, spread):
    rng = np.random.default_rng(0)
    labels = (rng.random(rows) < rate).astype(int)
    margins = spread * (rng.normal(size=rows) + 1.5 * labels - 2)
    return np.column_stack([np.zeros(rows), margins]).astype(np.float32), labels


@pytest.mark.parametrize("spread", [0.05, 1, 15])
@pytest.mark.parametrize(("rows", "rate"), [(300, 0.3), (50_000, 0.003)])
def test_ranking_equals_scikit_learn_even_with_one_class_clients(rows, rate, spread):
    logits, labels = two_classes(rows, rate, spread)
    owners = np.where(np.arange(rows) % 2, 2, labels)  # clients 0 and 1 have one class, 3 no row
    metrics = pooled(logits, labels, owners).metrics()
    assert metrics["auc"] == pytest.approx(reference.roc_auc_score(labels, logits[:, 1]), abs=1e-3)
    precision = reference.average_precision_score(labels, logits[:, 1])
    assert metrics["average_precision"] == pytest.approx(precision, abs=1e-3)


@pytest.mark.parametrize("classes", [2, 7])
def test_the_other_figures_equal_scikit_learn(classes):
    rng = np.random.default_rng(1)
    labels = rng.integers(classes, size=1000)
    logits = rng.normal(size=(1000, classes)) + np.eye(classes)[labels]
    metrics, guesses = pooled(logits, labels, labels % 4).metrics(), logits.argmax(axis=1)
    assert metrics["loss"] == pytest.approx(reference.log_loss(labels, softmax(logits, axis=1)))
    assert metrics["accuracy"] == pytest.approx(reference.accuracy_score(labels, guesses))
    assert metrics["macro_f1"] == pytest.approx(
        reference.f1_score(labels, guesses, average="macro")
    )
    if classes > 2:
        top3 = reference.top_k_accuracy_score(labels, logits, k=3)
        assert metrics["top3_accuracy"] == pytest.approx(top3)


def test_packed_counts_add_up_exactly_under_masks():
    counts = np.random.default_rng(0).integers(20_000_000, size=(3, ClassScores.size(2, bins=64)))
    keys = [masking.new_key() for _ in counts]
    roster = list(map(masking.public_key, keys))
    packed = [ClassScores(own.astype(float), 2).packed() for own in counts]
    masked = [masking.mask(own, key, roster, b"") for own, key in zip(packed, keys, strict=True)]
    for total in sum(packed), masking.unmask(masked):
        assert ClassScores.unpacked(total, 2).vector.tolist() == counts.sum(axis=0).tolist()


def test_auc_is_undefined_for_one_class():
    assert ClassScores.of(np.zeros((3, 2)), np.zeros(3, int)).metrics()["auc"] is None


def test_the_threshold_maximises_f1_or_keeps_to_the_alert_budget():
    logits, labels = two_classes(400, 0.2, 1)
    scores = ClassScores.of(logits, labels)

    def alerts(alert_rate=None, false_positive_rate=None):
        goal = Threshold(alert_rate=alert_rate, false_positive_rate=false_positive_rate)
        return logits[:, 1] >= scores.choose_margin(goal)

    best = max(reference.f1_score(labels, logits[:, 1] >= m, average="macro") for m in logits[:, 1])
    assert reference.f1_score(labels, alerts(), average="macro") == pytest.approx(best, abs=2e-3)
    assert 38 <= alerts(alert_rate=0.1).sum() <= 40
    assert 0.04 < alerts(false_positive_rate=0.05)[labels == 0].mean() <= 0.05


@pytest.mark.parametrize("classes", [2, 5])
def test_a_weight_counts_as_that_many_copies_of_the_row(classes):
    rng = np.random.default_rng(0)
    labels, copies = rng.integers(classes, size=300), rng.integers(4, size=300)
    logits = rng.normal(size=(300, classes)) + np.eye(classes)[labels]
    weighted = ClassScores.of(logits, labels, weights=copies.astype(float))
    repeated = ClassScores.of(logits.repeat(copies, axis=0), labels.repeat(copies))
    goal = Threshold(alert_rate=0.1, false_positive_rate=None)
    margin = repeated.choose_margin(goal)
    assert weighted.choose_margin(goal) == margin
    sizes = {"rows": 300, "weighted_rows": copies.sum()}
    assert weighted.metrics(margin) == pytest.approx(repeated.metrics(margin) | sizes)
