"""Telling sites apart is not taken for skill."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from fl_app.server.summary import summary
from fl_app.server.within_sites import ranking_sums
from fl_app.targets.noised_scores import within_site_sums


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


def test_a_row_moves_the_private_sums_by_less_than_one():
    random = np.random.default_rng(0)
    for rows in (0, 1, 2, 5, 50, 500) * 20:
        counts = np.bincount(random.integers(16, size=rows) ** 2 % 8, minlength=8)
        moves = [within_site_sums(counts + row) - within_site_sums(counts) for row in np.eye(8)]
        assert np.abs(moves).max() < 1


@pytest.fixture
def confounded(tmp_path):
    """Two files, in neither of which the amount says anything."""
    random = np.random.default_rng(0)
    (tmp_path / "files").mkdir()
    for name, level, rate in ("a", 2, 0.02), ("b", 8, 0.45):
        frame = pd.DataFrame({"amount": random.normal(level, size=4000)})
        frame["fraud"] = random.random(4000) < rate
        frame.to_csv(tmp_path / "files" / f"{name}.csv", index=False)
    return tmp_path / "files"


def check_called_so(result, tolerance):
    assert result["test"]["auc"] > 0.72
    assert result["within_sites"]["auc"] == pytest.approx(0.5, abs=tolerance)
    lines = summary(result)
    assert "within sites" in lines and "telling the sites apart" in lines["note"]


@pytest.mark.parametrize("masked", ["secure_sum=false", "secure_sum=true"])
def test_a_model_that_only_tells_the_sites_apart_is_called_so(federate, confounded, masked):
    run = f"data.path={confounded}", "data.label=fraud", "rounds=10", masked
    check_called_so(federate(*run).result, 0.06)


def test_so_it_is_in_a_private_deployment(federate, recorder, banks, confounded):
    files = sorted(confounded.iterdir())
    sites = [site | {"data.path": str(path)} for site, path in zip(banks, files, strict=False)]
    run = "task=fraud", "runtime=deployment", "num_nodes=2", "rounds=4"
    check_called_so(federate(*run, grid=recorder(2, sites)).result, 0.11)
