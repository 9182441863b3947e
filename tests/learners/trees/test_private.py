"""The additive trees of DP."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.learners.trees import loops
from fl_app.learners.trees.bin_effects import EffectTrees
from fl_app.learners.trees.forest import ROOT, Forest
from fl_app.learners.trees.private_trees import BinSums
from fl_app.learners.trees.random_trees import LEAVES, TREES, RandomTrees
from fl_app.protocol.messages import Plan
from fl_app.protocol.shard import Shard
from fl_app.runtimes.local import grid_for
from fl_app.server.coordinator import coordinate
from fl_app.tasks.encoders.bins import Feature, features_of
from fl_app.tasks.encoders.column_cells import Kind
from fl_app.tasks.population import load_population

PRIVATE = "dp=record", "dp.epsilon=8", "rounds=10"


@pytest.fixture(scope="module")
def schemas(table):
    """With two classes and with three, each with the settings of a private run."""
    found = []
    for label, other in ("fraud", "risk"), ("risk", "fraud"):
        read = [f"data.path={table}", f"data.label={label}", f"data.drop={other}", "model=trees"]
        exact = compose([*read, "rounds=1"])
        schema = coordinate(grid_for(exact), exact).model.spec.agreed
        found.append((compose([*read, *PRIVATE, "num_clients=4"]), schema))
    return found


def any_forest(random, schema, splits, scale):
    """As a dishonest server might send it: lopsided, and with some nodes split twice."""
    outputs = schema.target.outputs
    parent = random.integers(ROOT, np.maximum(2 * np.arange(splits), 0))
    parent[random.random(splits) < 0.2] = ROOT
    return Forest.empty(random.normal(size=outputs)).with_splits(
        parent=parent,
        feature=random.integers(len(schema.encoder["bins"]), size=splits),
        goes_right=random.random((splits, 256)) < random.random((splits, 1)),
        value=scale * random.normal(size=(splits, 2, outputs)),
        right_share=np.zeros(splits),
    )


def any_trees(random, schema):
    features = features_of(schema)
    weights = [np.ones(feature.bins) for feature in features]
    return RandomTrees.draw(features, even(schema) / len(features), weights, random)


def even(schema):
    return np.ones(len(schema.encoder["bins"]))


def only(population, rows):
    bounds = np.searchsorted(rows, population.bounds)
    return replace(population, rows=population.rows.take(rows), bounds=bounds)


@pytest.mark.slow
@settings(max_examples=40, deadline=None)
@given(
    labels=st.integers(0, 1),
    unit=st.sampled_from(["record", "client"]),
    clip=st.sampled_from([1e-3, 0.3, 1.0, 5.0]),
    splits=st.integers(1, 30),
    scale=st.sampled_from([0.0, 1.0, 1e30]),
    seed=st.integers(0, 2**32),
)
def test_no_unit_moves_the_sums_beyond_their_sensitivity(
    schemas, labels, unit, clip, splits, scale, seed
):
    run, schema = schemas[labels]
    run = run.but(dp=run.dp.but(name=unit, clip=clip))
    plan, population = Plan(settings=run, run="r", agreed=schema), load_population(run)
    random = np.random.default_rng(seed)
    shares = random.normal(size=len(schema.encoder["bins"]))
    query = BinSums(any_forest(random, schema, splits, scale).arrays(), shares)
    if seed % 2:
        query = BinSums(query.forest, random.random(TREES), any_trees(random, schema)._asdict())
    elif seed % 4:
        effects = scale * random.normal(size=query.shapes(plan)["sums"][1:])
        query = BinSums(query.forest, shares, effects=effects)

    def answer(rows):
        return query.compute(Shard("all", plan, only(population, rows), range(4)))["sums"]

    rows = np.sort(random.choice(population.span(Split.TRAIN), 60, replace=False))
    units = rows if unit == "record" else population.owners(rows)
    moved = np.linalg.norm(answer(rows) - answer(rows[units != random.choice(units)]))
    assert moved <= query.sensitivity(plan).norm * (1 + 1e-9)


@pytest.mark.parametrize("labels", [0, 1])
def test_a_table_of_effects_gives_the_sums_of_its_trees(schemas, labels):
    run, schema = schemas[labels]
    plan, population = Plan(settings=run, run="r", agreed=schema), load_population(run)
    shard = Shard("all", plan, population, range(4))
    random = np.random.default_rng(0)
    forest = any_forest(random, schema, 5, 1.0)
    layout = EffectTrees(features_of(schema))
    effects = random.normal(size=(forest.outputs, len(layout.feature_of_bin)))
    with_trees = layout.added_to(forest, effects, np.ones(effects.shape[1]))

    by_table = BinSums(forest.arrays(), even(schema), effects=effects).compute(shard)
    by_trees = BinSums(with_trees.arrays(), even(schema)).compute(shard)
    assert by_table["sums"] == pytest.approx(by_trees["sums"], abs=1e-3)
    with pytest.raises(ValueError, match="reshape"):
        BinSums(forest.arrays(), even(schema), effects=effects[:, :-1]).compute(shard)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_largest_margins_leave_the_sums_finite(schemas):
    run, schema = schemas[1]
    plan, population = Plan(settings=run, run="r", agreed=schema), load_population(run)
    trees = any_forest(np.random.default_rng(0), schema, 1, 0.0).arrays()
    value = np.array([[[-3e38, 0, 0], [3e38, 0, 0]]], np.float32)
    forest = trees | {"bias": np.array([3e38, 0, 0], np.float32), "value": value}
    forest["rules"] = np.array([[0] * 32, [255] * 32], np.uint8)  # every row goes right
    sums = BinSums(forest, even(schema)).compute(Shard("all", plan, population, range(4)))["sums"]
    assert np.isfinite(sums).all()


def test_a_row_can_reach_the_sensitivity_and_a_poisoned_forest_is_refused(schemas):
    run, schema = schemas[0]
    plan, population = Plan(settings=run, run="r", agreed=schema), load_population(run)
    shard = Shard("all", plan, only(population, np.arange(1)), range(4))
    trees = any_forest(np.random.default_rng(0), schema, 20, 0.0).arrays()
    wrong = Forest.empty(np.array([-50.0 if shard.examples.labels[0] else 50.0]))
    query = BinSums(wrong.arrays(), even(schema))
    norm = np.linalg.norm(query.compute(shard)["sums"])
    assert norm == pytest.approx(query.sensitivity(plan).norm)
    # No noise would hide a NaN that only some rows meet.
    with pytest.raises(UserError, match="damaged"):
        BinSums(trees | {"value": trees["value"] * np.nan}, even(schema)).compute(shard)


@pytest.mark.parametrize(("labels", "chance"), [("two_classes", 0.66), ("three_classes", 1.09)])
def test_private_trees_learn_within_the_budget(federate, request, labels, chance):
    outcome = federate(*request.getfixturevalue(labels), *PRIVATE, "data.drop=day")
    assert outcome.result["test"]["loss"] < chance
    assert outcome.result["privacy"]["epsilon"] <= 8


def test_the_trees_add_each_bin_s_effect_to_the_forest_before_them():
    random = np.random.default_rng(0)
    features = [Feature(0, Kind.NUMBER, tuple(range(edges))) for edges in (0, 11, 254)]
    layout = EffectTrees(features)
    effects = random.normal(size=(3, len(layout.feature_of_bin)))
    forest = Forest.empty(np.array([1.0, 2.0, 3.0]))
    for _ in range(2):
        forest = layout.added_to(forest, effects, np.ones(effects.shape[1]))
    forest.check(features=3, outputs=3)
    bins = np.array([random.integers(one.bins, size=2000) for one in features], np.uint8)
    added = sum(effects[:, span][:, own] for span, own in zip(layout.spans, bins, strict=True))
    margins = loops.margins_of(forest, bins, forest.depth())
    np.testing.assert_allclose(margins, forest.bias[:, None] + 2 * added, atol=1e-4)


def test_random_trees_give_each_row_the_values_of_the_leaves_that_were_summed(schemas):
    _, schema = schemas[1]
    random = np.random.default_rng(0)
    trees, values = any_trees(random, schema), random.normal(size=(3, TREES * LEAVES))
    forest = trees.added_to(Forest.empty(np.zeros(3)), values, np.ones(TREES * LEAVES))
    bins = np.array([random.integers(one.bins, size=500) for one in features_of(schema)], np.uint8)
    leaves = trees.leaves(bins) + LEAVES * np.arange(TREES)[:, None]
    margins = loops.margins_of(forest, bins, forest.depth())
    np.testing.assert_allclose(margins, values[:, leaves].sum(axis=1), atol=1e-4)


def test_with_enough_rows_columns_that_only_tell_together_are_learnt(federate, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).uniform(1, 9, (4000, 2)), columns=["a", "b"])
    frame["fraud"] = (frame["a"] > 5) ^ (frame["b"] > 5)
    frame.to_csv(tmp_path / "both.csv", index=False)
    outcome = federate(f"data.path={tmp_path / 'both.csv'}", "data.label=fraud", *PRIVATE)
    assert outcome.result["test"]["auc"] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("rate", [1, 150])
def test_a_few_hundred_cards_give_a_useful_model_in_any_currency(
    federate, real_data, tmp_path, rate
):
    for path in (real_data / "transactions" / "sparkov").glob("*.parquet"):
        frame = pd.read_parquet(path).drop(columns="merchant")
        frame.assign(amount=frame["amount"] * rate).to_parquet(tmp_path / path.name)
    roles = "data.label=fraud", "data.time=ts", "data.entity=card", "data.amount=amount"
    run = f"data.path={tmp_path}", *roles, "dp=record", "eval_every=40"
    found = [federate(*run).result["test"]["average_precision"] for _ in range(3)]
    print(f"sparkov, amounts times {rate}: {np.mean(found):.3f} ± {np.std(found, ddof=1):.3f}")
    assert np.mean(found) > 0.82
