"""Whole runs of the trees."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss

import fl_app
from fl_app import threads
from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.inference.predictor import Predictor
from fl_app.learners.trees import grower, histograms, loops
from fl_app.protocol.shard import Shard
from fl_app.tasks.population import Population, load_population


def predictions(outcome, frame):
    return Predictor(outcome.model).predict(frame)


@pytest.mark.parametrize("labels", ["two_classes", "three_classes"])
@pytest.mark.parametrize("sampling", ["model.subsample=1", "model.subsample=0.4"])
def test_the_model_is_the_same_however_the_rows_are_dealt(federate, request, labels, sampling):
    settings = [*request.getfixturevalue(labels), sampling, "rounds=12"]
    pooled = federate(*settings, "num_clients=1").model
    assert len(pooled.module.forest) > 30
    skewed = ["partition=dirichlet", "partition.alpha=0.1", "num_clients=7"]
    for dealing in [*skewed, "num_nodes=4"], ["num_clients=3", "num_nodes=3", "secure_sum=true"]:
        np.testing.assert_array_equal(federate(*settings, *dealing).model.weights, pooled.weights)


def test_simulated_nodes_share_one_encoding_of_the_rows(federate, two_classes, monkeypatch):
    encodings, examples = [], Population.examples

    def kept(*arguments):
        encodings.append(examples(*arguments))
        return encodings[-1]

    monkeypatch.setattr(Population, "examples", kept)
    federate(*two_classes, "num_clients=3", "num_nodes=3", "rounds=1")
    assert len(encodings) >= 3 and len(set(map(id, encodings))) == 1


def test_a_node_may_lose_its_cache_at_any_time(federate, two_classes, monkeypatch):
    expected = federate(*two_classes, "eval_every=3")
    random, cached = np.random.default_rng(0), Shard.cached

    def forgetful(shard, name, make):
        # What is made here is not kept, so the kept value also falls behind by some rounds.
        return make() if random.random() < 0.5 else cached(shard, name, make)

    monkeypatch.setattr(Shard, "cached", forgetful)
    found = federate(*two_classes, "eval_every=3")
    np.testing.assert_array_equal(found.model.weights, expected.model.weights)
    assert found.result["test"] == expected.result["test"]


@pytest.mark.parametrize("labels", ["two_classes", "three_classes"])
def test_the_loops_for_every_size_give_the_same_model(federate, request, labels, monkeypatch):
    settings = [*request.getfixturevalue(labels), "model.subsample=0.7"]
    monkeypatch.setattr(loops, "MANY_VALUES", 10**9)
    expected = federate(*settings)
    monkeypatch.setattr(grower, "_BATCH_NUMBERS", 0)
    monkeypatch.setattr(loops, "MANY_VALUES", 0)
    monkeypatch.setattr(threads, "MANY_ROWS", 0)
    monkeypatch.setattr(histograms, "_ROWS_A_CELL", 1)  # so that a node has several lanes
    for sparse_share in 0, 2:
        monkeypatch.setattr(histograms, "_SPARSE_SHARE", sparse_share)
        found = federate(*settings)
        np.testing.assert_array_equal(found.model.weights, expected.model.weights)
        assert found.result["test"] == expected.result["test"]


@pytest.mark.parametrize(("labels", "label"), [("two_classes", "fraud"), ("three_classes", "risk")])
def test_the_loss_is_close_to_that_of_scikit_learn(federate, request, table, labels, label):
    settings = [*request.getfixturevalue(labels), "data.drop=day", "rounds=80"]
    outcome, frame = federate(*settings), pd.read_csv(table, dtype={"shop": "category"})
    population = load_population(compose(settings))
    train, test = (
        frame.iloc[population.rows.positions[population.span(split)]]
        for split in (Split.TRAIN, Split.TEST)
    )
    columns = ["amount", "age", "shop"]
    theirs = HistGradientBoostingClassifier(early_stopping=True, max_depth=4, random_state=0)
    theirs.fit(train[columns], train[label])
    ours = predictions(outcome, test)[[f"p_{name}" for name in theirs.classes_]]
    assert log_loss(test[label], ours) == pytest.approx(outcome.result["test"]["loss"], abs=1e-5)
    assert log_loss(test[label], ours) < 1.03 * log_loss(
        test[label], theirs.predict_proba(test[columns])
    )


def test_a_default_run_that_never_stops_early_takes_at_most_150_exchanges(
    federate, table, recorder
):
    grid = recorder(1)
    data = f"data.path={table}", "data.label=fraud", "data.columns=amount"
    outcome = federate(*data, "patience=null", grid=grid)
    assert outcome.settings.model.name == "trees"
    assert len(outcome.history) == outcome.settings.rounds <= len(grid.heard) <= 150


def test_a_resumed_run_ends_as_an_unbroken_one(cli, two_classes):
    cli("train", *two_classes, "output=whole")
    cli("train", *two_classes, "rounds=6", "output=broken")
    cli("train", "resume=broken", "rounds=15")
    whole, broken = (fl_app.load(name).model.weights for name in ("whole", "broken"))
    np.testing.assert_array_equal(broken, whole)


def test_init_adds_trees_to_those_of_an_earlier_run(cli, two_classes, table, tmp_path):
    cli("train", *two_classes, "rounds=5", "output=first")
    cli("train", "init=first", f"data.path={table}", "model.max_depth=3", "rounds=9", "output=more")
    first, more = (fl_app.load(name).model.module.forest for name in ("first", "more"))
    assert more.extends(first)
    results = [json.loads((tmp_path / n / "result.json").read_text()) for n in ("first", "more")]
    assert results[1]["test"]["loss"] < results[0]["test"]["loss"]


def test_monotone_constraints_hold_for_every_row(federate, two_classes, table):
    frame = pd.read_csv(table).head(60)

    def steps(outcome, column, values):
        grid = frame.drop(columns=column).merge(pd.DataFrame({column: values}), how="cross")
        return np.diff(predictions(outcome, grid)["p_1"].to_numpy().reshape(len(frame), -1))

    free = federate(*two_classes, "rounds=40")
    bound = federate(*two_classes, "rounds=40", "model.monotone_constraints={amount:1,age:-1}")
    amounts, ages = np.geomspace(1, 500, 80), np.arange(18, 80)
    assert steps(free, "amount", amounts).min() < 0 < steps(free, "age", ages).max()
    assert steps(bound, "amount", amounts).min() == 0 < steps(bound, "amount", amounts).max()
    assert steps(bound, "age", ages).min() < 0 == steps(bound, "age", ages).max()


def test_class_weights_are_row_weights_in_any_unit(federate, two_classes, table, tmp_path):
    frame = pd.read_csv(table)
    frame.assign(cost=np.where(frame["fraud"], 4096, 1024)).to_csv(tmp_path / "t.csv", index=False)
    by_row = federate(*two_classes, f"data.path={tmp_path / 't.csv'}", "data.weight=cost")
    by_class = federate(*two_classes, "model.class_weight={1:4}")
    np.testing.assert_array_equal(by_row.model.weights, by_class.model.weights)
    plain = federate(*two_classes).model.module.forest.bias
    assert by_row.model.module.forest.bias - plain == pytest.approx(np.log(4), abs=0.01)
    assert federate(*two_classes, "model.class_weight=balanced").model.module.forest.bias == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.max_depth=0", "model.max_depth=0"),
        ("model.class_weight=balance", "balance: give balanced, or positive weights by class as"),
        ("model.class_weight={maybe:2}", '"maybe" is no class'),
        ("model.monotone_constraints={shop:1}", "holds no numbers"),
        ("model.monotone_constraints={amout:1}", 'no column "amout"'),
        ("data.weight=age", "no number of 0 or more"),
        ("data.weight=amount model=mlp", "data.weight"),
        ("model.monotone_constraints={age:1} dp=record dp.epsilon=1", "monotone_constraints"),
    ],
)
def test_mistakes(federate, two_classes, overrides, message):
    with pytest.raises(UserError, match=message):
        federate(*two_classes, *overrides.split())


@pytest.mark.slow
def test_with_many_classes_the_default_is_the_network(cli, tmp_path):
    x = np.random.default_rng(0).uniform(0, 21, 1000)
    pd.DataFrame({"x": x, "many": x.astype(int), "few": x.clip(max=19).astype(int)}).to_csv(
        "t.csv", index=False
    )

    def model(*overrides):
        run = fl_app.train("data.path=t.csv", "data.columns=x", "rounds=2", *overrides)
        resumed = fl_app.train(f"resume={run.folder}", "rounds=3")
        return fl_app.load(resumed.folder).model.spec.model.name

    assert model("data.label=few") == "trees"
    assert model("data.label=many") == "mlp"
    assert model("data.label=many", "model=trees") == "trees"
    assert model("data.label=many", "model.max_depth=3") == "trees"
