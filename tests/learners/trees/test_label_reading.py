"""The audit's attack on the trees' sums."""

import numpy as np
import pandas as pd
import pytest

from fl_app.config.compose import compose
from fl_app.server.coordinator import coordinate
from fl_app.studies.audit.label_attack import LabelReading
from fl_app.studies.audit.wiretap import tapped_grid
from fl_app.tasks.population import load_population


def attack(*overrides):
    settings = compose([*overrides, "num_clients=3"])
    reading = LabelReading(load_population(settings))
    return reading.result(coordinate(tapped_grid(3, [reading]), settings).model)


@pytest.mark.parametrize("labels", ["two_classes", "three_classes"])
@pytest.mark.parametrize("masked", ["secure_sum=false", "secure_sum=true"])
def test_exact_sums_give_labels_away_even_if_masked(request, labels, masked):
    result = attack(*request.getfixturevalue(labels), masked)
    assert result["guessing"] < 0.85
    assert result["found"] > 0.97


def test_the_noise_is_what_hides_the_labels(two_classes, table, tmp_path, monkeypatch):
    # Many rows have a bin to themselves in one of these columns.
    frame = pd.read_csv(table)[:700]
    random = np.random.default_rng(0)
    for name in "abcdefgh":
        frame[name] = [f"town {number}" for number in random.integers(300, size=len(frame))]
    frame.to_csv(tmp_path / "towns.csv", index=False)
    run = *two_classes[1:], f"data.path={tmp_path / 'towns.csv'}", "dp=record", "dp.epsilon=1"
    run += ("rounds=2",)
    private = attack(*run)
    assert private["found"] < private["guessing"] + 0.04

    monkeypatch.setattr("fl_app.node.release.noised", lambda values, deviation: values)
    monkeypatch.setattr("fl_app.protocol.messages.Plan.deviation", lambda plan, norm: 1e-3)
    without_noise = attack(*run)
    assert without_noise["found"] > without_noise["guessing"] + 0.04
