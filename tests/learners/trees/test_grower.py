"""One tree from fixed gradients, against LightGBM on the same bins."""

import lightgbm
import numpy as np
import pytest

from fl_app.config.compose import compose
from fl_app.learners.trees import loops
from fl_app.learners.trees.forest import Forest
from fl_app.learners.trees.grower import Grower, OpenNodes, splits_by_level
from fl_app.learners.trees.histograms import Block
from fl_app.learners.trees.tree_options import TreeSettings

ROWS, FEATURES, WIDTH, DEPTH = 3000, 4, 20, 4


def one_tree(bins, gradients, hessians, ordered, settings):
    """Each row's leaf, and the step that the leaf adds to its parent's value."""
    forest = Forest.empty(np.zeros(1))
    grower = Grower(settings, np.array(ordered), np.zeros(FEATURES, int), rate=1.0)
    nodes, leaves = OpenNodes.root(forest), np.full(ROWS, -1)
    for _ in range(settings.max_depth):
        histograms = []
        for feature in range(FEATURES):
            width = int(bins[feature].max()) + 1
            sums = [
                [np.bincount(bins[feature], part * (leaves == n), width) for n in nodes.node]
                for part in (gradients, hessians)
            ]
            merged = np.arange(256).clip(max=width - 1)
            block = Block(feature, merged, width, np.arange(len(nodes.node)))
            histograms.append((block, np.array(sums)[:, None]))
        forest, nodes = grower.grow(forest, nodes, histograms)
        nodes = nodes.take(nodes.tree == 0)
        reached = np.full((1, ROWS), forest.entrances[0])
        loops.descend(forest.routes, bins, reached, DEPTH, np.zeros((1, ROWS)))
        leaves = reached[0]
    values = forest.value.ravel()
    return leaves, values[leaves] - values[forest.parent[leaves // 2]]


# Under an L2 penalty alone, LightGBM misses small gains on features that had none in the parent.
@pytest.mark.parametrize(
    "penalties", [{"reg_lambda": 0.0}, {"reg_lambda": 3.0, "reg_alpha": 2.0, "min_split_gain": 1.5}]
)
def test_a_single_tree_is_lightgbms(penalties):
    random = np.random.default_rng(0)
    bins = random.integers(WIDTH, size=(FEATURES, ROWS)).astype(np.uint8)
    bins[3] = 1 + bins[3] % 6  # categories
    signal = np.sin(bins[0] / 3) + (bins[1] == 0) + (bins[1] > 12) * bins[2] / 15 + (bins[3] == 2)
    gradients = ((signal - 1 + random.normal(size=ROWS)) / 4).astype(np.float32)
    hessians = random.uniform(0.2, 0.5, ROWS).astype(np.float32)
    shared = {"max_depth": DEPTH, "num_leaves": 64, "min_child_weight": 8.0}
    shared |= penalties
    settings = TreeSettings.of(compose(["model=trees"]).model).but(**shared)
    leaves, steps = one_tree(bins, gradients, hessians, [True, True, True, False], settings)

    values = np.where(bins == 0, np.nan, bins).T
    theirs = {"learning_rate": 1, "min_data_in_leaf": 0, "max_cat_to_onehot": 32, "verbose": -1}
    theirs["objective"] = lambda *_: (gradients, hessians)
    data = lightgbm.Dataset(values, np.zeros(ROWS), categorical_feature=[3])
    booster = lightgbm.train(shared | theirs | {"num_threads": 1}, data, num_boost_round=1)
    their_leaves = booster.predict(values, pred_leaf=True).ravel()

    assert len(set(leaves)) >= 10
    assert len(set(zip(leaves, their_leaves, strict=True))) == len(set(leaves))
    assert len(set(their_leaves)) == len(set(leaves))
    np.testing.assert_allclose(steps, booster.predict(values), atol=1e-5)


@pytest.mark.parametrize(("leaves", "depth"), [(2, 10), (31, 10), (128, 10), (1000, 3), (4096, 16)])
def test_the_levels_share_the_leaves(leaves, depth):
    quotas = splits_by_level(leaves, depth)
    assert quotas.sum() + 1 == min(leaves, 2**depth)
    assert (quotas[1:] <= 2 * quotas[:-1]).all()
