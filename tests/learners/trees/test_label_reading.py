"""The audit's attack on the trees' sums."""

import pytest

from fl_app.config.compose import compose
from fl_app.server.run import coordinate
from fl_app.studies.audit.labels import LabelReading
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


def test_the_noise_is_what_hides_the_labels(two_classes):
    private = attack(*two_classes, "dp=record", "dp.epsilon=1")
    assert private["found"] < private["guessing"] + 0.04
    deep = "model.max_depth=9", "model.num_leaves=512", "rounds=6"
    hardly_noised = attack(*two_classes, "dp=record", "dp.epsilon=3000", *deep)
    assert hardly_noised["found"] > hardly_noised["guessing"] + 0.04
