"""What a server can learn under DP from whether a site refuses or fails."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.learners.network.private_rounds import ClippedGradients
from fl_app.node.site import approvals, probes
from fl_app.protocol import mismatch
from fl_app.protocol.counting import CountCells
from fl_app.protocol.messages import Ask, Fault, Refusal
from fl_app.protocol.shard import Shard
from fl_app.server.nodes import exchange
from fl_app.tasks.encoders.column_cells import CELL, FINE_BITS, Kind, codes
from fl_app.tasks.encoders.comparison import votes
from fl_app.tasks.population import load_population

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
    approvals.approve(folder, approvals.pending(folder).id)


@pytest.mark.parametrize(
    ("change", "how"),
    [
        (lambda amount: amount * 100, "holds far larger numbers"),
        (lambda amount: amount / 100, "holds far smaller numbers"),
        (lambda amount: np.where(amount > 30, "high", "low"), "holds text"),
    ],
)
def test_a_gross_mismatch_is_named_and_only_its_site_hears_how(
    train, banks, tmp_path, caplog, change, how
):
    change_amounts(banks[1], tmp_path, change)
    with pytest.raises(UserError, match='birch refuses: the column "amount" differs grossly'):
        train()
    assert how in caplog.text
    banks[1]["data.accept"] = "amount"
    train()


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


@pytest.mark.parametrize("units", [[1, 1], [1, 100]])
def test_one_cell_moves_a_lead_by_at_most_one(units):
    rng = np.random.default_rng(0)
    values = rng.lognormal(3, 1, 500) * np.tile(units, 250)
    others = np.array([(Kind.NUMBER, value) for value in values], CELL)
    buckets, counts = np.unique(codes(others).view(np.int64) >> FINE_BITS, return_counts=True)
    agreed = {"buckets": buckets, "counts": counts}
    moves = []
    for _ in range(300):
        cells = np.zeros(rng.integers(1, 200), CELL)
        cells["kind"] = rng.choice(len(Kind), len(cells), p=rng.dirichlet([0.3] * len(Kind)))
        cells["value"] = rng.lognormal(rng.uniform(-3, 9), 2, len(cells)).round()
        moves.append(
            abs(votes(cells, agreed, 500, 50).lead - votes(cells[1:], agreed, 500, 50).lead)
        )
    assert max(moves) == pytest.approx(1)


def test_the_check_and_the_counts_together_cost_what_is_charged(train, banks, monkeypatch):
    heard = train().of(CountCells)[-3]
    data = heard.plan.settings.data.but(path=banks[0]["data.path"], label="fraud")
    population = load_population(heard.plan.settings.but(data=data), "alder").only(range(1))
    shard = Shard("alder", heard.plan, population, range(1))

    # The chance of a refusal at a known lead gives the deviation of the check's noise.
    def one_deviation_short(cells, agreed, rows, threshold):
        return votes(cells, agreed, rows, threshold)._replace(lead=0.75 * threshold)

    with monkeypatch.context() as patched:
        patched.setattr(mismatch, "votes", one_deviation_short)
        refused = 0
        for _ in range(300):
            try:
                mismatch.refuse_mismatch(shard)
            except Refusal:
                refused += 1
    assert refused / 300 == pytest.approx(norm.sf(1), abs=0.06)

    def counts(first_row):
        bounds = population.bounds.copy()
        bounds[Split.TRAIN, 0] = first_row
        answer = heard.query.compute(replace(shard, population=replace(population, bounds=bounds)))
        return np.concatenate(list(answer.values()))

    moves = [((counts(row) - counts(row + 1)) ** 2).sum() for row in range(10)]
    assert max(moves) + mismatch.check_share(heard.plan) == pytest.approx(1)


def test_a_server_cannot_go_on_guessing_labels(train, banks, monkeypatch):
    monkeypatch.setattr(probes, "MOST_READINGS", 4)
    for guess in "ababcd":  # a repeated guess tells nothing new
        with pytest.raises(UserError, match="alder refuses"):
            train(f"data.classes=0,{guess}")
    with pytest.raises(UserError, match=r"alder waits for its owner.*4 different ways"):
        train("deadline=0.01")
    for bank in banks:
        approve(bank)
    train()


def test_a_server_cannot_go_on_making_a_site_fail(train, banks):
    grid = train()
    heard = grid.of(ClippedGradients)[-3]
    cut_short = {key: array[:-1] for key, array in heard.arrays.items()}

    def ask(number, arrays):
        request = heard.request.but(counter=1000 + number)
        plan = heard.plan.model_dump_json()
        return exchange(grid, [heard.node], Ask.SUM, plan, request, arrays, 60)[heard.node]

    faults = [ask(number, cut_short).error.code for number in range(5)]
    assert faults == [Fault.REFUSED] * 3 + [Fault.UNAPPROVED] * 2
    assert "3 of the server's queries have failed" in ask(5, heard.arrays).error.reason
    approve(banks[0])
    assert ask(6, heard.arrays).has_content()
    banks[0]["approve-runs"] = True
    with pytest.raises(UserError, match="it approves each run"):  # even one with these settings
        train("deadline=0.01")


def test_the_run_cannot_choose_what_a_case_is(federate, recorder, banks, samples):
    log = {"data.path": str(samples / "journeys.csv"), "data.activity": "activity"}
    sites = [{"name": bank["name"], "folder": bank["folder"], **log} for bank in banks]
    with pytest.raises(UserError, match=r"only its own config may name data\.case"):
        federate("task=journey", *RUN[1:], "data.case=step", grid=recorder(3, sites))


@pytest.mark.parametrize(
    ("roles", "task", "unit"),
    [
        ({}, ["task=fraud"], "each case"),
        ({"data.entity": "who", "data.time": "day"}, ["task=spam", "data.text=what"], "each data"),
    ],
)
def test_the_run_cannot_protect_less_by_choosing_another_task(
    federate, recorder, banks, tmp_path, roles, task, unit
):
    who = "who" if roles else "case:concept:name"
    rows = {who: np.arange(200) // 4, "what": ["a b", "c"] * 100, "fraud": [0, 1] * 100}
    pd.DataFrame(rows).assign(day="2024-01-01").to_csv(tmp_path / "log.csv", index=False)
    sites = [bank | roles | {"data.path": str(tmp_path / "log.csv")} for bank in banks]
    with pytest.raises(UserError, match=f"alder refuses: under dp it protects {unit}"):
        federate(*task, *RUN[1:3], grid=recorder(3, sites))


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
