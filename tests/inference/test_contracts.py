"""A row's score depends on that row alone, and an unreadable cell is never scored."""

import subprocess
import sys
from datetime import time
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fl_app
from fl_app.config.data import Data
from fl_app.data.contracts import settle
from fl_app.errors import UserError
from fl_app.inference import file_scoring
from fl_app.jobs.journeys.event_log import read_events
from fl_app.tasks.encoders.column import columns_of

DATA = Path(__file__).parents[2] / "data"
SORT_CODES = ["20-10-15", "30-11-22", "09-01-28", "40-47-84"]


def payments(rows=900):
    """Generated. Each column says something about the label, and each invites a misreading."""
    rng = np.random.default_rng(0)
    amount, hour = rng.integers(1, 900_000, rows) / 100, rng.integers(0, 12, rows)
    amount[::3] = amount[::3].round(-2)
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 360, rows), "D")
    code, version = rng.choice(SORT_CODES, rows), rng.choice(["3.1", "3.10", "4"], rows)
    risk = amount / 3000 + 2 * (hour == 2) + 2 * (code == SORT_CODES[0]) + 2 * (version == "3.10")
    german = str.maketrans(",.", ".,")
    return pd.DataFrame(
        {
            "amount": [f"{a:,.2f}".removesuffix(".00").translate(german) for a in amount],
            "hour": [f"{h:02}" for h in hour],
            "day": day.strftime("%d/%m/%Y"),
            "sort_code": code,
            "version": version,
            "country": rng.choice(["NO", "SE", "DK"], rows),
            "fraud": (risk + day.month / 12 + rng.normal(size=rows) > 4).astype(int),
        }
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """For each task its run folder, and its training rows as text."""
    folder = tmp_path_factory.mktemp("runs")
    events = pd.read_csv(DATA / "journeys.csv", dtype=str)
    events["time"] = (events["step"].astype(int) + 9).astype(str) + "/01/2024"
    tables = {
        "fraud": (payments(), "data.label=fraud"),
        "spam": (pd.read_csv(DATA / "messages.tsv", sep="\t"), "data.label=label data.text=text"),
        "journey": (
            events[events["step"].astype(int) < 20],
            "data.case=case data.activity=activity data.order=time data.attributes=age,owner",
        ),
    }
    runs = {}
    for task, (frame, roles) in tables.items():
        frame.to_csv(folder / f"{task}.csv", index=False)
        overrides = f"task={task} data.path={folder / task}.csv rounds=15 output={folder / task}"
        runs[task] = fl_app.train(*overrides.split(), *roles.split()).folder, frame
    return runs


@pytest.fixture
def model(trained):
    return fl_app.load(trained["fraud"][0])


@pytest.fixture
def predict(cli, trained):
    def predict(frame, *options, fails=False):
        frame.to_csv("new.csv", index=False)
        paths = f"run={trained['fraud'][0]}", "input=new.csv", "output=out.csv"
        printed = cli("predict", *paths, *options, fails=fails)
        return printed if fails else pd.read_csv("out.csv")

    return predict


def chances(table):
    return table.filter(like="p_").to_numpy()


@pytest.mark.parametrize("task", ["fraud", "spam", "journey"])
def test_a_score_is_the_same_alone_in_any_company_and_from_any_source(cli, trained, task):
    run, frame = trained[task]
    model = fl_app.load(run)
    expected = model.predict(frame)
    units = frame["case"] if task == "journey" else frame.index.to_series()

    @settings(derandomize=True, deadline=None, database=None, max_examples=6)
    @given(st.sets(st.sampled_from(sorted(set(units))), min_size=1, max_size=5), st.randoms())
    def check(chosen, random):
        labels = list(frame.index[units.isin(chosen)])
        random.shuffle(labels)
        some = frame.loc[labels]
        found = [model.predict(some), model.predict(some.to_dict("records"))]
        for name, write in {"a.csv": some.to_csv, "a.xlsx": some.to_excel}.items():
            write(name, index=False)
        some.to_parquet("a.parquet", index=False)
        for name in ("a.csv", "a.xlsx", "a.parquet"):
            cli("predict", f"run={run}", f"input={name}", "output=out.csv")
            found.append(pd.read_csv("out.csv"))
        for table in found:
            np.testing.assert_allclose(chances(table), chances(expected.loc[labels]), atol=1e-5)

    check()


def test_training_stores_each_columns_contract(model):
    contracts = {contract.key: contract for contract in model.model.spec.roles.contracts}
    assert (contracts["amount"].kind, contracts["amount"].decimal) == ("number", ",")
    assert (contracts["day"].kind, contracts["day"].dayfirst) == ("date", True)
    assert {contracts[key].kind for key in ("hour", "sort_code", "version", "country")} == {
        "category"
    }


ROW = {"amount": "7.500", "hour": "02", "day": "01/02/2024"}
ROW |= {"sort_code": "30-11-22", "version": "3.1", "country": "NO"}


@pytest.mark.parametrize(
    "same",
    [
        *({"amount": amount} for amount in (7500, "7500", "7,500.00", "7.500,00 €")),
        *({"hour": hour} for hour in (2, 2.0, "2")),
        *({"day": day} for day in ("2024-02-01", pd.Timestamp("2024-02-01"), "1 Feb 2024")),
        *({"version": version} for version in (3.1, "3,1")),
        {"country": " no"},
    ],
)
def test_a_cell_keeps_its_meaning_in_another_spelling(model, same):
    expected = chances(model.predict(ROW))
    for rows in ROW | same, pd.DataFrame([ROW | same]):
        np.testing.assert_allclose(chances(model.predict(rows)), expected, atol=1e-6)


@pytest.mark.parametrize("other", [{"version": "3.10"}, {"sort_code": "20-10-15"}])
def test_codes_that_look_alike_differ(model, other):
    row = ROW | {"amount": 3000, "hour": "05"}
    assert model.predict(row | other)["p_1"][0] > model.predict(row)["p_1"][0] + 0.05


@pytest.mark.parametrize(
    ("cell", "setting"),
    [({"amount": "12.5"}, "data.decimal=,"), ({"day": "02/13/2024"}, "data.dayfirst=true")],
)
def test_a_contradiction_beside_ambiguous_cells_stops_in_any_chunk(
    model, predict, monkeypatch, cell, setting
):
    plain = ROW | {"amount": "5", "day": "2024-01-01"}
    frame = pd.DataFrame([ROW, *[plain] * 30, plain | cell])
    monkeypatch.setattr(file_scoring, "_ROWS_AT_ONCE", 10)
    assert setting in predict(frame, fails=True)
    with pytest.raises(UserError, match=setting):
        model.predict(frame.to_dict("records"))
    assert len(predict(frame[1:])) == 31
    assert predict(frame, setting)["p_1"][0] == pytest.approx(model.predict(ROW)["p_1"][0], 1e-5)


@pytest.mark.parametrize(
    "cell",
    [
        *({"amount": text} for text in ("abc", "950.10 PLN", "$", "no", "n/a", "#DIV/0!", np.inf)),
        *({"amount": text} for text in (".", "9:50")),
        *({"day": day} for day in ("32/01/2024", 45322, "2024-02-01 10:00 IST")),
    ],
)
def test_an_unreadable_cell_gets_a_note_and_no_score(model, predict, monkeypatch, cell):
    rows = [*[ROW] * 5, ROW | cell]
    monkeypatch.setattr(file_scoring, "_ROWS_AT_ONCE", 2)
    for table in model.predict(rows), predict(pd.DataFrame(rows)):
        assert table["problem"].notna().tolist() == [False] * 5 + [True]
        assert table["problem"][5].startswith(f'{next(iter(cell))}: "')
        assert table.drop(columns="problem").isna().all(axis=1).tolist() == [False] * 5 + [True]


def test_a_private_model_takes_a_marker_for_a_blank_only_where_it_counted_blanks(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.lognormal(4, 1, (3000, 2)).round(2), columns=["amount", "km"])
    frame = frame.assign(km=frame["km"].where(frame.index % 2 == 0), fraud=frame["amount"] > 99)
    settings = "data.label=fraud", "dp=record", "rounds=1", f"output={tmp_path / 'run'}"
    model = fl_app.load(fl_app.train(*settings, data=frame).folder)
    table = model.predict([{"amount": "n/a", "km": 3}, {"amount": 950, "km": "n/a"}])
    assert table["problem"].notna().tolist() == [True, False]


def test_a_private_model_notices_a_word_among_numbers_that_the_noise_hid(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"amount": rng.lognormal(4, 9, 200).round(9), "fraud": [0, 1] * 100})
    frame["shop"] = [f"shop {number}" for number in range(200)]
    settings = "data.label=fraud", "dp=record", "rounds=1", f"output={tmp_path / 'run'}"
    model = fl_app.load(fl_app.train(*settings, data=frame).folder)
    assert all(column.hidden for column in columns_of(model.model.spec.agreed).values())
    table = model.predict([{"amount": cell, "shop": "new"} for cell in (950, "abc", None)])
    assert table["problem"].notna().tolist() == [False, True, True]


