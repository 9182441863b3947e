"""What scoring adds to a node's replies."""

import pytest

from fl_app.protocol.messages import Ask

SMALL = ("task=fraud", "model=mlp", "model.hidden=8", "rounds=3", "num_nodes=3")
PRIVATE = ("dp=record", "dp.epsilon=4", "data.classes=0,1")


def bytes_by_round(grid):
    """The size of each reply to a sum, by round. Round 0 holds those before and after training."""
    sizes = {}
    for heard in grid.heard:
        if heard.ask == Ask.SUM:
            sizes.setdefault(heard.request.round, []).append(
                heard.reply.content["arrays"].count_bytes()
            )
    return sizes


@pytest.mark.parametrize("more", [(), ("secure_sum=true",), PRIVATE])
def test_scoring_adds_little_to_a_round(federate, recorder, more):
    grid = recorder(3)
    federate(*SMALL, "data.size=1000", *more, grid=grid)
    sizes = bytes_by_round(grid)
    unscored, scored = max(sizes[1]), max(sizes[2])
    assert 0 < scored - unscored < 33_000


@pytest.mark.slow
def test_under_dp_a_site_sends_no_scores_in_a_round(federate, recorder, banks):
    grid = recorder(3, banks)
    federate(*SMALL, *PRIVATE, "runtime=deployment", grid=grid)
    sizes = bytes_by_round(grid)
    assert sizes[2] == sizes[1]
