"""A budget for each month, at three kits whose generated export keeps growing."""

import json
import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from fl_app.config.compose import compose
from fl_app.deployment import kits
from fl_app.errors import UserError
from fl_app.node.site import admission, approvals
from fl_app.node.site.ledger import Ledger
from fl_app.node.site.policy import Site
from fl_app.tasks.periods import today

NAMES = "alder", "birch", "cedar"
RUN = "task=fraud", "runtime=deployment", "num_nodes=3", "deadline=0.01"
MONTHS = pd.period_range("2023-01", periods=24, freq="M")


@pytest.fixture
def sites(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("fl_app.node.handler.print_log", lambda: None)
    monkeypatch.setattr("fl_app.node.site.delivery.make_site_model", lambda *_: None)
    roles = "task=fraud", "data.label=fraud", "data.time=day"
    cli("provision", "server=localhost", f"sites={','.join(NAMES)}", *roles)
    files = [{"data.path": str(tmp_path / f"{name}.csv")} for name in NAMES]
    kit_configs = [kits.node_config(tmp_path / "kits" / name) for name in NAMES]
    return [config | file for config, file in zip(kit_configs, files, strict=True)]


@pytest.fixture
def read(monkeypatch):
    """The first and the last day that the first site has read, by run."""
    found, admit = {}, admission.admitted_shard

    def admitted_shard(site, plan, *others):
        shard = admit(site, plan, *others)
        if site.name == NAMES[0]:
            days = pd.to_datetime(shard.population.dataset.times, unit="D")
            found[plan.run] = days.min().to_period("M"), days.max().to_period("M")
        return shard

    monkeypatch.setattr(admission, "admitted_shard", admitted_shard)
    return found


def export(sites, month):
    """Add 300 rows of this month to each site's file."""
    for number, site in enumerate(sites):
        rng, file = np.random.default_rng([number, month.ordinal]), Path(site["data.path"])
        amounts = rng.lognormal(3, 1, 300).round(2)
        days = month.start_time + pd.to_timedelta(rng.integers(month.days_in_month, size=300), "D")
        rows = pd.DataFrame({"day": days, "amount": amounts, "fraud": (amounts > 40).astype(int)})
        rows.to_csv(file, mode="a", header=not file.exists(), index=False)


def cutoff(month):
    return f"data.cutoff={month.end_time.date()}"


def gaussian_epsilon(runs, delta=1e-5):
    """From Theorem 8 of Balle and Wang (ICML 2018), for runs without sampling."""
    squared = 0.0
    for run in runs:
        by_side = {False: 0.0, True: 0.0}
        for multiplier, rate, times, held_out, threshold_delta in run["releases"]:
            assert rate == 1 and not threshold_delta
            by_side[held_out] += times / multiplier**2
        squared += max(by_side.values())
    mu = squared**0.5

    def excess(epsilon):
        rare = np.exp(epsilon + norm.logcdf(-epsilon / mu - mu / 2))
        return norm.cdf(-epsilon / mu + mu / 2) - rare - delta

    return brentq(excess, 0, 200)


@pytest.mark.slow
def test_three_kits_train_for_24_months_on_one_approval(
    sites, federate, recorder, by_hand, read, cli
):
    def train(month):
        return federate(*RUN, cutoff(month), grid=recorder(3, sites)).result

    for month in MONTHS:
        export(sites, month)
        if month == MONTHS[0]:
            with pytest.raises(UserError, match="waits for its owner"):
                train(month)
            assert 'Each calendar month of "day"' in " ".join(by_hand(sites)[0].guarantee)
        assert train(month)["model_at"] == list(NAMES)
    assert all(len(approvals.history(Path(site["folder"]))) == 1 for site in sites)
    assert list(read.values())[-1] == (MONTHS[-13], MONTHS[-1])

    for _ in range(12):
        train(MONTHS[-1])
    with pytest.raises(UserError, match="last month past max-epsilon=20"):
        train(MONTHS[-1])
    # By the rows that were really read, and not by the ledger's own months.
    runs = json.loads(Path(sites[0]["folder"], "ledger.json").read_text())["runs"]
    spent = [
        gaussian_epsilon(runs[run] for run, (first, last) in read.items() if first <= month <= last)
        for month in MONTHS
    ]
    assert min(spent) > 18 and max(spent) <= 20
    assert "13 default runs left for this month's rows" in cli("status", sites[0]["folder"])


@pytest.mark.slow
def test_a_spent_month_drops_out_and_a_new_one_has_its_own_budget(sites, federate, recorder, read):
    def train(month):
        federate(*RUN, "rounds=2", cutoff(month), grid=recorder(3, sites))

    sites[0]["max-epsilon"] = 5
    for month in MONTHS[:3]:
        export(sites, month)
    train(MONTHS[1])
    with pytest.raises(UserError, match=r"alder refuses: .* last month past max-epsilon=5"):
        train(MONTHS[1])
    train(MONTHS[2])
    assert list(read.values()) == [(MONTHS[0], MONTHS[1]), (MONTHS[2], MONTHS[2])]


def test_an_older_ledger_counts_against_every_month_up_to_its_upgrade(sites):
    folder = Path(sites[0]["folder"])
    shutil.copy(Path(__file__).parent / "format_2" / "alder" / "ledger.json", folder)
    site, dp = Site.from_config(sites[0], 0), compose(RUN).dp
    ledger = Ledger.load(site)
    next_year = date(today().year + 1, 1, 1)
    days = date(1999, 1, 1), today(), next_year
    assert [ledger.runs_left(site, dp, "day", day) for day in days] == [12, 12, 13]
    assert ledger.runs_left(site, dp, None, next_year) == 12


def test_runs_that_an_older_ledger_of_format_2_lacks_are_counted(tmp_path):
    shutil.copytree(Path(__file__).parent / "format_2_kits" / "alder", tmp_path / "kit")
    site = Site.from_config(kits.node_config(tmp_path / "kit") | {"data.path": "rows.csv"}, 0)
    spent = Ledger.load(site).total(site)
    (site.folder / "ledger.json").write_text('{"format": 2, "runs": {}}')
    assert 4 < spent <= Ledger.load(site).total(site) < 7
