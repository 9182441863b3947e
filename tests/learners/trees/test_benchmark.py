"""How the benchmark of the trees finds the rounds for an equal score."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.measuring import Cost
from benchmarks.trees import MOST_ROUNDS, Trial, fewest_rounds


def trainer(optimism=0.0):
    """Its score is a thousandth for each round, and its validation curve is off by `optimism`."""

    def train(rounds):
        numbers = np.arange(1, rounds + 1)
        expected = pd.Series(numbers / 1000 + optimism, numbers)
        return Trial(Cost(1.0, 1.0, 1.0, ""), rounds, rounds / 1000, expected)

    return train


@pytest.mark.parametrize("optimism", [-0.02, 0.0, 0.02])
@pytest.mark.parametrize("needed", [1, 80, 135, 300])
def test_the_rounds_reach_the_score_with_few_to_spare(needed, optimism):
    train = trainer(optimism)
    found = fewest_rounds(train, train(135), needed / 1000)
    assert needed <= found.rounds <= 1.04 * needed


def test_a_score_that_is_out_of_reach_gives_the_longest_run():
    train = trainer()
    assert fewest_rounds(train, train(135), 0.9).rounds == MOST_ROUNDS
