import numpy as np
import pandas as pd
import pytest
import torch

import fl_app
from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.jobs.text.vocabulary import hashed_texts, padded, word_checksums, words
from fl_app.tasks.population import load_population


@pytest.fixture
def load(tmp_path):
    def load(frame, *overrides):
        frame.to_csv(tmp_path / "table.csv", index=False)
        return load_population(compose([f"data.path={tmp_path / 'table.csv'}", *overrides]))

    return load


def positions(population, part):
    return population.rows.positions[population.span(part)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("WIN £1,000 at www.x.example/a !", ["win", "<amount>", "at", "<url>", "!"]),
        ("call 09061701461 by 5", ["call", "<11 digits>", "by", "5"]),
        ("Привет, мир", ["привет", "мир"]),
        ("免费 नमस्ते", ["免", "费", "नमस्ते"]),
    ],
)
def test_words(text, expected):
    assert words(text) == expected


def test_repeated_texts_share_a_split(load):
    texts = [f"word{number // 10} {'x' * (number % 10)}x" for number in range(200)]
    frame = pd.DataFrame({"text": texts + [f" {t.upper()}" for t in texts], "y": [0, 1] * 200})
    population = load(frame, "data.text=text", "data.label=y")
    for part in Split:
        assert set(np.bincount(positions(population, part) % 200)) == {0, 2}


@pytest.mark.parametrize(("setting", "length"), [("seed=0", 96), ("task.max_words=60", 60)])
def test_the_gru_reads_as_far_as_most_texts_go(federate, tmp_path, caplog, setting, length):
    opening = "dear sir or madam " * 20
    texts = [f"{opening} {('thanks', 'pay')[n % 2]} {n % 97} {n // 97}" for n in range(800)]
    texts[:40] = [f"{text} {opening * 5}" for text in texts[:40]]
    pd.DataFrame({"text": texts, "y": [0, 1] * 400}).to_csv(tmp_path / "a.csv", index=False)
    run = f"data.path={tmp_path}/a.csv", "task=spam", "model=gru", "data.label=y"
    outcome = federate(*run, setting)
    assert ("Many texts go on after 60 words" in caplog.text) == (length == 60)
    assert outcome.model.spec.agreed.encoder["length"] == length
    assert (outcome.result["test"]["auc"] > 0.99) == (length == 96)


def test_hashed_texts_equal_their_words_hashed_one_by_one():
    texts = ["", " a,b  c ", "...", "免费 x " * 4, "one two three four five six seven"]
    found = padded(hashed_texts(texts, 6), 5)
    for row, text in zip(found, texts, strict=True):
        assert row.tolist() == [*word_checksums(words(text)), 0, 0, 0, 0, 0][:5]


def test_time_and_group_decide_the_split_and_are_not_features(load):
    days = pd.date_range("2024-01-01", periods=200).strftime("%d.%m.%Y")
    frame = pd.DataFrame({"day": days, "who": np.arange(200) % 40, "x": np.arange(200) / 7})
    frame["y"] = np.arange(200) % 2
    by_time = load(frame, "data.label=y", "data.time=day", "data.drop=who", "data.raw=true")
    assert sorted(positions(by_time, Split.TEST)) == list(range(160, 200))
    by_group = load(frame, "data.label=y", "data.group=who", "data.drop=day")
    assert sum(len(set(positions(by_group, part) % 40)) for part in Split) == 40
    assert by_time.rows.columns == by_group.rows.columns == ("x",)


@pytest.mark.parametrize("steps", [["10", "9", "100"], ["2/1/2024", "31/12/2023", "1/2/2024"]])
def test_events_are_ordered_by_value(load, steps):
    frame = pd.DataFrame({"case": ["7", "7.0", "７"], "at": steps, "do": ["b", "a", "c"]})
    rows = load(frame, "data.case=case", "data.activity=do", "data.order=at").rows
    assert list(rows.labels) == ["b", "c", "<end>"]


def test_a_journeys_prediction_ignores_later_events(samples, tmp_path):
    model = fl_app.load(fl_app.train("task=journey", "rounds=3", f"output={tmp_path / 'run'}"))
    events = pd.read_csv(samples / "journeys.csv")
    early = events["step"] <= 2
    changed = events.copy()
    changed.loc[~early, ["activity", "income"]] = [1, "high"]
    for other in events[early], changed:
        pd.testing.assert_frame_equal(
            model.predict(other).loc[events.index[early]], model.predict(events)[early], atol=1e-6
        )


