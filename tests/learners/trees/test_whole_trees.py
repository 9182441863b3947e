"""The trees that a party trains by itself on an event log."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax

import fl_app
from fl_app.config.alone import candidates_alone
from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.export.exporting import Exported
from fl_app.learners.trees.tree_options import TreeSettings
from fl_app.learners.trees.tree_shapes import Sample, grow_shape, node_sums
from fl_app.server import one_party
from fl_app.tasks.population import load_population

ROLES = "data.case=case", "data.activity=activity", "data.order=time", "data.attributes=clerk"
WHOLE = "fl_app.learners.trees.whole_trees.WholeTreeLearner"
STEPS, CLERKS = 12, 6


@pytest.fixture(scope="module")
def log():
    """Generated. Nine times in ten, the activity and the clerk together decide the next step."""
    rng, events = np.random.default_rng(0), []
    successor = rng.integers(STEPS, size=(STEPS, CLERKS))
    for case in range(400):
        step = 0
        for hour in range(20):
            clerk = rng.integers(CLERKS)
            events.append((f"c{case}", f"step {step}", 24 * case + hour, f"clerk {clerk}"))
            step = successor[step, clerk] if rng.random() < 0.9 else rng.integers(STEPS)
    frame = pd.DataFrame(events, columns=["case", "activity", "time", "clerk"])
    frame["time"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame["time"], "h")
    return frame.assign(office=np.where(frame.index // 20 % 2, "north", "south"))


@pytest.fixture(scope="module")
def overrides(log, tmp_path_factory):
    file = tmp_path_factory.mktemp("log") / "log.parquet"
    log.to_parquet(file)
    return *ROLES, f"data.path={file}", "num_clients=1"


def alone(overrides):
    """The fit of whole trees, and the party's rows."""
    settings = compose(overrides)
    party = load_population(settings)
    trees = candidates_alone(settings, STEPS, 0)[-1]
    return one_party.train_alone([trees], party, party.dataset.classes), party


def shape_of(bins, labels):
    settings = TreeSettings.of(compose(["model=trees", "model.num_leaves=20"]).model)
    ordered = np.arange(len(bins)) > 0
    sample = Sample(bins, ordered, labels.astype(np.uint32), np.ones(len(labels)), classes=4)
    return grow_shape(sample, settings, np.random.default_rng(0))


@pytest.mark.slow
def test_a_nodes_sums_are_those_of_the_rows_that_its_cuts_let_through():
    rng = np.random.default_rng(0)
    bins = rng.integers(256, size=(5, 500)).astype(np.uint8)
    values = rng.normal(size=(3, 500)).astype(np.float32)
    shape = shape_of(bins, rng.integers(4, size=500))
    reaches = [np.ones(500, bool)]
    for node, parent in list(enumerate(shape.parent))[1:]:
        goes_right = shape.goes_right[parent, bins[shape.feature[parent]]]
        reaches.append(reaches[parent] & (goes_right == (node % 2 == 0)))
    assert len(reaches) == 39 and min(map(sum, reaches)) >= 3
    np.testing.assert_allclose(node_sums(shape, values), np.array(reaches) @ values.T, atol=1e-4)


def test_nothing_is_split_where_the_rows_or_their_labels_are_all_alike():
    bins = np.arange(100, dtype=np.uint8).reshape(2, 50)
    assert len(shape_of(bins, np.zeros(50)).parent) == 1
    assert len(shape_of(0 * bins, np.arange(50) % 4).parent) == 1


@pytest.mark.slow
def test_they_find_the_rule_and_validate_the_model_that_they_give(overrides, monkeypatch):
    monkeypatch.setattr("fl_app.learners.trees.whole_trees._ROWS_A_TREE", 4000)
    monkeypatch.setattr("fl_app.learners.trees.whole_trees._ROWS_AT_ONCE", 500)
    fit, party = alone(overrides)
    assert fit.choice.test_metrics["accuracy"] > 0.88  # the rule itself has 0.91

    rows = party.rows_of(Split.VALIDATION)
    labels = party.task.targets(rows, fit.model.spec.agreed)
    loss = -log_softmax(fit.model.logits(rows), axis=1)[np.arange(len(rows)), labels].mean()
    assert fit.history[fit.choice.round - 1]["validation_loss"] == pytest.approx(loss, rel=1e-3)


@pytest.mark.parametrize(
    ("more", "rows", "names"),
    [
        ([], 1000, ["mlp", WHOLE]),
        ([], 100_000, [WHOLE]),
        (["model.hidden=8"], 100_000, ["mlp", WHOLE]),
        (["model=trees"], 100_000, ["trees", WHOLE]),
    ],
)
def test_a_large_log_spares_the_network_unless_it_was_chosen(more, rows, names):
    found = candidates_alone(compose(["task=journey", *more]), STEPS, rows)
    assert [WHOLE if one.model.learner == WHOLE else one.model.name for one in found] == names


def test_hundreds_of_classes_are_left_to_the_network():
    (found,) = candidates_alone(compose(["task=journey"]), 400, 100_000)
    assert found.model.is_network


def test_a_federation_refuses_them(overrides, tmp_path):
    with pytest.raises(UserError, match="only a party by itself"):
        fl_app.train(*overrides, "model=trees", f"model.learner={WHOLE}", f"output={tmp_path}")


@pytest.mark.slow
def test_a_clients_blend_explains_exports_and_trains_on(overrides, log, tmp_path):
    overrides = *overrides[:-1], "data.client=office"
    fl_app.compare(*overrides, "seeds=1", "rounds=10", "dp=none", f"output={tmp_path}/study")
    best = tmp_path / "study" / "best" / "1"
    predictor = fl_app.load(best)
    assert [part.spec.model.name for _, part in predictor.model.parts] == ["trees", "mlp"]
    reasons = predictor.predict(log[:10], explain=2)
    assert (reasons["reason_1"] + reasons["reason_2"]).str.contains("clerk").mean() > 0.7
    Exported.of(predictor).checked_vectors()

    fl_app.train(*overrides, f"init={best}", "rounds=3", f"output={tmp_path}/on")
    assert json.loads((tmp_path / "on" / "result.json").read_bytes())["test"]["accuracy"] > 0.85
