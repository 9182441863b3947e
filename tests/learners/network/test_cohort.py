import numpy as np
import pytest

from fl_app.learners.network.cohort import Cohort


def one_client(size, epochs=1, client=4):
    return Cohort(*np.array([[client], [100], [size], [epochs]]))


def batches_of(cohort, member=0, batch_size=8, block=64, seed=0, round=1):
    return [
        rows[member][real[member]].tolist()
        for batches in cohort.schedule(cohort.keys(seed, round), batch_size, block)
        for rows, real, active in zip(batches.rows, batches.mask, batches.active, strict=True)
        if member < active
    ]


@pytest.mark.parametrize("size", [1, 7, 8, 9, 16, 17, 50, 1001])
def test_each_epoch_visits_every_row_once_and_only_its_last_batch_is_short(size):
    batches = batches_of(one_client(size, epochs=3))
    assert [len(batch) for batch in batches] == 3 * [min(8, n) for n in range(size, 0, -8)]
    for epoch in np.concatenate(batches).reshape(3, size):
        assert sorted(epoch) == list(range(100, 100 + size))


def test_the_order_changes_with_seed_round_client_and_epoch():
    first, second = np.concatenate(batches_of(one_client(50, epochs=2))).reshape(2, 50)
    others = [
        batches_of(one_client(50), seed=1),
        batches_of(one_client(50), round=2),
        batches_of(one_client(50, client=5)),
    ]
    assert len({tuple(order) for order in [first, second, *map(np.concatenate, others)]}) == 5


def test_batches_depend_on_neither_the_other_members_nor_the_block():
    cohort = Cohort(*np.array([[9, 4, 2], [200, 100, 0], [500, 21, 3], [1, 2, 1]]))
    assert batches_of(cohort, member=1, block=1000) == batches_of(one_client(21, 2), block=1)


@pytest.mark.parametrize("size", [10, 50])
def test_any_two_rows_share_a_batch_about_equally_often(size):
    epochs, batch_size = 4000, 5
    batches = np.array(batches_of(one_client(size, epochs), batch_size=batch_size, block=10**6))
    holds = np.eye(size)[batches - 100].sum(1)
    together = (holds.T @ holds)[~np.eye(size, dtype=bool)] / epochs
    np.testing.assert_allclose(together, (batch_size - 1) / (size - 1), atol=0.03)


def test_a_huge_client_is_scheduled_a_block_at_a_time():
    cohort = one_client(10**12)
    rows = next(cohort.schedule(cohort.keys(0, 1), batch_size=32, block=4096)).rows
    assert rows.size == len(np.unique(rows)) == 4096
    assert rows.mean() == pytest.approx(10**12 / 2, rel=0.05)


@pytest.mark.parametrize(("size", "epochs"), [(20, 1), (20, 3), (49, 1), (1001, 1), (1001, 2)])
def test_a_client_that_stops_early_takes_the_first_of_its_batches(size, epochs):
    whole = one_client(size, epochs)
    assert batches_of(whole.stopping_after(np.array([5]), 8)) == batches_of(whole)[:5]


def test_only_a_client_with_more_batches_is_held_to_the_steps_of_an_epoch(federate):
    def weights(steps):
        settings = "task=fraud model=mlp data.size=600 num_clients=2 rounds=1 client.epochs=2"
        return federate(*settings.split(), f"client.steps_per_epoch={steps}").model.weights

    np.testing.assert_array_equal(weights(10), weights("null"))
    assert not np.allclose(weights(3), weights("null"))
