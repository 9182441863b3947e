"""Times in two columns, as digits and in a unit of their own. All data is generated."""

from datetime import date, datetime, time

import numpy as np
import pandas as pd
import pytest

import fl_app
from fl_app.config.data import Data
from fl_app.data.contracts import settle
from fl_app.data.times import joined_times, stamp_days
from fl_app.data.typed import read_column
from fl_app.errors import UserError
from fl_app.inference.endpoint.description import input_columns

ROLES = "task=fraud", "data.label=fraud", "data.entity=card", "data.amount=amount", "rounds=3"


@pytest.fixture(scope="module")
def payments():
    random = np.random.default_rng(0)
    hours = np.sort(random.choice(1500, 600, replace=False))
    table = pd.DataFrame(
        {
            "time": pd.Timestamp("2024-03-01") + pd.to_timedelta(hours, "h"),
            "card": [f"K{number}" for number in random.integers(0, 30, 600)],
            "amount": random.uniform(1, 99, 600).round(2),
        }
    )
    gaps = table.groupby("card")["time"].diff()
    return table.assign(fraud=(gaps < pd.Timedelta("20h")).astype(int))


def trained(folder, table, *settings):
    return fl_app.load(fl_app.train(*settings, f"output={folder}", data=table).folder)


def in_two_columns(table):
    times = table["time"].dt
    return table.assign(time=times.strftime("%Y-%m-%d"), clock=times.strftime("%H:%M:%S"))


@pytest.mark.parametrize(
    ("respell", "role"),
    [
        (in_two_columns, "time,clock"),
        (lambda table: table.assign(time=table["time"].dt.strftime("%Y%m%d%H%M%S")), "time"),
        (lambda t: t.assign(time=t["time"].dt.strftime("%Y%m%d%H%M").astype(int)), "time"),
    ],
)
def test_other_spellings_of_the_time_give_the_same_model(tmp_path, payments, respell, role):
    plain = trained(tmp_path / "a", payments, *ROLES, "data.time=time").predict(payments)
    table = respell(payments)
    model = trained(tmp_path / "b", table, *ROLES, f"data.time={role}")
    assert plain["p_1"].nunique() > 1
    assert model.predict(table).equals(plain)
    last = model.predict(table.iloc[-1].to_dict(), history=table[:-1])
    assert last["p_1"][0] == plain["p_1"].iloc[-1]


def test_hours_since_a_start_need_their_unit(tmp_path, payments):
    hours = (payments["time"] - payments["time"][0]) // pd.Timedelta("1h")
    table, roles = payments.assign(time=hours), (*ROLES, "data.time=time")
    with pytest.raises(UserError, match=r"data\.time_unit=1h"):
        trained(tmp_path / "a", table, *roles)
    in_hours = trained(tmp_path / "b", table, *roles, "data.time_unit=1h").predict(table)
    table = table.assign(time=3600 * hours)
    assert in_hours["p_1"].nunique() > 1
    assert in_hours.equals(trained(tmp_path / "c", table, *roles).predict(table))


def test_a_request_has_the_date_and_the_clock(tmp_path, payments):
    model = trained(tmp_path / "a", in_two_columns(payments), *ROLES, "data.time=time,clock")
    assert input_columns(model.scorer()).keys() == {"time", "clock", "card", "amount"}


def test_a_clock_beside_a_date_is_pointed_out(cli, tmp_path, payments):
    in_two_columns(payments).to_csv(tmp_path / "a.csv", index=False)
    run = "data.path=a.csv", "data.label=fraud"
    for command in (("inspect", *run), ("train", *run, "data.time=time", "rounds=1")):
        assert "data.time=time,clock" in cli(*command)


def test_a_logs_order_may_be_in_two_columns(train_claims, claims):
    table = in_two_columns(claims)
    plain = fl_app.load(train_claims("rounds=2").folder).predict(claims[:90])
    model = fl_app.load(train_claims("rounds=2", "data.order=time,clock", log=table).folder)
    assert model.predict(table[:90]).equals(plain)


def test_dates_and_clocks_as_programs_save_them():
    days = [datetime(2024, 3, 1), "2024-03-01 00:00:00", 20240301, date(2024, 3, 1), "2024-03-01"]
    clocks = [time(4, 52, 40), pd.Timedelta("4:52:40"), "045240", 45240, "4:52:40 AM"]
    joined = pd.Series(joined_times([*days, days[0], days[0]], [*clocks, 452, None]), name="t")
    cells = read_column(joined, *settle(joined.to_frame(), ["t"], Data(raw=False)))
    expected = pd.Timestamp("2024-03-01 04:52:40").timestamp() / 86_400
    assert cells["value"][:5] == pytest.approx([expected] * 5, abs=1e-9)
    assert cells["kind"].tolist() == [2] * 5 + [3, 0]


def test_only_possible_times_are_stamps():
    impossible = [20230229000000, 20241301000000, 20240300000000, 20240301240000, 1.7e12, np.nan]
    assert np.isnan(stamp_days(np.array(impossible))).all()
    expected = pd.Timestamp("2024-02-29 23:59:59").timestamp() / 86_400
    assert stamp_days(np.array([20240229235959.0])) == pytest.approx([expected], abs=1e-9)


@pytest.mark.parametrize(
    ("first", "last"), [(-92, -18), (-75, -65), (-50, -20), (-3, 0), (-25, 15), (0, 25)]
)
@pytest.mark.parametrize("trained_on", ["%d-%b-%y", "%Y-%m-%d"])
def test_two_digit_years_lie_among_the_others(first, last, trained_on):
    years = date.today().year + np.arange(first, last + 1)
    dates = pd.Series([pd.Timestamp(year, 3, 15) for year in years], name="d")
    (contract,) = settle(dates.dt.strftime(trained_on).to_frame(), ["d"], Data(raw=False))
    days = read_column(dates.dt.strftime("%d-%b-%y"), contract)["value"]
    assert pd.to_datetime(days, unit="D").year.tolist() == years.tolist()
