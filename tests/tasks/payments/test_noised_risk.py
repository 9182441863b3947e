"""Shared risk under DP, on generated payments."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chisquare, dlaplace
from sklearn.metrics import average_precision_score

from fl_app.config.alone import candidates_alone, until_no_gain, without_dp
from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.data.transactions import transactions
from fl_app.errors import UserError
from fl_app.inference.saved_model import ModelSpec
from fl_app.jobs.payments.noised_risk import CountRisk
from fl_app.jobs.payments.payment_columns import hash_identifiers
from fl_app.jobs.payments.risk_table import RiskTable, short_hashes
from fl_app.node.site import promotions
from fl_app.node.site.delivery import make_site_model
from fl_app.node.site.ledger import Ledger
from fl_app.node.site.policy import Site
from fl_app.privacy.masking import unmask
from fl_app.privacy.noise import laplace_share
from fl_app.server.coordinator import coordinate
from fl_app.server.party import Party
from fl_app.tasks.population import load_population

ROLES = {"time": "time", "entity": "card", "amount": "amount", "counterparty": "merchant"}
OWN = {f"data.{role}": name for role, name in ROLES.items()} | {"data.label_delay": "3d"}
RUN = "runtime=deployment", "num_nodes=3", "rounds=2", "share_risk=true", "deadline=0.01"
JANUARY = "data.cutoff=2024-01-31"
EXPORT = transactions(30_000)


@pytest.fixture
def sites(banks, tmp_path):
    for config in banks:
        own = EXPORT[(EXPORT["bank"] == config["name"]) & (EXPORT["time"] < "2024-02-15")]
        config |= OWN | {"data.path": str(tmp_path / f"{config['name']}.csv")}
        config["share-risk"] = "merchant"
        own.drop(columns="bank").to_csv(config["data.path"], index=False)
    return banks


def table_in(folder):
    return RiskTable.of_schema(ModelSpec.load(folder / "model").agreed)


def spent(config):
    site = Site.from_config(config, 0)
    return Ledger.load(site).total(site)


@pytest.mark.parametrize("sites", [2, 6])
def test_all_shares_but_a_site_s_own_add_up_to_discrete_laplace_noise(sites):
    noise = sum(laplace_share(100_000, 1.0, 1 / (sites - 1)) for _ in range(sites - 1))
    expected = np.diff(dlaplace(1.0).cdf([-np.inf, *range(-5, 5), np.inf])) * len(noise)
    assert chisquare(np.bincount(noise.clip(-5, 5) + 5), expected).pvalue > 0.001


@pytest.mark.slow
def test_the_table_is_the_true_counts_with_noise_in_every_cell(sites, federate, recorder):
    grid = recorder(3, sites)
    result = federate(*RUN, JANUARY, grid=grid).result
    heard = grid.of(CountRisk)[-6:-3]
    query = heard[0].query
    total = np.rint(unmask([one.sent for one in heard])).reshape(query.periods, -1, 2)
    days = (pd.to_datetime(EXPORT["time"]) - pd.Timestamp("1970-01-01")).dt.days.to_numpy()
    asked = np.isin(days // 2, query.numbers)
    buckets = short_hashes(hash_identifiers(EXPORT["merchant"]), 16).astype(int)
    cells = days[asked] // 2 - query.first, buckets[asked], EXPORT["fraud"][asked]
    np.subtract.at(total, cells, 1)
    assert asked.sum() > 1000 and abs(total).max() <= 5
    assert total.var() == pytest.approx(dlaplace(4).var() * 3 / 2, rel=0.03)
    assert result["shared_risk_epsilon"] == 4
    assert spent(sites[0]) == pytest.approx(result["privacy"]["epsilon"] + 4)


@pytest.mark.slow
def test_a_period_is_told_and_paid_for_once(sites, federate, recorder, tmp_path):
    federate(*RUN, JANUARY, f"output={tmp_path / 'first'}", grid=recorder(3, sites))
    for config in sites:  # with the same noise, new labels would show exactly
        rows = pd.read_csv(config["data.path"])
        rows.assign(fraud=np.roll(rows["fraud"], 1)).to_csv(config["data.path"], index=False)
    federate(*RUN, JANUARY, f"output={tmp_path / 'second'}", grid=recorder(3, sites))
    first, second = (
        set(zip(*table_in(tmp_path / run).counts.entries(), strict=True))
        for run in ("first", "second")
    )
    since = max(table_in(tmp_path / run).since for run in ("first", "second"))
    assert {entry for entry in first ^ second if entry[1] >= since} == set()
    assert 9 < spent(sites[0]) < 10.5  # two runs cost 6 together


@pytest.mark.slow
def test_a_lost_table_is_not_told_again(sites, federate, recorder, tmp_path):
    federate(*RUN, JANUARY, grid=recorder(3, sites))
    for config in sites:
        shutil.rmtree(Path(config["folder"], "tables"))
    grid = recorder(3, sites)
    federate(*RUN, JANUARY, grid=grid)
    last = unmask([one.sent for one in grid.of(CountRisk)[-3:]])
    assert last.max() <= 5


@pytest.mark.slow
def test_a_refresh_adds_the_new_days_and_stops_at_the_files_end(
    sites, federate, recorder, tmp_path, monkeypatch, caplog
):
    def only_at_alder(site, *model):
        return site.name == "alder" and make_site_model(site, *model)

    monkeypatch.setattr("fl_app.node.site.delivery.make_site_model", only_at_alder)
    federate(*RUN, JANUARY, f"output={tmp_path / 'run'}", grid=recorder(3, sites))
    before, held = spent(sites[0]), table_in(tmp_path / "run")
    settings = compose([f"resume={tmp_path / 'run'}"])
    settings = settings.but(refresh=True, data=settings.data.but(cutoff=None))
    coordinate(recorder(3, sites), settings)

    table = table_in(tmp_path / "run")
    assert "2024-02-14" <= table.end <= "2024-02-19" and "seem to end" in caplog.text
    assert set(zip(*held.counts.entries(), strict=True)) < set(
        zip(*table.counts.entries(), strict=True)
    )
    assert table_in(Path(sites[0]["folder"], "latest")) == table
    assert spent(sites[0]) == before
    (charged,) = json.loads(Path(sites[0]["folder"], "ledger.json").read_text())["tables"].values()
    assert charged["months"][-2:] == ["2024-01-01", "2024-02-01"]


@pytest.mark.slow
def test_with_approve_models_a_refresh_waits_for_the_owner(
    sites, federate, recorder, tmp_path, monkeypatch
):
    def only_at_alder(site, *model):
        return site.name == "alder" and make_site_model(site, *model)

    def refresh(cutoff):
        settings = compose([f"resume={tmp_path / 'run'}"])
        settings = settings.but(refresh=True, data=settings.data.but(cutoff=cutoff))
        coordinate(recorder(3, sites), settings)

    monkeypatch.setattr("fl_app.node.site.delivery.make_site_model", only_at_alder)
    federate(*RUN, JANUARY, f"output={tmp_path / 'run'}", grid=recorder(3, sites))
    alder, before = Path(sites[0]["folder"]), spent(sites[0])
    sites[0]["approve-models"] = True
    for cutoff in ("2024-02-04", "2024-02-08"):
        held = table_in(alder / "latest")
        refresh(cutoff)
        assert table_in(alder / "latest") == held != table_in(tmp_path / "run")
        promotions.promote(alder, promotions.decisions(alder)[-1].run)
        assert table_in(alder / "latest") == table_in(tmp_path / "run")
    sites[0]["approve-models"] = False
    refresh("2024-02-12")
    assert table_in(alder / "latest") == table_in(tmp_path / "run")
    assert spent(sites[0]) == before


@pytest.mark.slow
def test_it_needs_consent_an_approval_and_a_budget(sites, federate, recorder, by_hand):
    def train(*overrides):
        federate(*RUN, JANUARY, *overrides, grid=recorder(3, sites))

    consent = sites[0].pop("share-risk")
    with pytest.raises(UserError, match=r'alder refuses: .*share-risk = "merchant"'):
        train()
    with pytest.raises(UserError, match="waits for its owner"):
        train("share_risk=false")
    by_hand(sites)
    sites[0] |= {"share-risk": consent, "max-epsilon": 7}
    with pytest.raises(UserError, match=r"alder waits for its owner.*the run shares risk"):
        train()
    assert "protects a single payment, and not a whole card" in by_hand(sites[:1])[0].guarantee[-1]
    with pytest.raises(UserError, match=r"alder refuses: shared risk costs .* max-epsilon=7"):
        train()


@pytest.mark.slow
def test_the_table_beats_a_bank_s_own_counts_on_the_handbook_s_payments(real_data, federate):
    roles = "data.entity=card", "data.amount=amount", "data.counterparty=terminal"
    read = (
        f"data.path={real_data / 'transactions' / 'handbook'}",
        "data.label=fraud",
        "data.time=ts",
    )
    outcome = federate(*read, *roles, "data.label_delay=7d", "dp=record", "share_risk=true")
    settings = without_dp(outcome.settings)
    population, found = load_population(settings), []
    for bank in range(population.clients):
        own = population.only(range(bank, bank + 1))
        rows, test = len(own.span(Split.TRAIN)), own.rows.take(own.span(Split.TEST))
        candidates = candidates_alone(settings, 2, rows)
        party = Party(own, [until_no_gain(one, rows) for one in candidates])
        models = party.alone(("0", "1")).model, party.model_with(outcome.model).model
        margins = [np.diff(model.logits(test))[:, 0] for model in models]
        found.append([average_precision_score(test.labels == "1", margin) for margin in margins])
    alone, with_table = np.mean(found, axis=0)
    print(f"alone {alone:.3f}, with the table {with_table:.3f}")
    assert with_table >= alone + 0.04
