"""What a site drafts, and when a run has to wait for another contract."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fl_app.config.compose import compose
from fl_app.errors import UserError
from fl_app.node.site import approvals
from fl_app.node.site.guarantee import guarantee
from fl_app.node.site.policy import Site
from fl_app.node.site.site_contract import contract_for, try_file
from fl_app.tasks.population import load_population

RUN = "task=fraud", "runtime=deployment"


def export(months, seed=0):
    """Generated payments, 200 a month. An export of more months begins with the same rows."""
    parts = []
    for month in range(months):
        rng = np.random.default_rng([seed, month])
        days = pd.Timestamp("2024-01-01") + pd.to_timedelta(30 * month + rng.random(200) * 30, "D")
        rows = {
            "day": days.round("s"),
            "amount": (rng.lognormal(3.5, 1, 200) * 1.1**month).round(2),
            "mcc": rng.choice(["0742", "5411", f"{month:04}"], 200),
            "loan": rng.choice(["no", "yes", "unknown"], 200, p=[0.7, 0.2, 0.1]),
            "customer id": [f"C{month}-{number}" for number in range(200)],
            "fraud": rng.integers(2, size=200),
        }
        parts.append(pd.DataFrame(rows))
    return pd.concat(parts)


@pytest.fixture
def site(tmp_path):
    """A site after its first start."""
    export(1).to_csv(tmp_path / "rows.csv", index=False)
    config = {"name": "alder", "folder": str(tmp_path / "alder"), "data.label": "fraud"}
    site = Site.from_config(config | {"data.path": str(tmp_path / "rows.csv"), "time": "day"}, 0)
    try_file(site)
    return site


def needed(site, *overrides):
    return contract_for(site, compose([*RUN, *overrides]))


def rewrite(site, frame, **options):
    frame.to_csv(site.data.path, index=False, **options)


def test_the_first_start_keeps_a_short_contract_in_plain_words(site):
    assert len((site.folder / "contract.json").read_text().splitlines()) < 100
    contract = needed(site)
    assert contract.calendar == "day"
    assert contract.facts() == {
        "task": "fraud",
        "protected unit": "a row",
        "file": "utf-8 text, separated by ','",
        "data.label": "fraud",
        "data.time": "day",
        "column day": "dates, with times, with two-digit years up to 2070",
        "column amount": "numbers, mostly from about 10 to 100, with a decimal point",
        "column mcc": "categories, filled up with zeros to 4 digits",
        "column loan": 'whatever each cell looks like, or "unknown"',
        "left out, but named": "customer id",
        "classes": '"0", "1"',
    }


@pytest.mark.parametrize(
    "choice",
    [
        "model=linear",
        "dp.epsilon=1",
        "data.label=Fraud",
        "data.classes=0,1",
        "data.columns=amount,mcc",
        "data.drop=loan",
        "data.categories=mcc",
        "data.cutoff=2024-01-20",
    ],
)
def test_a_run_s_own_choices_need_no_other_contract(site, choice):
    assert needed(site, choice) == needed(site)


def test_a_run_reads_only_the_columns_that_it_chose(site):
    def columns(*overrides):
        run = compose([*RUN, *overrides])
        return contract_for(site, run).apply(site, run).data.columns

    assert columns() == ("amount", "mcc", "loan")
    assert columns("data.columns=MCC,amount") == columns("data.drop=loan") == ("amount", "mcc")


@pytest.mark.parametrize(
    ("choice", "changed"),
    [
        ("data.categories=amount", "column amount"),
        ("data.entity=customer id", "protected unit"),
        ("data.columns=amount,customer id", "column customer id"),
    ],
)
def test_a_run_that_would_read_the_file_otherwise_needs_another(site, choice, changed):
    assert needed(site, choice).facts()[changed] != needed(site).facts().get(changed)


def test_a_growing_export_keeps_its_contract(site):
    first = needed(site)
    for months in (2, 6, 24):
        rewrite(site, export(months).assign(remark="a column that came later"))
        assert needed(site) == first


def test_later_rows_are_read_by_the_contract_and_a_new_class_is_pointed_out(site, caplog):
    first, later = needed(site), export(9)[200:].assign(mcc="5411", fraud="disputed")
    rewrite(site, pd.concat([export(1), later]))
    with Path(site.data.path).open("ab") as file:
        file.write('2024-10-01,"12,5",Café,no,C,0\n'.encode("cp1252"))
    assert needed(site) == first
    assert '"disputed", which has become common' in caplog.text
    assert "line 1802 is not utf-8" in caplog.text
    settings = first.apply(site.but(require_dp=False), compose([*RUN, "dp=none"]))
    assert len(load_population(settings, "alder", ("0", "1")).rows) == 201


@pytest.mark.parametrize(
    ("change", "options", "subject"),
    [
        (lambda rows: rows.assign(amount=rows["amount"] * 100), {}, "column amount"),
        (lambda rows: rows.drop(columns="mcc"), {}, "column mcc"),
        (lambda rows: rows.assign(fraud=rows["fraud"].map({0: "ok", 1: "bad"})), {}, "classes"),
        (lambda rows: rows, {"sep": ";"}, "file"),
    ],
)
def test_an_export_that_has_changed_gets_a_new_draft(site, change, options, subject):
    first = needed(site)
    rewrite(site, change(export(1)), **options)
    assert needed(site).facts().get(subject) != first.facts()[subject]


def test_a_name_that_one_case_repeats_is_not_told(tmp_path):
    events = [(case, name) for case in range(20) for name in "ab"] + [(0, "Ms Quimper")] * 9
    pd.DataFrame(events, columns=["case", "step"]).to_csv(tmp_path / "log.csv", index=False)
    config = {"path": str(tmp_path / "log.csv"), "case": "case", "activity": "step"}
    try_file(Site.from_config(config | {"folder": str(tmp_path)}, 0))
    assert json.loads((tmp_path / "contract.json").read_text())["classes"] == ["a", "b"]


@pytest.mark.slow
def test_nothing_of_a_draft_leaves_before_it_is_approved(federate, recorder, banks, by_hand):
    def train(*overrides):
        run = "task=fraud", "runtime=deployment", "num_nodes=3", "rounds=1", "deadline=0.01"
        return federate(*run, "model=linear", *overrides, grid=grid)

    for choice in ("data.drop=hour", "data.categories=hour"):
        grid = recorder(3, banks)
        with pytest.raises(UserError, match="waits for its owner"):
            train(choice)
        said = [heard.reply.content for heard in grid.heard if heard.reply.has_content()]
        assert said and "account_days" not in str(said)
        by_hand(banks)
        assert train(choice).result
    assert approvals.waiting(Path(banks[0]["folder"])) is None


def test_the_guarantee_tells_of_a_budget_that_may_be_for_a_whole_client(site):
    assert "dp=client" not in " ".join(guarantee(site, needed(site)))
    site = site.but(data=site.data.but(client="mcc"))
    assert 'all of one "mcc" (dp=client)' in " ".join(guarantee(site, needed(site)))
