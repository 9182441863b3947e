"""Payments from the export to the alerts."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import fl_app
from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.data.transactions import transactions
from fl_app.errors import UserError
from fl_app.inference.predictor import Predictor
from fl_app.inference.saved_model import ModelSpec
from fl_app.jobs.payments.features import payments_of
from fl_app.jobs.payments.risk_queries import CountByDay
from fl_app.jobs.payments.windows import DAY
from fl_app.node.site.delivery import make_site_model
from fl_app.protocol.messages import Plan
from fl_app.protocol.shard import Shard
from fl_app.server.coordinator import coordinate
from fl_app.tasks.population import load_population

ROLES = {"time": "time", "entity": "card", "amount": "amount", "counterparty": "merchant"}
SETTINGS = [f"data.{role}={name}" for role, name in ROLES.items()] + ["data.label_delay=3d"]
QUICK = "model=trees", "rounds=12"
DEPLOYED = "runtime=deployment", "num_nodes=3", "dp=none", *QUICK
DATES = "split.validation_from=2024-03-15", "split.test_from=2024-04-01"
EXPORT = transactions(6000)
LATER = EXPORT["time"] >= "2024-04-15"


def saved(folder, frame=EXPORT):
    frame.to_csv(folder / "export.csv", index=False)
    return f"data.path={folder / 'export.csv'}", "data.label=fraud", "data.client=bank"


def dealt(population, split):
    return payments_of(population.rows.take(population.span(split)))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("payments")
    data = saved(folder, EXPORT[~LATER])
    fl_app.train(*data, *SETTINGS, *QUICK, "share_risk=true", f"output={folder / 'run'}")
    return folder / "run"


def test_frauds_are_counted_whatever_spells_yes_and_no(tmp_path):
    lettered = EXPORT.assign(fraud=EXPORT["fraud"].map({0: "N", 1: "Y"}))
    population = load_population(compose([*saved(tmp_path, lettered), *SETTINGS]))
    assert population.timeline.payments.frauds.tolist() == (EXPORT["fraud"] == 1).tolist()


@pytest.mark.parametrize("name", ["card", "merchant", "amount"])
def test_a_payment_without_its_card_merchant_or_amount_gets_a_note(run, name):
    payment = EXPORT.iloc[-1].to_dict()
    table = fl_app.load(run).predict([payment, payment | {name: None}])
    assert table["problem"].fillna("").str.startswith(f"{name}: blank").tolist() == [False, True]


@pytest.mark.parametrize("error", ["#REF!", "#BEZUG!"])
def test_a_spreadsheets_error_is_no_new_merchant(run, error):
    payment = EXPORT.iloc[-1].to_dict() | {"merchant": error}
    assert fl_app.load(run).predict(payment)["problem"][0].startswith("merchant: blank")


@pytest.mark.parametrize(
    ("name", "spell", "message"),
    [
        ("time", lambda time: f"{time} IST", '"time" is not a time'),
        ("time", lambda time: f"{time:%m/%d/%Y %H:%M}", r"data\.dayfirst"),
        ("amount", "{} PLN".format, '"amount" is not a number'),
        ("fraud", {0: "0", 1: "fraud"}, r"data\.relabel"),
    ],
)
def test_a_history_that_cannot_be_read_is_refused(run, name, spell, message):
    model, earlier = fl_app.load(run), EXPORT[:4000]
    earlier = earlier.assign(**{name: earlier[name].map(spell)})
    with pytest.raises(UserError, match=message):
        model.predict(EXPORT[4000:4010], history=earlier)
    with pytest.raises(UserError, match=message):
        model.live(earlier)


@pytest.mark.parametrize("fault", [{"time": "2024-05-02 03:01 IST"}, {"amount": "1.5 PLN"}])
def test_an_unreadable_payment_gives_its_cards_later_ones_a_note(run, cli, monkeypatch, fault):
    usual = {"card": "new", "merchant": "M1", "category": "fuel", "amount": 1.5}
    rows = [EXPORT.iloc[-1].to_dict() | usual | {"time": f"2024-05-02 03:0{n}"} for n in (1, 2, 3)]
    rows = pd.DataFrame([rows[0] | fault, rows[1] | {"card": "other"}, rows[2]])
    rows.to_csv("new.csv", index=False)
    monkeypatch.setattr("fl_app.inference.file_scoring._ROWS_AT_ONCE", 1)
    cli("predict", f"run={run}", "input=new.csv", "output=out.csv")
    live = fl_app.load(run).live()
    one_by_one = pd.concat([live.predict(row) for row in rows.to_dict("records")])
    for table in fl_app.load(run).predict(rows), pd.read_csv("out.csv"), one_by_one:
        assert table["p_1"].notna().tolist() == [False, True, True]
        assert table["problem"].fillna("").str.startswith("card: ").tolist() == [False, False, True]


def test_a_few_unreadable_cells_of_a_history_are_counted(run, caplog):
    earlier = EXPORT[:4000].astype({"amount": "str"})
    earlier.loc[:1, "amount"] = "abc"
    assert fl_app.load(run).predict(EXPORT[4000:4010], history=earlier)["p_1"].notna().all()
    assert 'in 2 rows "amount" is not a number, such as "abc"' in caplog.text


def test_one_banks_times_that_are_no_dates_are_named(tmp_path):
    alder, birch = (EXPORT[EXPORT["bank"] == bank] for bank in ("alder", "birch"))
    data = {"alder": alder, "birch": birch.assign(time=birch["time"].dt.strftime("%Y%m%d"))}
    with pytest.raises(UserError, match=r"data\.time of birch holds no dates"):
        fl_app.train("data.label=fraud", "data.time=time", f"output={tmp_path}/run", data=data)


def test_identifiers_and_trends_are_left_out_and_the_hour_is_kept(tmp_path, caplog):
    frame = EXPORT.assign(
        settled=EXPORT["time"] + pd.Timedelta("2D"),
        day=EXPORT["time"].dt.day_of_year,
        CustomerName=EXPORT["card"].astype("str") + " Jr",
        v7=4_000_000_000_000_000 + EXPORT["card"].cat.codes.astype("int64"),
        ref=np.random.default_rng(0).permutation(6000),
        card_type=["debit", "credit"] * 3000,
        cents=np.random.default_rng(0).permutation(10**6)[:6000],
    )
    data = *saved(tmp_path, frame), "data.time=time"
    rows = load_population(compose(data)).rows
    kept = "amount", "card_type", "category", "cents", "merchant", "time: hour", "time: weekday"
    assert rows.columns == kept
    assert '"card" identifies' in caplog.text and '"settled" only follows time' in caplog.text
    times = frame["time"].iloc[rows.positions].dt
    assert np.array_equal(rows["time: hour"]["value"], times.hour)
    assert np.array_equal(rows["time: weekday"]["value"], times.day_of_week)
    assert "card" in load_population(compose([*data, "data.columns=card,amount"])).rows.columns


def test_a_random_split_of_cards_is_pointed_out(tmp_path, caplog):
    load_population(compose([*saved(tmp_path), "data.group=card"]))
    assert "random split" not in caplog.text
    load_population(compose(saved(tmp_path)))
    assert "data.group=card" in caplog.text


@pytest.mark.parametrize("dates", [(), DATES])
def test_the_split_leaves_the_time_that_labels_take(tmp_path, dates):
    population = load_population(compose([*saved(tmp_path), *SETTINGS, *dates]))
    assert (dealt(population, Split.TEST).times.min() // DAY == 19_814) == bool(dates)
    train, validation, test = (dealt(population, split).times for split in Split)
    exported = EXPORT["time"].max().timestamp()
    for earlier, later in ((train, validation.min()), (validation, test.min()), (test, exported)):
        assert 3 * DAY <= later - earlier.max() < 3.5 * DAY


def test_unlabelled_payments_and_earlier_files_are_history_too(tmp_path):
    whole = load_population(compose([*saved(tmp_path), *SETTINGS])).rows
    (tmp_path / "months").mkdir()
    frame = EXPORT.assign(
        fraud=EXPORT["fraud"].mask((EXPORT.index % 3 == 0) & (EXPORT["fraud"] == 0))
    )
    for month, part in frame.groupby(frame["time"].dt.month):
        part.to_csv(tmp_path / "months" / f"{month}.csv", index=False)
    data = f"data.path={tmp_path / 'months'}", "data.label=fraud", "data.client=bank"
    parts = load_population(compose([*data, *SETTINGS])).rows
    names = "TIMES", "ENTITIES", "card: payments in 30d", "merchant: fraud rate in 28d"
    found, expected = (
        set(zip(*(r[n].tolist() for n in names), strict=True)) for r in (parts, whole)
    )
    assert len(found & expected) > 0.97 * len(found)  # the rest lie in the other's gaps


def test_our_own_cut_keeps_each_card_at_one_client():
    population = load_population(
        compose(["dataset=transactions", "data.size=3000", "num_clients=4"])
    )
    payments = payments_of(population.rows)
    assert pd.Series(payments.owners).groupby(payments.entities).nunique().max() == 1
    assert np.array_equal(payments.owners, population.owners(np.arange(len(payments))))


def test_under_dp_the_unit_is_the_whole_card_and_the_split_is_by_time(tmp_path):
    private = *saved(tmp_path), "dp=record", "dp.epsilon=4", "data.time=time", "data.entity=card"
    settings = compose([*private, *DATES])
    population = load_population(settings)
    shard = Shard("a", Plan(settings=settings, run="r"), population, range(population.clients))
    train, test = dealt(population, Split.TRAIN), dealt(population, Split.TEST)
    assert train.times.max() < test.times.min() and len(population.rows) == len(EXPORT)
    units = shard.units(shard.rows(Split.TRAIN))
    assert np.array_equal(pd.factorize(units)[0], pd.factorize(train.entities)[0])
    # A card has rows on both sides, so its scores are paid for from the budget of its training.
    assert not shard.protection.scoring_release(()).held_out
    # A counterparty's history mixes the rows of different cards.
    with_merchants = load_population(compose([*private, "data.counterparty=merchant"]))
    assert not [name for name in with_merchants.rows.inputs if name.startswith("merchant")]


def test_a_file_scores_as_in_training_and_as_one_payment_at_a_time(run, cli, tmp_path):
    earlier, new = EXPORT[:4000], EXPORT[4000:4300]
    earlier.to_parquet(tmp_path / "earlier.parquet")
    new.sample(frac=1, random_state=0).to_csv(tmp_path / "new.csv", index_label="row")
    cli(
        "predict",
        f"run={run}",
        "input=new.csv",
        "output=o.csv",
        "history=earlier.parquet",
        "keep=row",
    )
    from_file = pd.read_csv(tmp_path / "o.csv").sort_values("row")["p_1"]

    predictor = Predictor.load(run)
    assert np.allclose(predictor.predict(new, history=EXPORT[:4200])["p_1"], from_file, atol=1e-7)
    live, waiting, scores = predictor.live(earlier), [], []
    for row in new.to_dict("records"):
        while waiting and waiting[0]["time"] <= row["time"] - pd.Timedelta("3D"):
            live.label(waiting.pop(0))
        waiting.append(row)
        scores.append(live.predict({k: v for k, v in row.items() if k != "fraud"})["p_1"][0])
    assert np.allclose(scores, from_file, atol=1e-7)

    population = load_population(compose([f"resume={run}"]))
    rows = population.rows.take(np.flatnonzero(np.isin(population.rows.positions, new.index)))
    trained = predictor.scorer().predictions(predictor.model.logits(rows))["p_1"]
    assert len(rows) and np.allclose(trained, np.array(scores)[rows.positions - 4000], atol=1e-7)


def test_one_banks_history_needs_no_client_column(run):
    own = EXPORT[EXPORT["bank"] == "alder"]
    predictor, earlier, new = Predictor.load(run), own[:1000], own[1000:1100]
    expected = predictor.predict(new, history=earlier)
    assert predictor.predict(new.drop(columns="bank"), history=earlier).equals(expected)
    assert predictor.live(earlier.drop(columns="bank")).predict(new[:1]).equals(expected[:1])
    with pytest.raises(UserError, match="several clients"):
        predictor.predict(new.drop(columns="bank"), history=EXPORT[:1000])


def test_a_payment_without_a_time_is_not_scored(run):
    row = EXPORT.iloc[0].to_dict()
    scored = Predictor.load(run).predict([row | {"time": "soon"}, row])
    assert list(scored["p_1"].isna()) == [True, False]
    assert "time" in scored["problem"][0]


def test_the_results_are_those_of_the_scored_test_rows(run, cli):
    population = load_population(compose([f"resume={run}"]))
    scored = EXPORT.join(Predictor.load(run).predict(EXPORT[~LATER]))
    test = scored.iloc[population.rows.positions[population.span(Split.TEST)]]
    caught = test[(test["prediction"] == "1") & (test["fraud"] == 1)]
    found = json.loads((run / "result.json").read_bytes())["payments"]
    assert found["value_caught"] == pytest.approx(caught["amount"].sum())
    assert found["fraud_value"] == pytest.approx(test["amount"] @ test["fraud"])
    months = test["time"].dt.strftime("%Y-%m").value_counts().to_dict()
    assert {month["month"]: month["payments"] for month in found["months"]} == months
    assert found["cards_checked"] == test.groupby(["bank", test["time"].dt.date]).ngroups
    assert [own["name"] for own in found["thresholds"]] == sorted(EXPORT["bank"].unique())
    cli("report", f"run={run}")
    page = (run / "report.html").read_text()
    assert all(text in page for text in ("By month", "own threshold", "raud value caught"))


def test_refresh_renews_a_stale_table_and_nothing_else(run, cli, tmp_path, caplog):
    copy = shutil.copytree(run, tmp_path / "run")
    Predictor.load(copy).predict(EXPORT[LATER])
    assert "stale" in caplog.text
    caplog.clear()
    cli("refresh", f"run={copy}", saved(tmp_path)[0])
    Predictor.load(copy).predict(EXPORT[LATER])
    assert "stale" not in caplog.text
    for name in ("model/weights.safetensors", "result.json", "config.yaml"):
        assert (copy / name).read_bytes() == (run / name).read_bytes()


def test_inspect_suggests_the_roles(cli, tmp_path):
    printed = " ".join(cli("inspect", saved(tmp_path)[0]).split())
    assert " ".join(SETTINGS[:4]) in printed


@pytest.fixture
def sites(banks, tmp_path):
    for config in banks:
        own = EXPORT[(EXPORT["bank"] == config["name"]) & ~LATER].drop(columns="bank")
        path = tmp_path / f"{config['name']}.csv"
        own.to_csv(path, index=False)
        config |= {"data.path": str(path), "require-dp": False, "share-risk": "merchant"}
    return banks


@pytest.mark.slow
def test_sites_share_and_refresh_what_a_simulation_does(
    sites, recorder, federate, tmp_path, monkeypatch
):
    def only_at_birch(site, *model):
        return site.name == "birch" and make_site_model(site, *model)

    monkeypatch.setattr("fl_app.node.site.delivery.make_site_model", only_at_birch)
    grid, output = recorder(3, sites), tmp_path / "run"
    outcome = federate(*DEPLOYED, *SETTINGS, "share_risk=true", f"output={output}", grid=grid)
    assert grid.of(CountByDay)[0].sent.dtype == np.uint64  # masked
    assert outcome.result["roles_at_sites"]["birch"]["time"] == "time"
    local = f"data.path={tmp_path}/*.csv", "data.label=fraud", "share_risk=true"
    simulated = federate(*local, *SETTINGS, *QUICK)
    assert outcome.model.spec.agreed.risk == simulated.model.spec.agreed.risk
    assert outcome.result["test"]["rows"] == pytest.approx(simulated.result["test"]["rows"], abs=3)
    [folder] = [path.parent for path in tmp_path.glob("birch/runs/*/scorecard.json")]
    assert json.loads((folder / "scorecard.json").read_bytes())["payments"]["thresholds"]

    for config in sites:
        own = EXPORT[EXPORT["bank"] == config["name"]].drop(columns="bank")
        own.to_csv(config["data.path"], index=False)
    coordinate(recorder(3, sites), compose([f"resume={output}"]).but(refresh=True))
    at_server, at_site = (ModelSpec.load(path / "model").agreed.risk for path in (output, folder))
    assert at_site == at_server
    assert fl_app.load(folder).model.shared.spec.agreed.risk == at_server
    assert at_site["until"] == outcome.model.spec.agreed.risk["until"] + 15


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"share-risk": "category"}, 'birch refuses.*share-risk = "merchant"'),
        ({"data.time": "settled"}, "birch refuses.*data.time=time"),
        ({"data.drop": "card"}, "birch refuses.*does not share"),
    ],
)
def test_a_site_refuses_what_it_has_not_agreed_to(sites, recorder, federate, change, message):
    sites[1] |= change
    with pytest.raises(UserError, match=message):
        federate(*DEPLOYED, *SETTINGS, "share_risk=true", grid=recorder(3, sites))


@pytest.mark.slow
def test_times_may_be_unix_times_but_not_a_spreadsheets_days(tmp_path):
    def hours(times):
        data = saved(tmp_path, EXPORT.assign(time=times))
        return load_population(compose([*data, *SETTINGS])).rows["time: hour"]

    unix = EXPORT["time"].astype("int64")
    assert np.array_equal(hours(unix), hours(EXPORT["time"]))
    for units in 10**3, 10**6, 10**9:
        assert np.array_equal(hours(unix * units), hours(EXPORT["time"]))
    with pytest.raises(UserError, match="history needs dates"):
        hours(unix / DAY + 25_569)


def test_a_stray_date_does_not_move_the_end_of_the_export(federate, tmp_path):
    stray = EXPORT.head(1).assign(time="2042-01-01 00:00:00")
    ends = []
    for frame in (EXPORT, pd.concat([EXPORT, stray])):
        given = *saved(tmp_path, frame), *SETTINGS, "share_risk=true", "rounds=1"
        last_tested = dealt(load_population(compose(given)), Split.TEST).times.max()
        ends.append((last_tested, federate(*given).model.spec.agreed.risk["until"]))
    assert ends[0] == ends[1]
