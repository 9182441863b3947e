"""Seeded property tests of partitions, splits and schema agreement."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_app.config.settings import Partition, SplitShares
from fl_app.data.splits import Split, partition, partition_by_hash, split_by_hash, split_by_time

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
seeds = st.integers(0, 2**32 - 1)
cuts = st.builds(
    Partition, name=st.sampled_from(["iid", "dirichlet", "quantity"]), alpha=st.floats(1e-3, 1e3)
)
SPLIT = SplitShares(validation=0.1, test=0.2)


@seeded
@given(st.lists(st.integers(0, 5), min_size=1, max_size=300), st.floats(0, 1), cuts, seeds)
def test_a_partition_gives_every_row_one_client(labels, share, how, seed):
    labels, clients = np.array(labels), max(1, int(share * len(labels)))
    keys = np.arange(len(labels), dtype=np.uint64)
    owners = partition(labels, clients, how, seed)
    for cut in owners, partition_by_hash(keys, labels, clients, how, seed):
        assert cut.shape == labels.shape
        assert set(cut) <= set(range(clients))
    assert np.array_equal(owners, partition(labels, clients, how, seed))
    if how.name != "dirichlet":
        assert len(set(owners)) == clients


def test_a_small_alpha_skews_the_labels():
    labels = np.arange(4000) % 2

    def skew(alpha):
        owners = partition(labels, 10, Partition(name="dirichlet", alpha=alpha), 0)
        return pd.Series(labels).groupby(owners).mean().std()

    assert skew(0.1) > 5 * skew(100)


@seeded
@given(st.lists(st.integers(0, 2**64 - 1), min_size=2, max_size=50), seeds)
def test_a_rows_split_depends_on_its_key_alone(keys, seed):
    keys = np.array(keys, np.uint64)
    alone = [split_by_hash(key, SPLIT, seed)[0] for key in keys[:, None]]
    assert split_by_hash(keys, SPLIT, seed).tolist() == alone


@seeded
@given(seeds)
def test_splits_have_the_shares_asked_for(seed):
    parts = split_by_hash(np.arange(50_000, dtype=np.uint64), SPLIT, seed)
    assert np.bincount(parts) / 50_000 == pytest.approx([0.7, 0.1, 0.2], abs=0.012)


@seeded
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 60)), min_size=1, max_size=100))
def test_a_split_by_time_keeps_keys_together_and_the_latest_last(rows):
    frame = pd.DataFrame(rows, columns=["time", "key"])
    frame["part"] = split_by_time(frame["time"].to_numpy(float), frame["key"].to_numpy(), SPLIT)
    assert (frame.groupby("key")["part"].nunique() == 1).all()
    latest = frame.groupby("key").max().groupby("part")["time"]
    assert (latest.max().to_numpy()[:-1] < latest.min().to_numpy()[1:]).all()
    assert set(frame["part"]) <= set(Split)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("file", "roles"),
    [
        ("payments.csv", "data.label=fraud"),
        ("messages.tsv", "data.label=label data.text=text"),
        ("journeys.csv", "data.case=case data.activity=activity data.order=step"),
    ],
)
def test_the_schema_is_the_same_however_rows_are_spread(
    federate, samples, tmp_path, file, roles, seed
):
    frame = pd.read_csv(samples / file, sep="\t" if file.endswith("tsv") else ",")
    rng, clients = np.random.default_rng(seed), 2 + 2 * seed
    units = frame["case"].to_numpy() if "case" in frame else frame.index.to_numpy()
    owners = rng.choice(clients, units.max() + 1, p=rng.dirichlet(np.ones(clients)))[units]
    for owner, own in frame.groupby(owners):
        own[rng.permutation(frame.columns)].to_csv(tmp_path / f"{owner}.csv", index=False)
    common = *roles.split(), "rounds=1", f"seed={seed}"
    common += ("data.attributes=age,owner",) * ("case" in frame)
    whole = federate(f"data.path={samples / file}", "num_clients=1", *common)
    spread = federate(f"data.path={tmp_path}", f"num_nodes={seed + 1}", *common)
    assert spread.model.spec.agreed == whole.model.spec.agreed
