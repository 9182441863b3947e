"""The saved trees and their explanations."""

import math
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch

from fl_app.errors import UserError
from fl_app.learners.trees.forest import ROOT
from fl_app.learners.trees.model import BoostedTrees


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
    for feature in range(3):
        others = {0, 1, 2} - {feature}
        shapley = sum(
            (expectation(forest, bins[0], {*known, feature}) - expectation(forest, bins[0], known))
            / (3 * math.comb(2, size))
            for size in range(3)
            for known in combinations(others, size)
        )
        np.testing.assert_allclose(values[0, feature], shapley[-1], atol=1e-5)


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
