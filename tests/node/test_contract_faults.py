"""Differential privacy changes nothing in how a file is read, and no unit changes that for others.

These tests also run on version 0.2.0, where each of them fails.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fl_app.config.compose import compose
from fl_app.inference.predictor import Predictor
from fl_app.node.site.policy import Site
from fl_app.node.site.site_contract import contract_for
from fl_app.protocol.counting import CountCells
from fl_app.tasks.population import load_population

DEPLOYED = "runtime=deployment", "num_nodes=3", "model=mlp", "rounds=1", "dp.sample_rate=1"
LOG_ROLES = {"data.case": "case", "data.activity": "activity", "data.order": "step"}


@pytest.fixture
def sites(banks, tmp_path):
    """Gives each of the three sites a file with this content, and these roles."""

    def write(content, name="rows.csv", roles=None):
        for bank in banks:
            bank["data.path"] = str(tmp_path / f"{bank['name']}-{name}")
            Path(bank["data.path"]).write_bytes(content)
            if roles is not None:
                del bank["data.label"]
                bank |= roles
        return banks

    return write


@pytest.fixture
def first_counts(federate, recorder, banks, monkeypatch):
    """Trains, and returns the first site's exact answer to the schema's first count."""
    compute, answers = CountCells.compute, []

    def spy(query, shard):
        answer = compute(query, shard)
        if shard.name == "alder" and query.step == 0 and len(shard.population.rows) > 10:
            answers.append(np.concatenate(list(answer.values())))
        return answer

    def train(*overrides):
        federate(*DEPLOYED, *overrides, grid=recorder(3, banks))
        return answers[-1]

    monkeypatch.setattr(CountCells, "compute", spy)
    return train


def xes(traces):
    """A log whose traces have these attributes, and two events each."""
    events = "".join(f'<event><string key="concept:name" value="{n}"/></event>' for n in "ab")
    names = (f'<string key="concept:name" value="c{number}"/>' for number in range(len(traces)))
    body = (f"<trace>{name}{own}{events}</trace>" for name, own in zip(names, traces, strict=True))
    return f"<log>{''.join(body)}</log>".encode()


@pytest.mark.slow
def test_a_case_with_another_attribute_type_moves_the_counts_by_one(sites, first_counts):
    traces = [f'<string key="branch" value="{10 + number % 3}"/>' for number in range(600)]
    own = {"data.attributes": "case:branch", "data.accept": "case:branch"}
    configs = sites(xes(traces), "log.xes", own)
    before = first_counts("task=journey")
    Path(configs[0]["data.path"]).write_bytes(xes([*traces, '<int key="branch" value="10"/>']))
    assert np.linalg.norm(first_counts("task=journey") - before) <= 1 + 1e-9


@pytest.mark.slow
def test_a_row_in_another_code_page_moves_the_counts_by_one(sites, first_counts):
    lines = [f"{['Genève', 'Liège'][n % 2]},{n},{n % 2}\n" for n in range(1000)]
    content = "".join(["city,amount,fraud\n", *lines]).encode("cp1252")
    configs = sites(content)
    before = first_counts("task=fraud")
    further = "Это очень длинное название города на русском языке и ещё несколько слов,5,0\n"
    Path(configs[0]["data.path"]).write_bytes(content + further.encode("cp1251"))
    assert np.linalg.norm(first_counts("task=fraud") - before) <= 1 + 1e-9


def payments(cards, **others):
    times = pd.date_range("2024-01-01", periods=len(cards), freq="h")
    amounts = np.random.default_rng(0).lognormal(3, 1, len(cards)).round(2)
    return pd.DataFrame({"time": times, "card": cards, "amount": amounts, **others}).assign(
        fraud=(amounts > 40).astype(int)
    )


def private_population(frame, tmp_path, *overrides):
    frame.to_csv(path := tmp_path / f"{len(frame)}.csv", index=False)
    roles = "data.label=fraud", "data.time=time", "data.entity=card"
    return load_population(compose([f"data.path={path}", *roles, *overrides]))


def test_one_client_does_not_decide_which_rows_of_another_are_used(tmp_path):
    frame = payments(["shared"] * 600, person=["ann", "bo"] * 300)
    run = "dp=client", "data.client=person", "model=mlp"
    both = private_population(frame, tmp_path, *run)
    alone = private_population(frame[frame["person"] == "ann"], tmp_path, *run)
    of_ann = [position // 2 for position in both.rows.positions if position % 2 == 0]
    assert of_ann and sorted(of_ann) == sorted(alone.rows.positions)


def test_rows_with_a_blank_card_are_not_one_card(tmp_path):
    frame = payments([None] * 500 + [f"K{number}" for number in range(100)])
    rows = private_population(frame, tmp_path, "dp=record", "model=mlp").rows
    assert len(np.unique(rows.keys[rows.positions < 500])) == 500


@pytest.mark.parametrize("share", [0.01, 0.03])
@pytest.mark.parametrize("deployed", [False, True])
def test_noise_does_not_decide_that_a_column_is_only_yes_or_no(
    federate, recorder, sites, share, deployed
):
    rng = np.random.default_rng(0)
    loans = rng.choice(["no", "yes", "unknown"], 1500, p=[0.8, 0.2 - share, share])
    frame = pd.DataFrame({"loan": loans, "age": rng.integers(20, 70, 1500), "fraud": [0, 1] * 750})
    configs = sites(frame.to_csv(index=False).encode())
    if deployed:
        outcome = federate("task=fraud", *DEPLOYED, "dp.epsilon=0.5", grid=recorder(3, configs))
    else:
        own = f"data.path={configs[0]['data.path']}", "data.label=fraud"
        outcome = federate(*own, *DEPLOYED[2:], "dp=record", "dp.epsilon=1")
    assert "problem" not in Predictor(outcome.model).predict(frame)


def test_a_run_s_ends_do_not_choose_the_cases_that_a_contract_tells_of(sites):
    steps = [("open", "check", "close" if case else "withdraw") for case in range(60)]
    events = [(case, *event) for case, own in enumerate(steps) for event in enumerate(own)]
    log = pd.DataFrame(events, columns=["case", "step", "activity"])
    log["result"] = np.where(log["case"] % 2, "won", "lost")
    config, *_ = sites(log.to_csv(index=False).encode(), roles=LOG_ROLES | {"data.label": "result"})
    site = Site.from_config(config, 0)
    settings = compose(["task=journey", "task.predict=outcome", "task.ends=withdraw", *DEPLOYED])
    assert contract_for(site, settings).classes == ("lost", "won")


@pytest.mark.slow
def test_sites_keep_the_activities_that_a_few_cases_have(federate, recorder, sites):
    steps = [("open", f"check {case % 30}", "close") for case in range(240)]
    events = [(case, *event) for case, own in enumerate(steps) for event in enumerate(own)]
    log = pd.DataFrame(events, columns=["case", "step", "activity"])
    configs = sites(log.to_csv(index=False).encode(), roles=LOG_ROLES)
    outcome = federate("task=journey", *DEPLOYED, grid=recorder(3, configs))
    assert set(outcome.result["classes"]) >= set(log["activity"])


def test_the_same_columns_are_used_with_and_without_dp(federate, tmp_path):
    rng = np.random.default_rng(0)
    frame = payments(rng.choice(["debit", "credit"], 600), email=rng.integers(2, size=600))
    frame.assign(ref=[f"T{n}" for n in range(600)]).to_csv(tmp_path / "a.csv", index=False)
    run = f"data.path={tmp_path / 'a.csv'}", "data.label=fraud", "data.drop=time", "rounds=1"
    for dp in ("none", "record"):
        outcome = federate(*run, "model=mlp", f"dp={dp}")
        assert outcome.model.spec.agreed.columns == ("amount", "card", "email")
