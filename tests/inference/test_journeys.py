"""What `predict` says about journeys, with and without earlier events."""

import numpy as np
import pandas as pd
import pytest

import fl_app
from fl_app.errors import UserError
from fl_app.jobs.journeys.case_history import CaseHistory


@pytest.fixture(scope="module")
def next_run(train_claims):
    return train_claims("data.attributes=clerk")


@pytest.fixture(scope="module")
def model(next_run):
    return fl_app.load(next_run)


@pytest.fixture(scope="module")
def running(claims):
    """Thirty cases up to their last check, in no order."""
    some = claims[claims["case"].isin([f"c{number}" for number in range(30)])]
    return some[some["activity"].isin(["file", "check"])].sample(frac=1, random_state=0)


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found, expected, atol=1e-5)


def test_latest_gives_each_cases_last_row(model, running):
    latest = model.predict(running, latest=True)
    lasts = running.index[running.index.isin(running.groupby("case")["time"].idxmax())]
    assert latest["case"].tolist() == running.loc[lasts, "case"].tolist()
    assert_same(latest.drop(columns="case"), model.predict(running).loc[lasts])


def test_top_lists_the_likeliest_steps(model, running):
    chances = model.predict(running).filter(like="p_")
    top = model.predict(running, top=2)
    assert list(top) == ["prediction", "top_1", "p_top_1", "top_2", "p_top_2"]
    assert top["top_1"].equals(top["prediction"])
    assert np.allclose(top[["p_top_2", "p_top_1"]], np.sort(chances)[:, -2:])


def test_a_path_runs_to_the_end_that_the_clerk_makes_likely(model, running):
    checks = running[running["activity"] == "check"]
    paths = model.predict(running, steps=10).loc[checks.index]
    assert (paths["path"].str.split(" > ").str[0] == paths["prediction"]).all()
    for clerk, decision in ("ann", "pay"), ("bo", "refuse"):
        own = paths["path"][checks["clerk"] == clerk]
        assert own.str.fullmatch(f"(check > ){{0,2}}{decision} > close > <end>").all()
    assert model.predict(running, steps=2)["path"].str.count(" > ").eq(1).all()


def test_the_command_agrees_with_the_api(cli, next_run, model, running):
    first = running["activity"] == "file"
    running[first].to_parquet("earlier.parquet")
    running[~first].to_csv("new.csv", index=False)
    files = f"run={next_run.folder}", "input=new.csv", "history=earlier.parquet", "output=out.csv"
    for _ in range(2):  # the second replaces the first
        cli("predict", *files, "latest=true", "steps=3", "top=1")
    expected = model.predict(running, latest=True, steps=3, top=1).reset_index(drop=True)
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), expected, atol=1e-5, check_dtype=False)


def test_last_events_alone_are_not_taken_for_drift(model, claims, caplog):
    model.predict(claims, latest=True)
    assert "Drift" not in caplog.text


def test_an_event_in_both_history_and_input_counts_once(model, running):
    checks = running[running["activity"] == "check"]
    assert_same(model.predict(checks, history=running), model.predict(running).loc[checks.index])


@pytest.mark.parametrize("damage", [{"time": "soon"}, {"activity": None}])
def test_an_unusable_event_gives_the_rest_of_its_case_a_note(model, claims, damage):
    first, *later = claims[claims["case"] == "c1"].to_dict("records")
    other = claims[claims["case"] == "c2"].iloc[0].to_dict()
    together = model.predict([first | damage, *later, other])[1:]
    apart = model.predict([*later, other], history=[first | damage])
    for scored in together, apart, model.live([first | damage]).predict([*later, other]):
        assert scored["problem"].notna().tolist() == [True] * len(later) + [False]


def test_a_case_keeps_its_history_when_its_id_loses_its_zeros(model, claims):
    events = claims[claims["case"] == "c1"].assign(case="0001")
    earlier, last = events[:-2], events[-2:].assign(case=1)
    expected = model.predict(events)[-2:]
    assert_same(model.predict(last, history=earlier), expected)
    assert_same(model.live(earlier).predict(last), expected)
    # Where the history has both spellings, they are two cases.
    both = pd.concat([earlier, earlier[:1].assign(case="1")])
    assert_same(model.predict(last, history=both), model.predict(last, history=both[-1:]))


