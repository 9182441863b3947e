"""Whatever period a private run reads, a site answers it like any other."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.node.site import approvals, delivery
from fl_app.node.site.delivery import make_site_model
from fl_app.node.site.ledger import Ledger
from fl_app.node.site.policy import Site
from fl_app.tasks.periods import today

SLOW = pytest.mark.slow
NAMES = "alder", "birch", "cedar"
RUN = "runtime=deployment", "num_nodes=3", "deadline=0.01", "rounds=1"
TABLE = {"label": "fraud", "time": "day", "columns": "amount"}
PAYMENTS = TABLE | {"entity": "card", "amount": "amount", "counterparty": "shop"}
LOG = {"case": "card", "activity": "step", "order": "day"}
JOBS = {
    "table": (["task=fraud"], TABLE),
    "quantity": (["task=fraud"], TABLE | {"label": "amount", "columns": "step"}),
    "payments": (["task=fraud", "share_risk=true"], PAYMENTS | {"label_delay": "2d"}),
    "texts": (["task=spam"], {"label": "fraud", "time": "day", "text": "note"}),
    "next step": (["task=journey"], LOG),
    "remaining time": (["task=journey", "task.predict=remaining_time"], LOG),
}


def rows(first_day, count=900):
    """Generated rows of twenty days, which every task can read."""
    rng = np.random.default_rng(0)
    days = pd.Timestamp(first_day) + pd.to_timedelta(rng.integers(20 * 86_400, size=count), "s")
    amounts = rng.lognormal(3, 1, count).round(2)
    return pd.DataFrame(
        {
            "day": days,
            "card": [f"C{number}" for number in rng.integers(count // 2, size=count)],
            "shop": [f"S{number}" for number in rng.integers(20, size=count)],
            "step": rng.choice(["ask", "check", "pay"], count),
            "note": np.where(amounts > 40, "win a prize now", "see you at home"),
            "amount": amounts,
            "fraud": (amounts > 40).astype(int),
        }
    )


@pytest.fixture
def sites(tmp_path, monkeypatch):
    """Makes the configs of three sites, each with a folder for its exports."""
    monkeypatch.setattr("fl_app.node.handler.print_log", lambda: None)
    monkeypatch.setattr("fl_app.node.site.delivery.make_site_model", lambda *_: None)

    def configs(roles, *exports):
        for name in NAMES:
            for number, frame in enumerate(exports):
                frame.to_csv(tmp_path / f"{name}-{number}.csv", index=False)
        data = {f"data.{role}": value for role, value in roles.items()}
        return [
            {"name": name, "folder": str(tmp_path / name), "share-risk": "shop"}
            | {"data.path": str(tmp_path / f"{name}-*.csv"), **data}
            for name in NAMES
        ]

    return configs


@pytest.mark.slow
@pytest.mark.parametrize("first_rows", [0, pytest.param(1, marks=SLOW)])
@pytest.mark.parametrize("job", [pytest.param(j, marks=() if j == "table" else SLOW) for j in JOBS])
def test_a_site_does_not_show_whether_it_has_a_row_before_the_cutoff(
    sites, federate, recorder, job, first_rows
):
    run, roles = JOBS[job]
    configs = sites(roles, rows("2024-01-01"))
    late = pd.concat([rows("2024-01-01")[:first_rows], rows("2024-03-01")])
    late.to_csv(configs[0]["data.path"].replace("*", "0"), index=False)
    outcome = federate(*RUN, *run, "data.cutoff=2024-01-31", grid=recorder(3, configs))
    assert outcome.result["model_at"] == list(NAMES)
    assert not approvals.waiting(Path(configs[0]["folder"]))


@pytest.mark.slow
def test_a_file_for_each_month_may_lie_outside_the_period(sites, federate, recorder):
    configs = sites(PAYMENTS, rows("2024-01-01"), rows("2024-02-01"))
    configs[0]["max-epsilon"] = 5  # so January is spent after one run
    for cutoff in ("2024-01-31", "2024-02-29"):
        outcome = federate(*RUN, "task=fraud", f"data.cutoff={cutoff}", grid=recorder(3, configs))
        assert outcome.result["model_at"] == list(NAMES)


def test_a_run_cannot_spend_the_months_to_come(sites, federate, recorder):
    configs = sites(TABLE, rows("2024-01-01"))
    with pytest.raises(UserError, match="months that have not begun"):
        federate(*RUN, "task=fraud", f"data.cutoff={today().year + 2}", grid=recorder(3, configs))
    assert not Ledger.load(Site.from_config(configs[0], 0)).runs


@pytest.mark.slow
def test_a_blend_is_not_tested_on_the_paid_months_training_rows(
    sites, federate, recorder, monkeypatch
):
    configs = sites(TABLE, pd.concat([rows(f"2024-0{month}-01") for month in range(1, 7)]))
    configs = [config | {"max-epsilon": 5} for config in configs]  # so the second run has only June
    federate(*RUN, "task=fraud", "data.cutoff=2024-05-31", grid=recorder(3, configs))

    populations = []
    monkeypatch.setattr(delivery, "make_site_model", make_site_model)
    monkeypatch.setattr(delivery, "Party", lambda population, _: populations.append(population))
    federate(*RUN, "task=fraud", "data.cutoff=2024-06-30", grid=recorder(3, configs))
    days = pd.to_datetime(populations[0].times(), unit="D")
    assert days[populations[0].span(Split.TRAIN)].min() < pd.Timestamp("2024-01-02")
    assert days[populations[0].span(Split.VALIDATION)].min() > pd.Timestamp("2024-06-12")


@pytest.mark.slow
def test_a_greeting_tells_only_the_name_of_a_column_that_is_left_out(sites, federate, recorder):
    frame = rows("2024-01-01").sort_values("day")[["day", "amount", "fraud"]]
    frame["turnover"] = frame["amount"].cumsum()
    grid = recorder(3, sites({"label": "fraud", "time": "day"}, frame))
    federate(*RUN, "task=fraud", grid=grid)
    replies = [heard.reply.content for heard in grid.heard if heard.reply.has_content()]
    hello = [reply["hello"]["json"] for reply in replies if "hello" in reply][-1]
    assert '"left_out":["turnover"]' in hello and hello.count("turnover") == 1