def test_dates_become_features(federate, tmp_path):
    days = pd.date_range("2015-01-01", periods=2000)
    pd.DataFrame({"day": days, "y": days.day_of_week >= 5}).to_csv(tmp_path / "a.csv", index=False)
    outcome = federate(f"data.path={tmp_path / 'a.csv'}", "data.label=y", "rounds=5")
    assert outcome.result["test"]["auc"] > 0.99


def test_a_vector_column_works_as_features(federate, tmp_path):
    x = np.random.default_rng(0).normal(size=(900, 3))
    frame = pd.DataFrame({"client_id": np.arange(900) // 9, "x": list(x), "y": x.argmax(axis=1)})
    frame.to_feather(tmp_path / "a.feather")
    roles = "data.label=y", "data.client=client_id"
    result = federate(f"data.path={tmp_path / 'a.feather'}", *roles).result
    assert (result["clients"], result["classes"]) == (100, ["0", "1", "2"])
    assert result["test"]["accuracy"] > 0.85


def test_clients_may_differ_but_not_lack_a_column(federate, tmp_path):
    (tmp_path / "north.csv").write_text("a,b,y\n" + "".join(f"{n},,Ham.\n" for n in range(40)))
    south = "".join(f"{('ham', 'SPAM', 'scam')[n % 3]};k{n % 2};{n},5\n" for n in range(60))
    (tmp_path / "south.csv").write_text("Y; B ;A\n" + south)
    settings = f"data.path={tmp_path}", "data.label=y", "rounds=1"
    assert federate(*settings).result["classes"] == ["ham", "scam", "SPAM"]
    (tmp_path / "west.csv").write_text("a,y\n1,ham\n2,spam\n")
    with pytest.raises(UserError, match=r'(?i)west lacks the column "b" that (north|south) has'):
        federate(*settings)


def test_repeats_do_not_drag_old_rows_into_a_test_by_time(load):
    frame = pd.DataFrame({"day": range(200), "x": list("abcd") * 50, "y": [0, 1] * 100})
    population = load(frame, "data.label=y", "data.time=day")
    assert sorted(positions(population, Split.TEST)) == list(range(160, 200))
    with pytest.raises(UserError, match='the time column "day" is blank in 1 of the rows'):
        load(frame.assign(day=["NA", *range(199)]), "data.label=y", "data.time=day")


def test_clients_may_number_their_cases_alike(cli, load):
    events = [(site, case, site + step) for site in "ab" for case in range(30) for step in "12"]
    frame = pd.DataFrame(events, columns=["site", "case", "do"])
    roles = "data.case=case", "data.activity=do", "data.client=site"
    population = load(frame, *roles)
    assert population.names == ("a", "b")
    assert (population.rows.labels == "<end>").sum() == 60
    cli("train", "data.path=table.csv", *roles, "rounds=20", "output=run")
    cli("predict", "run=run", "input=table.csv", "output=out.csv")
    alone = fl_app.load("run").predict(frame[60:].drop(columns="site"))
    np.testing.assert_allclose(pd.read_csv("out.csv").iloc[60:, 1:], alone.iloc[:, 1:], atol=1e-6)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["1", "2", "3", "NA"], ("1", "2", "3")),
        (["0", "NULL"], ("0",)),
        (["ham", "spam", "\\N", "#N/A"], ("ham", "spam")),
        (["EU", "NA"], ("EU", "NA")),
        (["1", "2", "none"], ("1", "2", "none")),
    ],
)
def test_a_marker_of_no_label_is_no_class(load, labels, classes):
    assert load(pd.DataFrame({"x": 1, "y": labels * 3}), "data.label=y").dataset.classes == classes


@pytest.mark.parametrize(
    ("columns", "setting", "warning"),
    [
        ({"y": ["ham", "spam", "NA"]}, "task=fraud", '"NA" is taken for a class'),
        ({"y": range(60)}, "task=fraud", "60 numbers is taken for a class"),
        ({"x": [f"{n}70 km" for n in range(60)]}, "task=fraud", 'such as "070 km" that are read'),
        ({"x": "ab"}, "data.equal_rows=copies", "only 2 different rows"),
    ],
)
def test_what_would_mislead_is_pointed_out(cli, columns, setting, warning):
    columns = {"x": np.arange(180) / 7, "y": [0, 0, 1]} | columns
    frame = pd.DataFrame({name: np.resize(list(cells), 180) for name, cells in columns.items()})
    frame.to_csv("a.csv", index=False)
    assert warning in cli("inspect", "data.path=a.csv", "data.label=y", setting)


