"""The saved trees and their explanations."""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch

from fl_app.errors import UserError
from fl_app.learners.trees.forest import ROOT, Forest
from fl_app.learners.trees.tree_model import BoostedTrees
from fl_app.tasks.encoders.bins import BINS


def expectation(forest, row, known, node=ROOT):
    """The mean margins if only the `known` features of a row are known (Lundberg's algorithm 1)."""
    splits = np.flatnonzero(forest.parent == node)
    if not len(splits):
        return forest.value[node // 2, node % 2].astype(float)
    total = 0
    for split in splits:
        right = float(forest.right_share[split])
        if forest.feature[split] in known:
            rule = np.unpackbits(forest.rules[forest.rule[split]], bitorder="little")
            right = float(rule[row[forest.feature[split]]])
        for side, share in enumerate([1 - right, right]):
            if share:
                total += share * expectation(forest, row, known, 2 * split + side)
    return total


def shapley_values(forest, row):
    """(features, outputs), by the definition."""
    count = len(row)
    return np.array(
        [
            sum(
                (expectation(forest, row, {*known, feature}) - expectation(forest, row, known))
                / (count * math.comb(count - 1, size))
                for size in range(count)
                for known in combinations(set(range(count)) - {feature}, size)
            )
            for feature in range(count)
        ]
    )


def bins_of(model, table):
    rows = model.task.rows(pd.read_csv(table, nrows=50), model.spec.roles, "the table")
    return model.encoder.encode(rows, model.spec.agreed)


@pytest.mark.parametrize("labels", ["two_classes", "three_classes"])
def test_contributions_are_shapley_values(federate, request, table, labels):
    model = federate(*request.getfixturevalue(labels), "data.drop=day", "rounds=8").model
    bins, forest = bins_of(model, table), model.module.forest
    values, bases = model.module.contributions(bins, np.full(len(bins), -1))
    logits = model.module.logits(bins)
    np.testing.assert_allclose(values.sum(axis=1) + bases, logits[:, -1], atol=1e-5)

    assert model.encoder.sources(model.spec.agreed) == ["age", "amount", "shop"]
    np.testing.assert_allclose(values[0], shapley_values(forest, bins[0])[:, -1], atol=1e-5)


def test_long_paths_and_each_rows_own_class_are_explained_exactly():
    random = np.random.default_rng(0)
    splits, features = 12, 6
    # Each split continues one side of the last, and some features come back.
    forest = Forest.empty(np.zeros(3)).with_splits(
        parent=np.append(ROOT, 2 * np.arange(splits - 1) + random.integers(2, size=splits - 1)),
        feature=random.permutation(splits) % features,
        goes_right=random.random((splits, 256)) < 0.5,
        value=random.normal(size=(splits, 2, 3)),
        right_share=np.append(random.random(splits - 2), [0, 1]),
    )
    module = BoostedTrees(features, classes=3)
    module.set_forest(forest)
    bins, classes = random.integers(256, size=(600, features)), np.arange(600) % 3
    values, bases = module.contributions(bins, classes)
    logits = module.logits(bins)[np.arange(600), classes]
    np.testing.assert_allclose(values.sum(axis=1) + bases, logits, atol=1e-5)
    for row in 0, 301, 599:
        expected = shapley_values(forest, bins[row])[:, classes[row]]
        np.testing.assert_allclose(values[row], expected, atol=1e-6)


def test_a_model_without_trees_is_all_base():
    bins, classes = np.zeros((3, 2), np.uint8), np.ones(3, int)
    values, bases = BoostedTrees(features=2, classes=2).contributions(bins, classes)
    assert not (values.any() or bases.any())


@pytest.mark.parametrize(
    ("name", "value"), [("feature", 99), ("rule", -1), ("parent", 10_000), ("value", torch.nan)]
)
def test_damaged_trees_are_refused(federate, two_classes, name, value):
    module = federate(*two_classes, "rounds=3").model.module
    state = {key: array.clone() for key, array in module.state_dict().items()}
    state[name][-1] = value
    with pytest.raises(UserError, match="damaged"):
        BoostedTrees(module.features, 2).load_state_dict(state)


def test_rules_in_a_type_that_would_overflow_are_refused():
    rules = np.zeros((200, BINS // 8), np.uint8)
    split = Forest.empty(np.zeros(1)).with_splits(
        np.array([ROOT]), np.array([0]), np.ones((1, BINS), bool), np.zeros((1, 2, 1)), np.zeros(1)
    )
    replace(split, rules=rules, rule=np.array([199], np.int32)).check(features=1, outputs=1)
    with pytest.raises(UserError, match="damaged"):
        replace(split, rules=rules, rule=np.array([199], np.int16)).check(features=1, outputs=1)
