"""What is learnt from each event: open cases, outcomes and durations."""

import logging

import numpy as np
import pandas as pd
import pytest

from fl_app.config.compose import compose
from fl_app.errors import UserError
from fl_app.jobs.journeys import durations
from fl_app.tasks.population import load_population

CUT = pd.Timestamp("2024-07-01")
DP = "dp=record", "dp.epsilon=1"


@pytest.fixture
def read(tmp_path, caplog):
    """The rows of a log that are learnt from, with their label in the column `y`."""
    caplog.set_level(logging.INFO, "fl_app")

    def run(log, *overrides):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.parquet"
        log.to_parquet(file)
        roles = "data.case=case", "data.activity=activity", "data.order=time"
        rows = load_population(compose([f"data.path={file}", *roles, *overrides])).dataset.rows
        learnt = log.iloc[rows.positions].assign(y=list(rows.labels))
        return learnt.assign(days=rows["DURATION"]) if "DURATION" in rows.inputs else learnt

    return run


@pytest.fixture
def cut(claims):
    return claims[claims["time"] < CUT]


@pytest.mark.parametrize("setting", [(), ("task.ends=close",), ("task.ends=close", *DP)])
def test_only_the_finished_cases_of_a_cut_log_teach_an_end(read, cut, caplog, setting):
    rows = read(cut, *setting)
    ends = rows[rows["y"] == "<end>"]
    assert sorted(ends.index) == list(cut.index[cut["activity"] == "close"])
    cases = cut["case"].nunique()
    assert len(rows) == len(cut) - (cases - len(ends)) < len(cut)
    assert f"{cases - len(ends)} of {cases} cases" in caplog.text


def test_a_whole_log_has_no_open_case(read, claims):
    assert len(read(claims)) == len(claims)


def test_a_cutoff_date_keeps_recent_cases_open(read, cut):
    rows = read(cut, "data.cutoff=2024-07-01", "task.idle_days=14", *DP)
    lasts = cut.groupby("case")["time"].max()
    ended = lasts.index[lasts <= CUT - pd.Timedelta(days=14)]
    assert set(rows["case"][rows["y"] == "<end>"]) == set(ended)


@pytest.mark.parametrize("setting", [(), ("task.find_open=true",), ("data.cutoff=2024-07-01",)])
def test_under_dp_no_case_depends_on_another(read, cut, claims, setting):
    later = claims[claims["time"] > "2024-09"].assign(case=lambda log: "other " + log["case"])
    together = read(pd.concat([cut, later]), *DP, *setting)
    pd.testing.assert_frame_equal(
        together[together.index.isin(cut.index)], read(cut, *DP, *setting)
    )


@pytest.mark.parametrize("question", ["task.outcome=pay", "data.label=result"])
def test_an_outcome_is_learnt_only_before_it_shows(read, cut, question):
    rows = read(cut, question, "task.ends=pay,refuse")
    decided = cut["case"][cut["activity"].isin(["pay", "refuse"])]
    expected = cut[cut["case"].isin(decided) & cut["activity"].isin(["file", "check"])]
    assert sorted(rows.index) == list(expected.index)
    assert (rows["y"].isin(["yes", "paid"]) == (rows["result"] == "paid")).all()


def test_a_label_that_is_filled_in_along_the_way_reveals_itself(read, claims):
    early = claims["activity"].isin(["file", "check"])
    for unknown in None, "pending":
        rows = read(
            claims.assign(result=claims["result"].mask(early, unknown)), "data.label=result"
        )
        assert sorted(rows.index) == list(claims.index[early])
        assert (rows["y"] == claims["result"][rows.index]).all()


def test_an_event_in_the_same_instant_as_the_outcome_is_not_scored(read, claims):
    letters = claims[claims["activity"] == "pay"].assign(activity="letter")
    log = pd.concat([letters, claims], ignore_index=True).sort_values("time", kind="stable")
    assert "letter" not in set(read(log, "task.outcome=pay")["activity"])


def test_durations_are_those_of_the_log(read, cut):
    times, day = cut.groupby("case")["time"], pd.Timedelta(days=1)
    closed = cut["case"].isin(cut["case"][cut["activity"] == "close"])
    expected = {
        "time_to_next": ((times.shift(-1) - cut["time"]) / day).dropna(),
        "remaining_time": ((times.transform("max") - cut["time"]) / day)[closed],
    }
    for question, days in expected.items():
        found = read(cut, f"task.predict={question}")["days"].sort_index()
        pd.testing.assert_series_equal(found, days, check_names=False, atol=1e-9)


def test_the_classes_shares_give_back_the_quantiles():
    days = np.append(np.zeros(500), np.random.default_rng(0).lognormal(0, 2, 20_000))
    counts = np.bincount(durations.cells_of(days), minlength=durations.CELLS)
    classes = durations.class_names(counts)
    shares = np.bincount(durations.class_of(days, classes), minlength=len(classes)) / len(days)
    assert shares.max() < 0.045
    found = durations.Estimator(classes, counts).estimate(np.log(shares[None] + 1e-12))
    expected = np.quantile(days, [0.5, 0.1, 0.9])
    assert np.concatenate(list(found.values())) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ("task.predict=outcome", "data.label or an activity in task.outcome"),
        ("task.predict=remaining_time task.outcome=pay", "does not go with"),
        ("task.predict=time_to_next data.order=step", "needs the events' times"),
        ("data.label=result data.attributes=result", "leave it out of data.attributes"),
        ("data.cutoff=yesterday", "is no date"),
        ("task.inputs=sequence", "model._target_"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused(read, claims, settings, remedy):
    with pytest.raises(UserError, match=remedy):
        read(claims.assign(step=range(len(claims))), *settings.split())


def test_a_mistyped_activity_is_pointed_out(read, claims, caplog):
    with pytest.raises(UserError, match='Every case has the outcome "no"'):
        read(claims, "task.outcome=payy")
    assert 'no activity "payy"' in caplog.text


@pytest.mark.parametrize("column", ["variant", "events", "ended", "last"])
def test_a_column_that_tells_the_future_is_pointed_out(read, claims, caplog, column):
    cases = claims.groupby("case")
    log = claims.assign(
        variant=cases["activity"].transform("".join),
        events=cases["time"].transform("size"),
        ended=cases["time"].transform("max"),
    )
    log = log[log["activity"] != "close"].assign(last=claims["result"]) if column == "last" else log
    read(log, f"data.attributes=clerk,{column}")
    assert f'"{column}" gives away' in caplog.text
    assert '"clerk" gives away' not in caplog.text


def test_useful_and_safe_columns_are_suggested(read, claims, caplog):
    noise = np.random.default_rng(0).integers(5, size=len(claims))
    cases = claims.groupby("case")["activity"]
    read(claims.assign(noise=noise, variant=cases.transform("".join), following=cases.shift(-1)))
    assert "try data.attributes=clerk\n" in caplog.text
    assert "variant" not in caplog.text


def test_activities_that_settle_the_outcome_are_pointed_out(read, claims, caplog):
    read(claims, "task.outcome=pay")
    assert 'always the same after "refuse";' in caplog.text