def test_row_names_saved_twice_are_no_features(load):
    frame = pd.DataFrame([[0, 0, 5, "a"], [1, 1, 6, "b"]], columns=["", "Unnamed: 0", "x", "y"])
    assert load(frame, "data.label=y").rows.columns == ("x",)


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path):
    for site in "ab":
        (tmp_path / site / "2024").mkdir(parents=True)
        (tmp_path / site / "2024" / "t.csv").write_text("x,y\n1,no\n2,yes\n")
    population = load_population(compose([f"data.path={tmp_path}/**/*", "data.label=y"]))
    assert population.names == ("a/2024/t.csv", "b/2024/t.csv")


def test_init_keeps_the_earlier_features_and_groups(cli, samples):
    path = f"data.path={samples / 'payments.csv'}"
    roles = "data.label=fraud", "data.drop=hour", "data.group=bank"
    cli("train", path, *roles, "rounds=1", "output=a")
    assert compose([path, "init=a"]).data.group == "bank"
    cli("train", path, "init=a", "rounds=1", "output=b")


def test_ties_are_pointed_out_where_the_file_does_not_follow_time(cli):
    events = pd.DataFrame({"case": 1, "day": [1, 1, 2], "do": list("abc")})
    roles = "data.case=case", "data.activity=do", "data.order=day"
    for name, frame in {"oldest.csv": events, "newest.csv": events[::-1]}.items():
        frame.to_csv(name, index=False)
        printed = cli("inspect", f"data.path={name}", *roles)
        assert ("1 events that tie" in printed) == (name == "newest.csv")


def test_classes_that_no_row_has_are_refused(load):
    with pytest.raises(UserError, match=r'data\.classes; the data has "a", "b"'):
        load(pd.DataFrame({"x": [1, 2], "y": ["a", "b"]}), "data.label=y", "data.classes=c,d")


def test_numbers_can_be_categories(cli):
    rng = np.random.default_rng(0)
    code = 10**9 + rng.integers(0, 100, 3000)
    frame = pd.DataFrame({"code": code, "x": rng.normal(size=3000), "y": code % 2})
    frame.to_csv("a.csv", index=False)
    settings = "data.path=a.csv", "data.label=y", "rounds=5", "output=run"
    assert 'no column "cod"' in cli("inspect", *settings, "data.categories=cod", fails=True)
    cli("train", *settings, "data.categories=Code")
    model, new = fl_app.load("run"), frame.assign(x=-frame["x"])
    for rows in new, new.astype({"code": float}), new.astype(str):
        assert (model.predict(rows)["prediction"].astype(int) == frame["y"]).mean() > 0.95


def test_a_column_may_have_hundreds_of_categories(federate, tmp_path):
    shops = np.arange(6000) % 400
    frame = pd.DataFrame(
        {"shop": [f"s{n}" for n in shops], "x": np.arange(6000) / 7, "y": shops % 2}
    )
    frame.to_csv(tmp_path / "a.csv", index=False)
    outcome = federate(f"data.path={tmp_path / 'a.csv'}", "data.label=y", "rounds=1")
    assert len(outcome.model.spec.agreed.encoder["columns"][0]["levels"]) > 380


@pytest.mark.parametrize("as_lists", [False, True])
def test_numbered_columns_reach_a_model_in_the_order_of_their_numbers(as_lists):
    pixels = np.random.default_rng(0).random((200, 12))
    frame = pd.DataFrame(pixels).add_prefix("x").iloc[:, ::-1]
    if as_lists:
        frame = pd.DataFrame({"x": pixels.tolist()})
    frame["y"] = pixels[:, 2] > 0.5
    run = fl_app.train("data.label=y", "model=linear", "task.scale=false", "rounds=1", data=frame)
    served = fl_app.load(run.folder)
    scores = served.model.module(torch.tensor(pixels, dtype=torch.float32)).softmax(dim=1)
    np.testing.assert_allclose(scores.detach()[:, 1], served.predict(frame).iloc[:, -1], atol=1e-5)
