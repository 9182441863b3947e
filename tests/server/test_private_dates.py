"""Times under DP with no dates declared, and `data.cutoff`. All rows are generated."""

import numpy as np
import pandas as pd
import pytest

from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.privacy.accounting import Release, epsilon
from fl_app.tasks.population import load_population

PRIVATE = "dp=record", "rounds=2", "num_clients=3"
START = pd.Timestamp("2024-01-01")


@pytest.fixture
def table(tmp_path):
    """Writes 6,000 rows over so many days, and returns them with the settings that read them."""

    def write(days=300, spell=lambda times: times):
        rng = np.random.default_rng(0)
        times = START + pd.to_timedelta(rng.uniform(0, days, 6000), "D").round("s")
        amounts = rng.lognormal(3, 1, 6000).round(2)
        rows = pd.DataFrame({"time": times, "amount": amounts, "fraud": (amounts > 40).astype(int)})
        rows.assign(time=spell(rows["time"])).to_csv(tmp_path / "rows.csv", index=False)
        return rows, (f"data.path={tmp_path / 'rows.csv'}", "data.label=fraud", "data.time=time")

    return write


def times_by_split(rows, settings, column="time"):
    population = load_population(settings)
    return [rows[column].iloc[population.rows.positions[population.span(s)]] for s in Split]


def seconds_since(start):
    return lambda times: (times - pd.Timestamp(start)).dt.total_seconds().astype(int)


@pytest.mark.parametrize(
    ("days", "spell"),
    [
        (300, lambda times: times),
        (20, lambda times: times),
        (700, lambda times: times.dt.date),
        (300, seconds_since("1970-01-01")),
        (2, seconds_since(START)),
    ],
)
def test_a_private_run_splits_by_time_near_its_shares(federate, table, days, spell):
    rows, read = table(days, spell)
    outcome = federate(*read, *PRIVATE)
    train, validation, test = times_by_split(rows, outcome.settings)
    assert train.max() <= validation.min() and validation.max() <= test.min()
    assert len(test) / len(rows) == pytest.approx(outcome.settings.split.test, abs=0.05)
    assert len(train) / len(rows) == pytest.approx(outcome.settings.split.train, abs=0.05)
    releases = [Release(**release) for release in outcome.result["privacy"]["releases"]]
    assert releases[0] == releases[1]._replace(held_out=False) and releases[1].held_out
    assert epsilon(releases, 1e-5) <= 4


@pytest.mark.parametrize("cutoff", [[], ["data.cutoff=2024-10-26"]])
def test_a_label_delay_leaves_gaps_and_the_latest_rows_out(federate, table, cutoff):
    rows, read = table()
    settings = federate(*read, *PRIVATE, "data.label_delay=20d", *cutoff).settings
    train, validation, test = times_by_split(rows, settings)
    delay = pd.Timedelta(days=20)
    assert train.max() + delay <= validation.min() and validation.max() + delay <= test.min()
    assert abs(rows["time"].max() - delay - test.max()) < pd.Timedelta(days=5)
    assert min(len(validation), len(test)) > 400


def test_a_resumed_run_keeps_its_dates(federate, table, tmp_path):
    first = federate(*table()[1], *PRIVATE, f"output={tmp_path / 'run'}")
    again = federate(f"resume={tmp_path / 'run'}")
    assert again.settings.split.found == first.settings.split.found
    assert again.result["test"] == first.result["test"]


def test_open_cases_are_found_under_dp(federate, claims, tmp_path):
    copies = [claims.assign(case=claims["case"] + f"-{number}") for number in range(5)]
    log = pd.concat(copies).query("time < '2024-07-01'")
    log.to_csv(tmp_path / "log.csv", index=False)
    roles = "data.case=case", "data.activity=activity", "data.order=time"
    outcome = federate(f"data.path={tmp_path / 'log.csv'}", *roles, *PRIVATE[:2])
    rows = load_population(outcome.settings).rows
    ends = log["activity"].iloc[rows.positions[np.asarray(rows.labels) == "<end>"]]
    lasts = log.groupby("case")["activity"].last()
    assert (ends != "close").sum() < 0.2 * (lasts != "close").sum()
    assert (ends == "close").sum() > 0.85 * (lasts == "close").sum()


@pytest.mark.parametrize("dp", ["dp=none", "dp=record"])
def test_a_run_reads_up_to_the_end_of_its_cutoff_day(table, dp):
    rows, read = table()
    found = pd.concat(times_by_split(rows, compose([*read, dp, "data.cutoff=2024-03-31"])))
    assert sorted(found.index) == list(rows.index[rows["time"] < "2024-04-01"])


def test_a_cutoff_needs_dates_and_rows(table):
    _, read = table()
    with pytest.raises(UserError, match=r"data\.cutoff needs dates"):
        load_population(compose([*read[:2], "data.cutoff=2024-03-31"]))
    with pytest.raises(UserError, match="has no row up to 2023-12-31"):
        load_population(compose([*read, "data.cutoff=2023-12-31"]))


def test_a_private_run_starts_from_a_private_one_but_not_from_an_exact_one(cli):
    cli("train", "dp=record", "rounds=2", "data.size=3000", "output=private")
    cli("train", "dp=record", "rounds=2", "data.size=3000", "init=private", "output=next")
    cli("train", "rounds=2", "data.size=3000", "output=exact")
    assert "dp does not cover" in cli("train", "dp=record", "init=exact", fails=True)
