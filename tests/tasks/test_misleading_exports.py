"""Exports that would mislead: overlapping ones, late labels, and cases that cross clients."""

import numpy as np
import pandas as pd
import pytest

import fl_app
from fl_app.config.compose import compose
from fl_app.data.transactions import transactions
from fl_app.tasks.population import load_population

EXPORT = transactions(4000)
PAYMENTS = "data.label=fraud", "data.time=time", "data.entity=card", "data.amount=amount"
EVENTS = "task=journey", "data.case=case", "data.activity=activity", "data.order=time"


@pytest.fixture
def read(tmp_path_factory):
    """The population of one or several tables."""

    def population(tables, *settings):
        folder = tmp_path_factory.mktemp("export")
        for number, table in enumerate(tables):
            table.to_csv(folder / f"part {number}.csv", index=False)
        return load_population(compose([f"data.path={folder}", *settings]))

    return population


@pytest.mark.parametrize("one_file", [True, False])
def test_overlapping_payments_train_as_the_clean_export_does(read, caplog, one_file):
    settings = *PAYMENTS, "data.client=bank", "data.counterparty=merchant"
    parts = [EXPORT[:2500], EXPORT[1500:]]
    clean = read([EXPORT], *settings)
    assert "overlapping" not in caplog.text
    found = read([pd.concat(parts)] if one_file else parts, *settings)
    assert "1,000 payments" in caplog.text
    assert np.array_equal(found.bounds, clean.bounds)
    for key in clean.rows.columns:
        assert np.array_equal(found.rows[key], clean.rows[key]), key


def test_payments_that_differ_in_one_cell_or_have_coarse_times_all_count(read, caplog):
    twice = pd.concat([EXPORT, EXPORT[:500]])
    assert len(read([twice.assign(id=range(4500))], *PAYMENTS).rows) == 4500
    assert "repeat" not in caplog.text
    assert "payments have the same entity, amount and second" in caplog.text
    assert len(read([twice.assign(time=twice["time"].dt.floor("min"))], *PAYMENTS).rows) == 4500
    assert "500 payments repeat another in every cell. They all count" in caplog.text


def test_row_names_do_not_hide_repeats(read):
    twice = pd.concat([EXPORT, EXPORT[:500]], ignore_index=True).reset_index(names="")
    assert len(read([twice], *PAYMENTS).rows) == 4000


def test_repeated_payments_count_once_in_scoring(cli, monkeypatch):
    run = fl_app.train(*PAYMENTS, "model=linear", "rounds=5", "output=run", data=EXPORT)
    model, earlier, new = fl_app.load(run), EXPORT[:3900], EXPORT[3900:]
    expected = np.tile(model.predict(new, history=earlier)["p_1"], 2)
    earlier, new = pd.concat([earlier, earlier[-900:]]), pd.concat([new, new])
    earlier.to_csv("earlier.csv", index=False)
    new.to_csv("new.csv", index=False)
    monkeypatch.setattr("fl_app.inference.file_scoring._ROWS_AT_ONCE", 150)
    assert "counts once" in cli(
        "predict", "run=run", "input=new.csv", "history=earlier.csv", "output=out.csv"
    )
    for found in (
        pd.read_csv("out.csv"),
        model.predict(new, earlier),
        model.live(earlier).predict(new),
    ):
        np.testing.assert_allclose(found["p_1"], expected, rtol=1e-5)


def test_repeated_events_count_once(read, claims, caplog):
    clean, found = (read([log], *EVENTS) for log in (claims, pd.concat([claims, claims[:900]])))
    assert "900 events repeat" in caplog.text and "tie in" not in caplog.text
    assert np.array_equal(found.rows.labels, clean.rows.labels)


def test_equal_events_with_only_a_day_all_count_beside_exact_times(read, claims):
    checks = claims["activity"] == "check"
    log = claims.assign(time=claims["time"].mask(checks, claims["time"].dt.floor("D")))
    assert log.duplicated().any()
    distinct = log.assign(id=range(len(log)))
    assert len(read([log], *EVENTS).rows) == len(read([distinct], *EVENTS).rows)


def test_a_repeated_event_gets_the_answer_of_its_original(cli, train_claims, claims):
    run = train_claims("data.attributes=clerk")
    model, events = fl_app.load(run), claims[claims["case"] == "c1"]
    expected = np.tile(model.predict(events).filter(like="p_"), (2, 1))
    twice = pd.concat([events, events])
    for found in model.predict(twice), model.live().predict(twice):
        np.testing.assert_allclose(found.filter(like="p_"), expected, atol=1e-6)
    # With an id of their own they are different events, though the model does not read it.
    distinct = twice.assign(id=range(len(twice)))
    distinct.to_csv("log.csv", index=False)
    cli("predict", f"run={run.folder}", "input=log.csv", "output=out.csv")
    whole = model.predict(distinct).filter(like="p_")
    assert not np.allclose(whole, expected, atol=1e-3)
    for found in pd.read_csv("out.csv"), model.live().predict(distinct):
        np.testing.assert_allclose(found.filter(like="p_"), whole, atol=1e-5)


def test_an_unknown_activity_gets_a_note(train_claims, claims):
    events = claims[claims["case"] == "c1"][:3]
    events = events.assign(activity=[events["activity"].iloc[0], "escalate", "check"])
    scored = fl_app.load(train_claims("data.attributes=clerk")).predict(events)
    first, unknown, later = scored["problem"].fillna("")
    assert not first and '"escalate"' in unknown and "a recent one" in later
    assert scored["prediction"].notna().all()


@pytest.mark.parametrize(("delay", "warns"), [(None, True), ("2d", True), ("30d", False)])
def test_labels_that_are_missing_at_the_end_are_pointed_out(read, caplog, delay, warns):
    random = np.random.default_rng(0)
    export = EXPORT.assign(fraud=random.random(len(EXPORT)) < 0.08)
    settings = *PAYMENTS, *([f"data.label_delay={delay}"] if delay else [])
    read([export], *settings)
    assert "incomplete" not in caplog.text
    ages = (export["time"].max() - export["time"]).dt.days
    read([export.assign(fraud=export["fraud"] & (ages > random.uniform(10, 28, 4000)))], *settings)
    assert ("look incomplete" in caplog.text) == warns


@pytest.mark.parametrize("as_files", [True, False])
def test_cases_that_cross_clients_are_told_from_ids_that_recur(read, claims, caplog, as_files):
    def warns(first, second):
        caplog.clear()
        if as_files:
            read([first, second], *EVENTS, "data.classes=file,check,pay,refuse,close")
        else:
            both = pd.concat([first.assign(org="a"), second.assign(org="b")])
            read([both], *EVENTS, "data.client=org")
        return "cross organisations" in caplog.text

    is_early = claims["activity"].isin(["file", "check"])
    assert warns(claims[is_early], claims[~is_early])
    names = claims["case"].unique()
    shuffled = dict(zip(names, np.random.default_rng(0).permutation(names), strict=True))
    assert not warns(claims, claims.assign(case=claims["case"].map(shuffled)))
