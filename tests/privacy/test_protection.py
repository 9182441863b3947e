"""What each protection decides for those who are handed it."""

import numpy as np
import pytest

from fl_app.config.compose import compose
from fl_app.config.data import Data
from fl_app.privacy import accounting
from fl_app.privacy.protection import protection_of


class SixRows:
    """Two clients, three entities and four cases."""

    def owners(self, rows):
        return np.array([0, 0, 0, 0, 1, 1])[rows]

    def keys(self, rows):
        return np.array([9, 9, 9, 4, 2**63, 2**63], np.uint64)[rows]

    def cases(self, rows):
        return np.array([3, 3, 5, 6, 8, 8])[rows]


@pytest.mark.parametrize(
    ("overrides", "roles", "sizes"),
    [
        ([], None, [1] * 6),
        (["secure_sum=true"], None, [1] * 6),
        (["dp=record"], None, [2, 1, 1, 2]),
        (["dp=record"], Data(entity="card"), [3, 1, 2]),
        (["dp=client"], Data(entity="card"), [4, 2]),
    ],
)
def test_a_unit_adds_at_most_the_norm_to_a_histogram(overrides, roles, sizes):
    protection = protection_of(compose(overrides), roles)
    units = protection.units(SixRows(), np.arange(6))
    assert sorted(np.unique(units, return_counts=True)[1]) == sorted(sizes)
    assert protection.histogram(np.zeros(6, int), units, 1).tolist() == [len(sizes)]


@pytest.mark.parametrize("unit", ["record", "client"])
def test_counting_scoring_and_training_together_spend_the_budget(unit):
    protection = protection_of(compose([f"dp={unit}", "dp.epsilon=2"]))
    spent = (accounting.Release(protection.multiplier(0.3, times=2), times=2),)
    spent += (protection.scoring_release(spent),)
    rounds = protection.training_noise(spent, rate=1.0, steps=1, rounds=10).release(10)
    assert accounting.epsilon([*spent, rounds], 1e-5) == pytest.approx(2, abs=0.02)
    assert protection.affords([*spent, rounds])
    assert not protection.affords([*spent, rounds._replace(times=11)])