@pytest.mark.parametrize(("no", "yes"), ["NY", "ft"])
def test_a_private_model_takes_booleans_for_its_two_letters(tmp_path, no, yes):
    rng = np.random.default_rng(0)
    frauds = rng.integers(0, 2, 3000)
    frame = pd.DataFrame({"abroad": np.where(frauds, yes, no), "z": rng.normal(size=3000)})
    settings = "data.label=y", "dp=record", f"output={tmp_path}/run"
    model = fl_app.load(fl_app.train(*settings, data=frame.assign(y=frauds)))
    scores = model.predict([{"abroad": cell, "z": 0} for cell in (yes, True, no, False)])["p_1"]
    assert scores[0] == scores[1] > scores[2] == scores[3]


def test_activities_that_pandas_made_numbers_of_still_match(tmp_path):
    steps = ["010", "020", "3.50"] * 60
    log = pd.DataFrame({"case": np.arange(180) // 3, "activity": steps})
    roles = "task=journey", "data.case=case", "data.activity=activity", "rounds=2"
    model = fl_app.load(fl_app.train(*roles, f"output={tmp_path / 'run'}", data=log))
    as_numbers = log.astype({"activity": float})
    pd.testing.assert_frame_equal(model.predict(as_numbers), model.predict(log))


@pytest.mark.parametrize(
    ("known", "other", "given"),
    [
        ("L'Aquila", "Roma", "L’Aquila"),
        ("L’Aquila", "Roma", "L'Aquila"),
        ("t", "f", True),
        ("N", "Y", False),
        ("+234", "+44", 234),
        ("1,000", "2,000", 1000),
        ("19%", "7%", 0.19),
        ("02:00", "09:00", time(2)),
        ("20-10-15", "40-47-84", pd.Timestamp("2015-10-20")),
        ("3.1", "4.7", np.float32(3.1)),
        (np.float32(0.1), np.float32(4.7), "0.1"),
        (Decimal("7995.0000000000"), Decimal("0E-10"), 7995),
    ],
)
def test_a_category_matches_what_programs_make_of_it(tmp_path, known, other, given):
    noise = np.random.default_rng(0).normal(size=400)
    frame = pd.DataFrame({"code": [known, other] * 200, "z": noise, "y": [1, 0] * 200})
    settings = "data.label=y", "data.categories=code", "model=linear", f"output={tmp_path}/run"
    model = fl_app.load(fl_app.train(*settings, data=frame))

    def score(rows):
        return model.predict(rows)["p_1"][0]

    own = score(frame[:1].assign(z=0))
    assert own > score({"code": "x", "z": 0}) + 0.05
    for rows in {"code": given, "z": 0}, pd.DataFrame({"code": [given], "z": 0}):
        assert score(rows) == pytest.approx(own)


@pytest.mark.parametrize("times", [1, 200])
def test_another_rows_spelling_of_a_key_changes_no_score(model, times):
    capitals = {key.title(): cell for key, cell in ROW.items()}
    scored = model.predict([capitals, ROW] * times)
    np.testing.assert_allclose(scored["p_1"], model.predict(ROW)["p_1"][0], atol=1e-6)


def test_the_example_of_an_unknown_zone_is_a_cell_with_that_zone(cli):
    days = pd.date_range("2024-01-01", periods=360, tz="Europe/Dublin").strftime("%F %T %Z")
    pd.DataFrame({"when": days, "y": [0, 1] * 180}).to_csv("a.csv", index=False)
    printed = cli("inspect", "data.path=a.csv", "data.label=y")
    assert 'IST" that are read as text' in " ".join(printed.split())


def test_a_new_category_is_no_problem(model):
    assert "problem" not in model.predict(ROW | {"country": "FI", "hour": "x"})


@pytest.mark.parametrize("name", ["amount", "day", "country"])
def test_a_blank_gets_a_note_where_training_had_none(model, predict, name):
    rows = [ROW, ROW | {name: None}]
    for table in model.predict(rows), predict(pd.DataFrame(rows)):
        assert table["p_1"].notna().all()
        assert table["problem"].isna().tolist() == [True, False]
        assert table["problem"][1].startswith(f"{name}: blank")
    assert "problem" not in model.predict(pd.DataFrame(rows).drop(columns=name), lacks=name)


@pytest.mark.parametrize(("blanks", "noted"), [(3, True), (60, False)])
def test_a_blank_gets_no_note_if_training_had_enough_to_learn_from(tmp_path, blanks, noted):
    frame = payments()
    frame.loc[: blanks - 1, "amount"] = None
    run = fl_app.train("data.label=fraud", "rounds=1", f"output={tmp_path / 'run'}", data=frame)
    table = fl_app.load(run.folder).predict([ROW | {"amount": cell} for cell in (None, "n/a")])
    assert table["p_1"].notna().all()
    assert ("problem" in table) == noted


def test_a_kept_column_does_not_take_a_results_name(predict):
    table = predict(pd.DataFrame([ROW | {"prediction": "a", "p_1": "b"}]), "keep=prediction,p_1")
    assert list(table) == ["prediction (input)", "p_1 (input)", "prediction", "p_0", "p_1"]


def test_codes_stay_codes_in_a_run_that_starts_from_the_model(federate, trained, tmp_path):
    run, frame = trained["fraud"]
    frame[frame["hour"] >= "10"].to_csv(tmp_path / "a.csv", index=False)
    outcome = federate(f"data.path={tmp_path / 'a.csv'}", f"init={run}", "rounds=1")
    assert {c.key: c.kind for c in outcome.model.spec.roles.contracts}["hour"] == "category"


def test_training_and_inspect_count_the_cells_that_do_not_fit(cli):
    frame = payments(300)
    frame.loc[[7, 9], "amount"] = "ask Bo"
    frame.to_csv("a.csv", index=False)
    printed = " ".join(cli("inspect", "data.path=a.csv", "data.label=fraud").split())
    assert 'but 2 of its cells do not, such as "ask Bo"' in printed
    assert '2 unfit, such as "ask Bo"' in printed


@pytest.mark.parametrize(("centre", "zeros"), [(1.7e9, 0), (-1.7e12, 0), (1.7e9, 40)])
def test_large_numbers_that_differ_little_keep_their_information(federate, tmp_path, centre, zeros):
    rng = np.random.default_rng(0)
    offset = rng.integers(-100, 100, 2000)
    frame = pd.DataFrame({"x": centre + offset, "y": offset + rng.normal(0, 20, 2000) > 0})
    frame.loc[frame.index < zeros, "x"] = 0
    frame.to_csv(tmp_path / "a.csv", index=False)
    result = federate(f"data.path={tmp_path / 'a.csv'}", "data.label=y").result
    assert result["test"]["auc"] > 0.95


@pytest.mark.parametrize("part", ["weights.safetensors", "schema.json"])
def test_a_damaged_model_is_refused(model, tmp_path, part):
    model.model.save(tmp_path / "model")
    fl_app.load(tmp_path)
    content = (tmp_path / "model" / part).read_bytes()
    changed = content.replace(b'"decimal":","', b'"decimal":"."', 1)
    (tmp_path / "model" / part).write_bytes(
        changed if "json" in part else content[:-64] + bytes(64)
    )
    with pytest.raises(UserError, match="damaged"):
        fl_app.load(tmp_path)


@pytest.mark.slow
def test_predicting_imports_neither_hydra_nor_flower(trained, tmp_path):
    run = trained["fraud"][0]
    arguments = ["predict", f"run={run}", f"input={run}.csv", f"output={tmp_path / 'out.csv'}"]
    script = (
        f"import sys; from fl_app.__main__ import main; assert not main({arguments}); "
        "assert not {'hydra', 'flwr'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def fitted(folder, data, *settings):
    path, frame = ([], data) if isinstance(data, pd.DataFrame) else ([f"data.path={data}"], None)
    run = fl_app.train(*path, *settings, "rounds=5", f"output={folder / 'run'}", data=frame)
    return fl_app.load(run.folder)


def notes(model, rows):
    return model.predict(rows).reindex(columns=["problem"])["problem"].notna().tolist()


def test_a_private_model_notices_a_new_word_beside_common_ones(tmp_path):
    amounts = np.random.default_rng(0).lognormal(4, 1, 5000).round(2)
    frame = pd.DataFrame({"amount": amounts.astype(str), "y": amounts > 99})
    frame.loc[::10, "amount"], frame.loc[1::10, "amount"] = "pending", "waived"
    model = fitted(tmp_path, frame, "data.label=y", "dp=record")
    rows = [{"amount": cell} for cell in (950, "pending", "waived", "950 PLN")]
    assert notes(model, rows) == [False, False, False, True]


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("task", ["fraud", "journey"])
def test_a_model_that_has_learnt_from_a_clock_takes_no_other_number(tmp_path, task, private):
    times = 1_704_067_200 + 4000 * np.arange(3000)
    frame = pd.DataFrame({"time": times, "case": times // 12_000, "step": list("abc") * 1000})
    frame["y"] = times % 86_400 > 70_000
    roles = ["task=journey", "data.case=case", "data.activity=step", "data.order=time"]
    if task == "fraud":
        roles = ["data.label=y", "data.time=time", "data.drop=case"]
        roles += ["split.validation_from=1713000000", "split.test_from=1714500000"]
    model = fitted(tmp_path, frame, *roles, "dp=record" if private else "dp=none")
    cells = [1_722_553_200, 1_722_553_200_000, 45505.958, 20240801230000, "no"]
    rows = [{"time": cell, "case": case, "step": "a"} for case, cell in enumerate(cells)]
    assert notes(model, rows) == [False, False, True, True, True]
    assert [notes(model, row)[0] for row in rows] == notes(model, rows)


@pytest.mark.parametrize("spelled", ["int64", "str"])
def test_nanoseconds_are_times_and_no_ids(spelled):
    times = pd.Series(pd.date_range("2024-01-01", periods=60, freq="12h", unit="ns"))
    frame = pd.DataFrame({"time": times.astype("int64").astype(spelled), "case": 1, "step": "a"})
    data = Data(case="case", activity="step", order="time", raw=False)
    data = data.but(contracts=settle(frame, ["time"], data))
    np.testing.assert_allclose(read_events(frame, data, "log").clock, 19_723 + np.arange(60) / 2)


def test_a_spreadsheets_error_is_no_new_category(model):
    assert model.predict(ROW | {"country": "#REF!"})["problem"][0].startswith('country: "#REF!"')


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("gb18030", "转账 北京 上海 广州 深圳 消费 餐饮 超市 微信 支付宝"),
        ("cp932", "振込 東京 大阪 名古屋 コンビニ 福岡 現金 札幌 クレジットカード 口座振替"),
    ],
)
def test_one_row_is_read_in_the_code_page_of_training(cli, tmp_path, encoding, words):
    frame = pd.DataFrame({"kind": words.split() * 50, "n": np.arange(500) % 7 + 2})
    frame.assign(y=frame.index % 10 == 0).to_csv("a.csv", index=False, encoding=encoding)
    fitted(tmp_path, "a.csv", "data.label=y")
    for saved_as in encoding, "utf-8":
        frame[:1].to_csv("new.csv", index=False, encoding=saved_as)
        cli(
            "predict",
            f"run={tmp_path / 'run'}",
            "input=new.csv",
            f"output={saved_as}.csv",
            "keep=kind",
        )
        assert pd.read_csv(f"{saved_as}.csv")["kind"][0] == frame["kind"][0]


def test_bands_sparse_columns_and_nested_dicts_are_trained_on_and_scored(tmp_path):
    numbers = np.random.default_rng(0).integers(1, 99, 300)
    frame = pd.DataFrame({"pay": [{"sum": {"net": int(n)}} for n in numbers], "y": numbers > 60})
    frame["band"] = pd.cut(numbers, [0, 30, 60, 99])
    frame["odd"] = pd.arrays.SparseArray(numbers % 2 == 1)
    model = fitted(tmp_path, frame, "data.label=y")
    assert set(model.model.spec.agreed.columns) == {"band", "odd", "pay.sum.net"}
    rows, expected = frame.to_dict("records"), model.predict(frame)["p_true"]
    assert expected.nunique() > 1 and "problem" not in model.predict(frame)
    np.testing.assert_allclose(model.predict(rows)["p_true"], expected)
    np.testing.assert_allclose(model.predict(rows[0])["p_true"], expected[0])


def test_files_in_several_code_pages_leave_the_model_none(tmp_path):
    (tmp_path / "sites").mkdir()
    for encoding, cities in ("gb18030", ["北京", "上海"]), ("cp1252", ["Genève", "Bern"]):
        frame = pd.DataFrame({"city": cities * 99, "n": np.arange(198) % 7, "y": [0, 1] * 99})
        frame.to_csv(tmp_path / "sites" / f"{encoding[::-1]}.csv", index=False, encoding=encoding)
    assert fitted(tmp_path, tmp_path / "sites", "data.label=y").scorer().reading.code_page is None


@pytest.mark.parametrize("ending", ["xlsx", "parquet"])
def test_kept_ids_keep_their_digits(cli, trained, ending):
    ids = pd.array([10_000_000_001, 4_111_111_111_111_110, None], "Int64")
    frame = pd.DataFrame([ROW] * 3).assign(id=ids)
    (frame.to_excel if ending == "xlsx" else frame.to_parquet)(f"new.{ending}", index=False)
    cli("predict", f"run={trained['fraud'][0]}", f"input=new.{ending}", "output=o.csv", "keep=id")
    assert pd.read_csv("o.csv", dtype=str)["id"][:2].tolist() == [str(ids[0]), str(ids[1])]


@pytest.mark.parametrize("tags", [[], ["a", "b"], {"a": 1, "b": 2}])
def test_a_dict_with_an_unused_list_is_one_row(model, tags):
    pd.testing.assert_frame_equal(model.predict(ROW | {"tags": tags}), model.predict(ROW))


def test_a_text_that_a_spreadsheet_has_lost_is_not_scored(trained):
    model = fl_app.load(trained["spam"][0])
    table = model.predict(["win", "", "#NAME?"])
    assert table["problem"].notna().tolist() == [False, True, True]
    assert table["prediction"].notna().tolist() == [True, True, False]


def test_a_series_that_has_the_texts_column_is_one_row(trained):
    assert len(fl_app.load(trained["spam"][0]).predict(pd.Series({"Text": "win", "n": 1}))) == 1


def test_a_run_from_an_earlier_model_stops_at_text_for_numbers(trained, tmp_path):
    run, frame = trained["fraud"]
    with pytest.raises(UserError, match='"amount" of the new data holds text'):
        fitted(tmp_path, frame.assign(amount=frame["amount"] + " PLN"), f"init={run}")


def test_long_sequence_numbers_order_events_exactly():
    frame = pd.DataFrame(
        {"n": 1_750_000_000_000_000_000 + np.array([2, 0, 1]), "step": list("cab")}
    )
    data = Data(case="case", activity="step", order="n", raw=False)
    assert list(read_events(frame.assign(case=1), data, "log").activities) == list("abc")


def test_a_series_of_texts_is_no_row_where_columns_are_numbered(trained, tmp_path):
    frame = trained["spam"][1][["label", "text"]].set_axis([0, 1], axis=1)
    model = fitted(tmp_path, frame, "task=spam", "data.label=0", "data.text=1")
    assert len(model.predict(frame[1])) == len(frame)


@pytest.mark.parametrize("words", [["claim", "withdrew"], ["multiple", "no", "yes"]])
def test_words_that_share_a_bucket_with_yes_and_no_stay_categories(tmp_path, words):
    frame = pd.DataFrame(
        {"x": words * 200, "z": np.random.default_rng(0).normal(size=200 * len(words))}
    )
    model = fitted(tmp_path, frame.assign(y=frame["x"] == words[0]), "data.label=y", "model=linear")
    own, *others = model.predict([{"x": word, "z": 0} for word in [*words, "new"]])["p_true"]
    assert own > max(others) + 0.2


def test_a_column_of_two_large_numbers_keeps_its_scale(tmp_path):
    frame = pd.DataFrame(
        {"x": [0, 50_000, 50_000] * 100, "z": np.arange(300) % 7, "y": [0, 1] * 150}
    )
    model = fitted(tmp_path, frame, "data.label=y")
    assert columns_of(model.model.spec.agreed)["x"].number[1] > 10_000
