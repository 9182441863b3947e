"""Notes on rows that are written unlike those of training. All data is generated."""

import numpy as np
import pandas as pd
import pytest

import fl_app
from fl_app.config.column_contract import Known
from fl_app.data.codes import hash_words, other_spellings
from fl_app.data.marks import CLOCK, DAY, OFFSET, new_marks
from fl_app.data.records import Cells

ROW = {"time": "2024-03-05 14:10:00", "price": "€12.50", "rate": "7%", "count": 3, "tip": 1.5}


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 10**7, 400), "s")
    return pd.DataFrame(
        {
            "time": times.astype(str),
            "price": [f"€{price:.2f}" for price in random.uniform(1, 99, 400)],
            "rate": [f"{rate}%" for rate in random.integers(2, 30, 400)],
            "count": random.integers(0, 9, 400),
            "tip": np.where(random.random(400) < 0.3, np.nan, random.random(400)),
            "y": (times.hour < 6).astype(int),
        }
    )


def trained(folder, data, *settings):
    run = fl_app.train("data.label=y", "rounds=3", f"output={folder}/run", *settings, data=data)
    return fl_app.load(run.folder)


@pytest.fixture(scope="module")
def model(table, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("doubts"), table, "task=fraud", "data.time=time")


@pytest.mark.parametrize("others", [0, 200])
@pytest.mark.parametrize(
    ("column", "cell", "note"),
    [
        ("time", "2024-03-05T14:10:00+08:00", "an offset"),
        ("time", "2024-03-05", "no time of day"),
        ("time", "2024-03-05 00:00:00", None),
        ("price", "¥1250", "the currency ¥"),
        ("price", "12.50 USD", "the currency $"),
        ("price", "12.50 EUR", None),
        ("price", "12.5", None),
        ("count", "3%", "a percent sign"),
        ("rate", "7", "no percent sign"),
        ("rate", "0.07", None),
    ],
)
def test_a_mark_that_training_never_saw_gets_a_note(model, others, column, cell, note):
    usual = {name: str(value) for name, value in ROW.items()}
    results = model.predict([usual | {column: cell}] + [usual] * others)
    assert results["p_1"].notna().all()
    if note:
        assert results["problem"][0].startswith(f"{column}: has {note}")
        assert results["problem"].count() == 1
    else:
        assert "problem" not in results


def test_times_with_a_zone_get_a_note_in_a_dataframe(model, table):
    times = pd.to_datetime(table["time"])
    assert "problem" not in model.predict(table.assign(time=times))
    zoned = model.predict(table.assign(time=times.dt.tz_localize("Asia/Singapore")))
    assert zoned["problem"].str.contains("offset").all()


@pytest.mark.parametrize(
    ("cell", "mark"),
    [
        ("31.01.2024", DAY),
        ("Jan 31, 2024", DAY),
        ("31JAN2024", DAY),
        ("31.01.2024 14.05.09", CLOCK),
        ("2024-01-31-14.05.09", CLOCK),
        ("1/31/2024 2:05 PM", CLOCK),
        ("20240131T140509", CLOCK),
        ("20240131T140509Z", OFFSET),
        ("1/31/2024 2:05 PM EST", OFFSET),
        ("2024-01-31 14:05:09.250 -0500", OFFSET),
        ("2024-01-31 14:05 GMT+2", OFFSET),
        ("1/31/2024 12:00:00 AM", None),
        ("1706709909.5", None),
    ],
)
def test_a_date_has_the_same_mark_alone_and_in_a_column(cell, mark):
    known = (CLOCK,) if mark == DAY else (DAY,)
    for column in (Cells("t", [cell]), pd.Series([cell]), pd.Series([cell], dtype=object)):
        assert list(new_marks(column, known)) == ([(0, mark)] if mark else [])


@pytest.mark.parametrize("apart", [False, True])
def test_mixed_currencies_in_training_get_a_warning(table, tmp_path, caplog, apart):
    parts = {"a": table[:200], "b": table[200:].replace("€", "£", regex=True)}
    trained(tmp_path, parts if apart else pd.concat(parts), "task=fraud")
    assert '"price" mixes the currencies £ and €' in caplog.text


@pytest.mark.parametrize("others", [1, 200])
def test_a_misspelt_key_among_several_dicts_gets_a_note(model, others):
    without = {name: cell for name, cell in ROW.items() if name != "tip"}
    results = model.predict([without | {"tpi": 1, "tipp": 2}, without] + [ROW] * others)
    assert 'is "tipp" a misspelling' in results["problem"][0]
    assert results["problem"].count() == 1


@pytest.mark.parametrize("blanks", [0, 30])
def test_an_empty_text_gets_a_note_unless_training_had_many(tmp_path, samples, blanks):
    messages = pd.read_csv(samples / "messages.tsv", sep="\t")[:300].rename(columns={"label": "y"})
    messages.loc[: blanks - 1, "text"] = [" " * n for n in range(blanks)]
    messages["group"] = range(300)  # or all blank texts would share a split
    model = trained(tmp_path, messages, "task=spam", "data.text=text", "data.group=group")
    results = model.predict(["see you", "", " ", "\u200b "])
    assert ("problem" in results) == (not blanks)
    assert blanks or results["problem"].notna().tolist() == [False, True, True, True]

    cut = ["win a prize \ud83d", "hello"]
    for rows in (cut, cut * 40, {"text": cut}, pd.Series(cut, dtype=object)):
        assert model.predict(rows)["p_spam"][0] == model.predict(["win a prize ?"])["p_spam"][0]


@pytest.mark.parametrize("items", [["a", "b"], [1, 20]])
def test_an_older_model_finds_its_lists_as_numpy_printed_them(items):
    codes = set(hash_words([" ".join(str(np.array(items)).split())]).tolist())
    assert other_spellings(str(items), Known(frozenset(codes), 32)) == codes
