"""The trees' encoder."""

import numpy as np
import pandas as pd
import pytest

from fl_app.config.settings import Data
from fl_app.data.cells import cells_of
from fl_app.jobs.payments.payment_task import Fraud
from fl_app.tasks.encoders.bins import OTHER, Binner, features_of
from fl_app.tasks.encoders.column_cells import hash_rows
from fl_app.tasks.task import Schema

TASK = Fraud(bins=32768)


def rows_of(cells):
    return TASK.rows(pd.DataFrame({"x": cells}), Data(columns=("x",)), "the table")


def agreed(binner, rows, min_count, floor=0, earlier=None):
    """The schema from the rows' counts, of which DP would hide those up to `floor`."""
    schema = earlier or Schema(columns=rows.columns, classes=("a", "b"), encoder={})
    for step in range(binner.steps):
        pairs = zip(binner.cells(rows, schema, step), binner.sizes(schema, step), strict=True)
        counts = [np.bincount(own[own >= 0], minlength=size) for own, size in pairs]
        counts = [np.where(own > floor, own, 0.0) for own in counts]
        schema = schema.but(encoder=binner.agree(schema, step, counts, min_count))
    return Schema.model_validate_json(schema.model_dump_json())


def fitted(cells, max_bin=255, min_count=5):
    """The features, and a function from cells to (N, features) bins."""
    binner = Binner(TASK, max_bin)
    schema = agreed(binner, rows_of(cells), min_count)
    return features_of(schema), lambda new: binner.encode(rows_of(new), schema)


def test_numbers_are_cut_at_their_quantiles():
    values = np.random.default_rng(0).standard_t(2, 20_000) * 100
    (feature,), encode = fitted(values, max_bin=50)
    shares = np.searchsorted(np.sort(values), feature.edges) / len(values)
    np.testing.assert_allclose(shares, np.arange(1, 50) / 50, atol=0.002)
    np.testing.assert_array_equal(encode(values)[:, 0], 1 + np.digitize(values, feature.edges))
    assert encode([np.nan, -1e30, 1e30])[:, 0].tolist() == [OTHER, 1, 50]


def test_a_common_value_leaves_the_other_bins_to_the_rest():
    values = np.append(np.zeros(50_000), np.arange(1, 5001))
    _, encode = fitted(values)
    sizes = np.bincount(encode(values)[:, 0])
    assert sizes[1] == 50_000
    assert sizes[2:].max() < 25


def test_few_rows_get_few_bins():
    (feature,), _ = fitted(np.arange(50.0), min_count=10)
    np.testing.assert_allclose(feature.edges, [9.5, 19.5, 29.5, 39.5], atol=0.01)


def test_words_among_numbers_get_a_feature_of_their_own():
    _, encode = fitted(["1", "2", "many", None] * 10 + ["rare"])
    numbers, words = encode(["1", "2", "many", None, "rare", "new"]).T
    assert numbers.tolist() == [1, 2, OTHER, OTHER, OTHER, OTHER]
    assert words.tolist() == [OTHER, OTHER, 2, 1, OTHER, OTHER]


def test_many_categories_are_spread_over_features():
    names = [f"shop {number}" for number in range(400)]
    features, encode = fitted(names * 5)
    assert len(features) == 2
    assert len(np.unique(encode(names), axis=0)) > 390  # a few hashes collide


def test_a_date_gives_its_place_in_time_and_in_the_day_and_week():
    _, encode = fitted(pd.date_range("2024-01-01", periods=2000, freq="h"))
    moments = pd.to_datetime(["2024-01-01 00:30", "2024-03-10 23:10"])  # a Monday and a Sunday
    trend, hour, weekday, _ = encode(moments).T
    assert trend[0] == 1 < trend[1]
    assert hour.tolist() == [1, 24]
    assert weekday.tolist() == [1, 7]


@pytest.mark.parametrize("rate", [0.001, 1, 150, 25_000])
def test_values_that_noise_has_hidden_still_get_bins_in_any_currency(rate):
    tail = np.geomspace(30, 100, 300)
    frame = pd.DataFrame(
        {
            "all": 1.0,
            "hour": np.arange(1000) % 12 + 8,
            "most": rate * np.append(np.full(700, 20.0), tail),
            "none": rate * np.geomspace(10, 10_000, 1000),
            "shop": [f"shop {number % 20}" for number in range(1000)],
        }
    )
    rows = TASK.rows(frame, Data(columns=tuple(frame)), "the table")
    binner = Binner(TASK, 255).under_dp()
    schema = agreed(binner, rows, min_count=0, floor=250)
    _, hours, most, none, shops = (len(set(bins)) for bins in binner.encode(rows, schema).T)
    assert hours == 12 and most >= 4 and none >= 20 and shops >= 17


@pytest.mark.parametrize("kind", ["numbers", "close numbers", "dates", "words", "mixed"])
def test_many_rows_get_the_bins_that_a_few_at_a_time_get(kind):
    random = np.random.default_rng(0)
    rows = 70_000
    numbers = random.standard_t(2, rows)
    words = np.char.add("shop ", random.integers(400, size=rows).astype(str)).astype(object)
    cells = {
        "numbers": np.where(numbers > 3, np.nan, numbers),
        "close numbers": 1.7e9 + random.integers(100, size=rows),
        "dates": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.random(rows) * 900, "D"),
        "words": words,
        "mixed": np.where(numbers > 1, words, numbers.round(1)),
    }[kind]
    binner, table = Binner(TASK, 255), rows_of(cells)
    schema = agreed(binner, table, min_count=5)
    if binner.counts_again(schema):
        schema = agreed(binner, table, min_count=5, earlier=schema)
    order = random.permutation(rows)
    few_at_a_time = [binner.encode(table.take(some), schema) for some in np.split(order, 70)]
    expected = np.concatenate(few_at_a_time)
    assert len(np.unique(expected, axis=0)) > 20
    for count in rows, rows // 3:
        found = binner.encode(table.take(order[:count]), schema)
        np.testing.assert_array_equal(found, expected[:count])


def test_a_rows_key_does_not_depend_on_the_rows_beside_it():
    large = 2.0**40 + np.arange(70_000)
    frame = pd.DataFrame({"a": np.where(np.arange(70_000) < 69_000, 0.5, large), "b": large})

    def keys(part):
        return hash_rows({name: cells_of(part[name].to_numpy()) for name in part}, len(part))

    np.testing.assert_array_equal(keys(frame)[60_000:], keys(frame[60_000:]))
    assert len(set(keys(frame)[69_000:])) == 1000
