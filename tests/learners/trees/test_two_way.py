import numpy as np
import pytest

from fl_app.learners.trees.histograms import Axis, two_way_sums


@pytest.mark.parametrize(("rows", "nodes"), [(0, 3), (50, 3), (20_000, 3), (2000, 300)])
def test_shared_tables_give_each_feature_its_own_sums(rows, nodes):
    random = np.random.default_rng(0)
    slots = Axis(random.integers(nodes, size=rows, dtype=np.min_scalar_type(nodes)), nodes)
    features = [
        Axis(random.integers(bins, size=rows, dtype=np.uint8), bins) for bins in (2, 256, 1, 7, 30)
    ]
    derivatives = random.integers(-9, 9, (2, rows)) + 1j * random.integers(9, size=(2, rows))
    for feature, found in zip(features, two_way_sums(slots, features, derivatives), strict=True):
        expected = np.zeros((2, nodes, feature.length), complex)
        np.add.at(expected, (slice(None), slots.places, feature.places), derivatives)
        np.testing.assert_array_equal(found, expected)
