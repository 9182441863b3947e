"""Telling sites apart is not taken for skill."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from fl_app.server.summary import summary
from fl_app.server.within_sites import ranking_sums


def test_the_sums_are_those_of_scikit_learn_at_each_site():
    random = np.random.default_rng(0)
    sites, weights = random.integers(5, size=900), random.uniform(0.5, 2, 900)
    labels = (random.random(900) < sites / 8).astype(int)  # the first site has one class
    margins = (labels + random.normal(size=900)).round(1)
    expected = np.zeros(4)
    for site in range(1, 5):
        y, scores, w = (values[sites == site] for values in (labels, margins, weights))
        ranking = roc_auc_score, average_precision_score
        metrics = [metric(y, scores, sample_weight=w) for metric in ranking]
        expected += w @ y * np.array([*metrics, w @ y / w.sum(), 1])
    assert ranking_sums(margins, labels, sites, weights) == pytest.approx(expected)


@pytest.mark.parametrize("masked", ["secure_sum=false", "secure_sum=true"])
def test_a_model_that_only_tells_the_sites_apart_is_called_so(federate, tmp_path, masked):
    random = np.random.default_rng(0)
    for name, level, rate in ("a", 0, 0.02), ("b", 5, 0.45):
        frame = pd.DataFrame({"amount": random.normal(level, size=3000)})
        frame.assign(fraud=random.random(3000) < rate).to_csv(tmp_path / f"{name}.csv", index=False)
    result = federate(f"data.path={tmp_path}", "data.label=fraud", "rounds=10", masked).result
    assert result["test"]["auc"] > 0.75
    assert result["within_sites"]["auc"] == pytest.approx(0.5, abs=0.06)
    lines = summary(result)
    assert "within sites" in lines and "telling the sites apart" in lines["note"]
