"""What a server can learn under DP from whether a site refuses or fails."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fl_app.errors import UserError
from fl_app.node.site import approvals
from fl_app.protocol.messages import Ask

RUN = "task=fraud", "runtime=deployment", "num_nodes=3", "model=mlp", "rounds=1"
RUN += ("dp.sample_rate=0.5",)


@pytest.fixture
def train(federate, recorder, banks):
    def run(*overrides):
        grid = recorder(3, banks)
        federate(*RUN, *overrides, grid=grid)
        return grid

    return run


def change_amounts(bank, folder, change):
    rows = pd.read_csv(bank["data.path"])
    bank["data.path"] = str(folder / "changed.csv")
    rows.assign(amount=change(rows["amount"])).to_csv(bank["data.path"], index=False)


def approve(bank):
    folder = Path(bank["folder"])
    approvals.approve(folder, approvals.waiting(folder).id)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "how"),
    [
        (lambda amount: amount * 100, "holds far larger numbers"),
        (lambda amount: amount / 100, "holds far smaller numbers"),
        (lambda amount: np.where(amount > 30, "high", "low"), "holds text"),
    ],
)
def test_a_gross_mismatch_is_named_before_any_budget_is_spent(train, banks, tmp_path, change, how):
    change_amounts(banks[1], tmp_path, change)
    with pytest.raises(UserError, match=f'"amount" of birch {how}'):
        train("data.classes=0,1")
    assert not list(Path(banks[1]["folder"]).glob("runs/*"))
    banks[1]["data.accept"] = "amount"
    train()


@pytest.mark.slow
def test_richer_customers_and_a_code_of_the_site_s_own_are_no_mismatch(train, banks, tmp_path):
    for change in (lambda amount: amount * 5, lambda amount: 10**6):
        change_amounts(banks[1], tmp_path, change)
        assert train().heard[-1].ask == Ask.DELIVER


def test_values_that_the_noise_hides_are_no_mismatch(train, banks, tmp_path):
    rng = np.random.default_rng(0)
    for bank in banks:
        vouchers = np.where(rng.random(2000) < 0.2, "0", [f"V{n}" for n in range(2000)])
        rows = {"voucher": vouchers, "web": rng.integers(2, size=2000), "fraud": [0, 1] * 1000}
        bank["data.path"] = str(tmp_path / f"{bank['name']}.csv")
        pd.DataFrame(rows).to_csv(bank["data.path"], index=False)
    assert "voucher" in train("data.columns=voucher,web").heard[-1].plan.schema.columns


def test_the_run_cannot_protect_less_by_choosing_another_task(federate, recorder, banks, tmp_path):
    rows = {"who": np.arange(200) // 4, "what": ["a b", "c"] * 100, "fraud": [0, 1] * 100}
    pd.DataFrame(rows).assign(day="2024-01-01").to_csv(tmp_path / "log.csv", index=False)
    own = {"data.entity": "who", "data.time": "day", "data.path": str(tmp_path / "log.csv")}
    sites = [bank | own for bank in banks]
    with pytest.raises(UserError, match="alder refuses: under dp it protects each data"):
        federate("task=spam", "data.text=what", *RUN[1:3], grid=recorder(3, sites))


@pytest.mark.slow
def test_approving_a_private_run_unpins_no_site(federate, recorder, train, banks, tmp_path):
    fourth = banks[0] | {"name": "elm", "folder": str(tmp_path / "elm")}
    federate(*RUN, "num_nodes=4", grid=recorder(4, [*banks, fourth]))
    banks[0]["approve-runs"] = True
    with pytest.raises(UserError, match="it approves each run"):
        train("deadline=0.01")
    approve(banks[0])
    del banks[0]["approve-runs"]
    with pytest.raises(UserError, match=r"alder waits[^.]*a site has left the roster"):
        federate(*RUN[:-1], "dp=none", "deadline=0.01", grid=recorder(3, banks))