@pytest.mark.slow
def test_events_scored_one_by_one_get_what_the_whole_log_gives(model, claims):
    short = claims[claims["case"].isin(["c1", "c2"])]
    long = pd.DataFrame({"case": "long", "activity": "check", "clerk": None}, index=range(300))
    long["time"] = pd.date_range("2025-02-01", periods=300, freq="7h")
    long.loc[5, "clerk"] = "bo"
    long.loc[::3, "activity"] = "file"
    log = pd.concat([short, long], ignore_index=True)
    live = model.live(log[:2])
    rows = log[2:].astype({"time": "str"}).to_dict("records")
    one_by_one = pd.concat([live.predict(row) for row in rows]).set_axis(log.index[2:])
    assert_same(one_by_one, model.predict(log)[2:])
    assert live.history.database.execute("SELECT count(*) FROM events").fetchone() < (210,)


def test_the_cases_silent_longest_are_forgotten(model, claims, caplog):
    history = CaseHistory(model.scorer(), silence=50)
    history.load(claims[:400], "history")
    (kept,) = history.database.execute("SELECT count(*) FROM events").fetchone()
    assert kept == claims["case"][:400].isin(claims["case"][350:400]).sum()
    assert "forgotten" in caplog.text


def test_an_event_that_is_sent_again_scores_the_same_and_counts_once(model, claims):
    events = claims[claims["case"] == "c1"]
    rows = events.astype({"time": "str"}).to_dict("records")
    expected = model.predict(events).reset_index(drop=True)
    live = model.live(events[:1])
    for place in [0, 1, 1, 0, 2, 1, *range(2, len(rows))]:
        assert_same(live.predict(rows[place]).set_axis([place]), expected.loc[[place]])


def test_a_time_comes_in_days_with_an_interval(cli, train_claims, claims):
    run = train_claims("task.predict=remaining_time", "data.attributes=clerk")
    claims.to_csv("log.csv", index=False)
    cli("predict", f"run={run.folder}", "input=log.csv", "output=out.csv")
    found = pd.read_csv("out.csv")
    assert list(found) == ["prediction", "low", "high"]
    assert (found["low"] <= found["prediction"]).all()
    assert (found["prediction"] <= found["high"]).all()
    medians = found["prediction"][claims["activity"] == "check"].groupby(claims["clerk"]).median()
    assert medians.to_dict() == pytest.approx({"ann": 2.4, "bo": 10.2}, rel=0.15)
    with pytest.raises(UserError, match="need a model of the next step"):
        fl_app.load(run).predict(claims, steps=3)


def test_an_outcome_that_has_occurred_is_certain(train_claims, claims):
    run = train_claims("task.outcome=pay", "task.ends=refuse,close", "rounds=2")
    chances = fl_app.load(run).predict(claims)["p_yes"]
    decided = claims["activity"].isin(["pay", "refuse", "close"])
    assert (chances[decided] == (claims["result"][decided] == "paid")).all()
    assert chances[~decided].between(0.01, 0.99).all()


@pytest.mark.parametrize("option", [{"steps": 0}, {"top": "many"}, {"latest": "perhaps"}])
def test_a_wrong_option_is_named(model, running, option):
    with pytest.raises(UserError, match=next(iter(option))):
        model.predict(running, **option)


def test_a_model_of_times_knows_activities_that_lost_their_zeros(claims, train_claims):
    codes = {"file": "010", "check": "020", "pay": "030", "refuse": "040", "close": "100"}
    log = claims.assign(activity=claims["activity"].map(codes))
    model = fl_app.load(train_claims("task.predict=remaining_time", "rounds=3", log=log))
    as_numbers = log.assign(activity=log["activity"].astype(int))
    assert model.predict(as_numbers)["prediction"].equals(model.predict(log)["prediction"])


@pytest.mark.parametrize("fault", [{"time": "soon"}, {"activity": "#REF!"}])
def test_latest_loses_no_case_that_cannot_be_read(model, running, fault):
    lost = running["case"] == "c3"
    events = pd.concat([running[~lost], running[lost].assign(**fault)])
    latest = model.predict(events, latest=True)
    assert len(latest) == 30
    assert latest["case"][latest["problem"].notna()].tolist() == ["c3"]


def test_unix_times_score_as_their_dates_do(model, running):
    times = pd.to_datetime(running["time"]).dt.as_unit("ms")
    unix = running.assign(time=times.astype("int64"))
    assert_same(model.predict(unix), model.predict(running.assign(time=times)))
