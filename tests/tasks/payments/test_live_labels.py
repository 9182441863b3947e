"""Late labels that a live history is sent more than once."""

from dataclasses import replace

import numpy as np

from fl_app.config.data import Data
from fl_app.jobs.payments.live_history import LiveHistory
from fl_app.jobs.payments.windows import DAY, Payments

ROLES = Data(time="t", entity="card", amount="sum", counterparty="shop", windows=("1h",))


def payment(day, amount=9.5, fraud=False):
    one = np.ones(1, np.uint64)
    times = np.array([(19_000 + day) * DAY])
    return Payments(times, one, np.array([amount]), one, np.array([fraud]), 0 * one, one == 0)


def frauds_after(seen, labelled):
    live = LiveHistory(ROLES)
    live.remember(Payments.join([*seen, payment(3), payment(4)]))
    for one in labelled:
        live.label(replace(one, frauds=np.array([True])))
    return live.features(payment(5))["shop: frauds in 7d"].item()


def test_a_label_that_is_sent_twice_counts_once():
    assert frauds_after([payment(0)], 2 * [payment(0)]) == 1
    assert frauds_after([payment(0, np.nan)], 2 * [payment(0, np.nan)]) == 1


def test_a_label_that_came_with_its_payment_does_not_count_again():
    assert frauds_after([payment(0, fraud=True)], [payment(0)]) == 1


def test_payments_that_look_alike_each_get_their_label():
    assert frauds_after(2 * [payment(0)], 3 * [payment(0)]) == 2
