"""What a model sees of an event log."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fl_app
from fl_app.errors import UserError

ACTIVITIES = ["file", "check", "pay", "refuse", "close", "unheard of"]
START = pd.Timestamp("2024-03-01")
events = st.tuples(
    st.sampled_from("abc"),
    st.sampled_from(ACTIVITIES),
    st.integers(0, 40).map(lambda hours: START + pd.Timedelta(hours=7 * hours)),
    st.sampled_from(["ann", "bo", None]),
    st.sampled_from(["paid", "refused", None]),
)


class Recurrent(nn.Module):
    def __init__(self, features, classes, hidden):
        super().__init__()
        self.gru = nn.GRU(features, hidden, batch_first=True)
        self.output = nn.Linear(hidden, classes)

    def forward(self, events):
        return self.output(self.gru(events)[0][:, -1])


def features(model, log):
    """The model's input for each row of the log, in the log's order."""
    rows = model.task.rows(log, model.spec.roles, "log")
    rows = rows.take(np.argsort(rows.positions))
    return model.encoder.encode(rows, model.spec.agreed)[np.arange(len(rows))]


@pytest.fixture(scope="module")
def trained(train_claims):
    def train(*overrides):
        run = train_claims("data.attributes=clerk", "rounds=1", *overrides)
        return fl_app.load(run, trust=(f"{__name__}.Recurrent",)).model

    own = f"model._target_={__name__}.Recurrent", "clients_per_round=2"
    return {
        "next": train(),
        "basic": train("task.inputs=basic"),
        "sequence": train("task.inputs=sequence", *own),
        "trees": train("model=trees"),
        "label": train("data.label=result"),
        "activity": train("task.outcome=pay"),
        "time_to_next": train("task.predict=time_to_next"),
        "remaining_time": train("task.predict=remaining_time"),
    }


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.lists(events, min_size=2, max_size=25), st.data())
def test_no_feature_uses_a_later_event(trained, claims, drawn, data):
    log = pd.DataFrame(drawn, columns=claims.columns).sort_values("time", ignore_index=True)
    known = data.draw(st.integers(1, len(log) - 1))
    for model in trained.values():
        np.testing.assert_array_equal(features(model, log[:known]), features(model, log)[:known])


def test_the_features_are_what_their_names_say(trained):
    times = START + pd.to_timedelta([0, 2, 50, 51], "h")
    log = pd.DataFrame({"case": 1, "activity": ["file", "check", "check", "pay"], "time": times})
    log["clerk"] = [None, "bo", None, None]
    model = trained["next"]
    table = pd.DataFrame(features(model, log), columns=model.encoder.sources(model.spec.agreed))

    assert sorted(np.expm1(table["activities so far"].iloc[3]).round(4)) == [0, 0, 1, 1, 2]
    assert table["hour"].to_numpy().argmax(axis=1).tolist() == times.hour.tolist()
    assert np.diff(table["weekday"].to_numpy().argmax(axis=1)).tolist() == [0, 2, 0]
    gaps = table["time since the last event"].to_numpy()
    assert not gaps[0].any()
    assert 2 ** (8 * (gaps[1:, 0] + 1.5)) - 1 == pytest.approx([7200, 172_800, 3600], rel=1e-4)
    assert len(table["clerk"][1:].drop_duplicates()) == 1
    assert not table["clerk"].iloc[0].equals(table["clerk"].iloc[1])


def test_the_trees_bins_are_what_their_names_say(trained):
    times = START + pd.to_timedelta([0, 2, 50, 50], "h")
    log = pd.DataFrame({"case": 1, "activity": ["file", "check", "check", "pay"], "time": times})
    log["clerk"] = [None, "bo", None, "ann"]
    model = trained["trees"]
    table = pd.DataFrame(features(model, log), columns=model.encoder.sources(model.spec.agreed))

    file, check, again, pay = table["activity"]
    assert len({0, file, check, pay}) == 4 and again == check
    assert table["activity 2 back"].tolist() == [0, 0, file, check]
    assert table["events so far"].tolist() == [1, 2, 3, 4]
    assert sorted(table["activities so far"].iloc[3] - 1) == [0, 0, 1, 1, 2]
    assert (table["hour"] - 1).tolist() == times.hour.tolist()
    assert np.diff(table["weekday"]).tolist() == [0, 2, 0]
    first, hours, days, at_once = table["time since the last event"]
    assert first == 0 < at_once < hours < days
    assert table["clerk"][0] != table["clerk"][1] == table["clerk"][2] != table["clerk"][3]


def test_trees_tell_apart_more_activities_than_a_feature_has_bins(train_claims):
    first = np.arange(6000) % 300
    steps = np.column_stack(
        [first.astype(str), np.where(first % 2, "pay", "refuse"), ["end"] * 6000]
    )
    log = pd.DataFrame({"case": np.arange(18_000) // 3, "activity": steps.ravel()})
    log["time"] = range(len(log))
    run = train_claims("model=trees", "task.outcome=pay", "task.inputs=basic", log=log)
    assert run.result["test"]["auc"] > 0.99


def test_the_trees_of_dp_refuse_an_event_log(train_claims):
    with pytest.raises(UserError, match="do not read event logs"):
        train_claims("model=trees", "dp=record", "dp.epsilon=4")


def test_a_sequence_holds_the_latest_events_oldest_first(trained, claims):
    log = claims[claims["case"] == claims["case"].value_counts().index[0]].reset_index(drop=True)
    sequences = features(trained["sequence"], log)
    assert sequences.shape[:2] == (6, 4)
    assert not sequences[0, :3].any()
    np.testing.assert_array_equal(sequences[5], sequences[2:6, -1])


@pytest.mark.parametrize("unit", ["s", "ms"])
def test_unix_times_are_times(trained, claims, unit):
    log = claims[:40]
    numbers = log.assign(time=log["time"].dt.as_unit(unit).astype("int64"))
    model = trained["next"]
    rows = model.task.rows(numbers, model.spec.roles.but(contracts=()), "log")
    expected = model.task.rows(log, model.spec.roles, "log")
    np.testing.assert_allclose(rows["CLOCK"], expected["CLOCK"], rtol=1e-14)


@pytest.mark.slow
def test_hundreds_of_sparse_columns_do_little_harm(train_claims, claims):
    flags = pd.DataFrame(np.random.default_rng(0).random((len(claims), 200)) < 0.02)
    wide = claims.join(flags.astype(int).add_prefix("x"))
    attributes = "data.attributes=" + ",".join(["clerk", *wide.columns[5:]])
    plain = train_claims("data.attributes=clerk").result["test"]["accuracy"]
    assert train_claims(attributes, log=wide).result["test"]["accuracy"] > plain - 0.04


def test_a_catalogue_of_thousands_shares_a_class(train_claims):
    rng = np.random.default_rng(0)
    products = np.where(rng.random(8000) < 0.7, rng.integers(20, size=8000), np.arange(8000))
    log = pd.DataFrame({"case": np.arange(8000) // 4, "activity": products, "time": range(8000)})
    run = train_claims("task.max_activities=20", "rounds=2", log=log)
    assert set(run.result["classes"]) == {*map(str, range(20)), "<end>", "<other>"}
    rare, unseen = (log[:1].assign(activity=name) for name in (products.max(), "new"))
    pd.testing.assert_frame_equal(fl_app.load(run).predict(rare), fl_app.load(run).predict(unseen))
