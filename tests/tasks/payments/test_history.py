import sqlite3
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_app.config.data import Data
from fl_app.jobs.payments.features import IS_SHORT, history_columns, is_short
from fl_app.jobs.payments.payment_columns import hash_identifiers
from fl_app.jobs.payments.payment_store import TABLES, PaymentStore
from fl_app.jobs.payments.risk_table import RiskTable, short_hashes
from fl_app.jobs.payments.windows import DAY, UNKNOWN, DailyCounts, Payments

ROLES = Data(time="t", entity="card", amount="sum", counterparty="shop", label_delay="36h")
DELAY = 1.5 * DAY
seeds = given(st.integers(0, 2**32))
quickly = settings(max_examples=15, deadline=None, derandomize=True)


def drawn(seed, size=150):
    """Oldest first, on a grid so coarse that times tie and fall on the windows' edges."""
    rng = np.random.default_rng(seed)
    times = np.sort(
        19_000 * DAY + rng.integers(70, size=size) * DAY + rng.integers(3, size=size) * 3600
    )
    amounts = np.where(rng.random(size) < 0.1, np.nan, rng.normal(50, 40, size).round(2))
    cards, shops = rng.integers(4, size=(2, size)).astype(np.uint64) << np.uint64(40)  # 0 is blank
    banks = rng.integers(2, size=size).astype(np.uint64)
    return Payments(
        times, cards, amounts, shops, rng.random(size) < 0.3, banks, np.zeros(size, bool)
    )


def shared(payments):
    """As the federation gathers it: only counterparties with a fraud."""
    listed = np.isin(payments.counterparties, payments.counterparties[payments.frauds])
    known = payments.take(listed)
    counts = DailyCounts.count(short_hashes(known.counterparties), known.times, known.frauds)
    return RiskTable.of(counts, 20_000, ROLES)


def features(payments):
    risk = shared(payments).columns(payments.counterparties, payments.times)
    return pd.DataFrame(dict(history_columns(payments, ROLES)) | dict(risk))


@quickly
@seeds
def test_no_later_row_and_no_label_within_the_delay_changes_a_feature(seed):
    payments, other = drawn(seed), drawn(seed + 1, 90)
    now = payments.times[100]
    earlier = payments.take(payments.times <= now)
    flipped = replace(earlier, frauds=earlier.frauds ^ (earlier.times > now - DELAY))
    changed = Payments.join([flipped, other.take(other.times > now)])
    rows = len(earlier)
    pd.testing.assert_frame_equal(
        features(changed)[:rows], features(payments)[:rows], check_exact=True
    )


@quickly
@seeds
def test_the_order_of_the_rows_does_not_matter(seed):
    payments, order = drawn(seed), np.random.default_rng(seed).permutation(150)
    assert np.array_equal(features(payments.take(order)), features(payments).iloc[order], True)


@pytest.mark.parametrize("seed", range(2))
def test_the_features_equal_a_plain_pandas_computation(seed):
    payments = drawn(seed, 100)
    table = pd.DataFrame(vars(payments)).assign(t=pd.to_datetime(payments.times, unit="s"))
    found = features(payments)
    for row in table.itertuples():
        bank, expected = table[table.owners == row.owners], dict.fromkeys(found, np.nan)
        if row.entities:
            for window in ("1h", "1d", "7d", "30d"):
                start = row.t - pd.Timedelta(window.replace("d", "D"))
                past = bank[(bank.entities == row.entities) & bank.t.between(start, row.t, "left")]
                expected[f"card: payments in {window}"] = len(past)
                expected[f"card: mean amount in {window}"] = past.amounts.mean()
            expected["card: amount over its mean in 30d"] = row.amounts / past.amounts.mean()
            pause = row.t - (past.t.max() if len(past) else start)
            expected["card: hours since last payment"] = pause / pd.Timedelta("1h")
        end = (row.t - pd.Timedelta("36h")).floor("D")
        for days in (7, 14, 28) if row.counterparties else ():
            for seen, where in ((table, " at all sites"), (bank, "")):
                recent = seen.t.between(end - pd.Timedelta(days=days), end, "left")
                frauds = seen.frauds[recent & (seen.counterparties == row.counterparties)]
                expected[f"shop: frauds in {days}d{where}"] = frauds.sum()
                expected[f"shop: fraud rate in {days}d{where}"] = (
                    frauds.mean() if len(frauds) else 0
                )
            expected[f"shop: payments in {days}d"] = len(frauds)
        assert found.loc[row.Index].to_dict() == pytest.approx(expected, rel=1e-5, nan_ok=True)


@settings(quickly, max_examples=5)
@seeds
def test_one_payment_at_a_time_with_late_labels_equals_the_file(seed):
    payments, database = drawn(seed), sqlite3.connect(":memory:")
    database.executescript(TABLES)
    store, sound = PaymentStore(database, ROLES), np.zeros(1, bool)
    unlabelled = replace(payments, frauds=np.zeros(150, bool))
    store.load(payments.take(slice(40)), np.zeros(40, bool))
    waiting, found = list(range(40, 150)), []
    for row in range(40, 150):
        while payments.times[waiting[0]] <= payments.times[row] - DELAY:
            store.label(payments.take(waiting[:1]), sound, [waiting.pop(0)])
        found.append(pd.DataFrame(store.features(unlabelled.take([row]))))
        store.add(unlabelled.take([row]), sound, [row])
        store.forget_old()
    whole = pd.DataFrame(dict(history_columns(payments, ROLES)))
    whole[IS_SHORT] = is_short(payments.times, payments.times, ROLES)
    assert np.array_equal(pd.concat(found)[whole.columns], whole[40:].astype(float), True)
    assert database.execute("SELECT count(*) FROM payments").fetchone() < (150,)


def test_a_stale_table_keeps_its_last_known_risk():
    payments = drawn(0)
    risk = shared(payments).but(until=19_060)
    found = [
        dict(risk.columns(payments.counterparties, np.full(150, day * DAY)))
        for day in (19_062, 19_500)
    ]
    early, late = (columns["shop: frauds in 28d at all sites"] for columns in found)
    assert np.nansum(early) > 0
    assert np.array_equal(early, late, equal_nan=True)


def test_payments_without_a_card_do_not_share_a_history():
    hashes = hash_identifiers(pd.Series(["-", "?", "#N/A", "NULL", None, "c1"]))
    assert (hashes == UNKNOWN).tolist() == [True] * 5 + [False]
