import numpy as np
import pytest

from fl_app.learners.network.private_rounds import clipped_sum
from fl_app.learners.network.updates import Dense, Outer, OuterSums, SparseRows, Updates


def full(value, size):
    return np.full((1, size), value, np.float32)


@pytest.mark.parametrize(
    ("part", "clip", "expected"),
    [
        (Dense(slice(None), full(1e25, 6)), 1.0, 1.0),
        (Dense(slice(None), full(1e-25, 6)), 1e-26, 1e-26),
        (SparseRows(slice(None), np.zeros(1, int), np.ones(1, int), full(1e25, 3)), 1.0, 1.0),
        # In float32 the square of the first factor is 0, although the product is not.
        (Outer(np.arange(6), full(1e-23, 2), full(5e18, 3)), 1e-6, 1e-6),
        (Outer(np.arange(6), full(1e-25, 2), full(1e30, 3)), 1.0, 1.0),
        (Outer(np.arange(6), full(1e25, 2), full(5e19, 3)), 1.0, 0.0),
    ],
)
def test_an_extreme_gradient_adds_at_most_the_clip(part, clip, expected):
    total = clipped_sum([Updates(np.zeros(1, int), np.zeros(1), 6, [part])], clip, 6)
    assert np.linalg.norm(total) == pytest.approx(expected, rel=1e-5, abs=0)


def test_rows_that_nearly_cancel_add_at_most_the_clip():
    left = np.ones((2, 1, 2), np.float32) * np.float32([1e6, 1 - 1e6])
    part = OuterSums(np.arange(6), left, np.ones((3, 1, 2), np.float32))
    total = clipped_sum([Updates(np.zeros(1, int), np.zeros(1), 6, [part])], 0.5, 6)
    assert np.linalg.norm(total) == pytest.approx(0.5, rel=1e-5)
