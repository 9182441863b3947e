import csv
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_app
from fl_app.errors import UserError
from fl_app.inference import file_scoring, scorer

DATA = Path(__file__).parents[2] / "data"
TASKS = {
    "payments.csv": "data.label=fraud data.client=bank",
    "messages.tsv": "data.label=label data.text=text data.client=site",
    "journeys.csv": "data.case=case data.activity=activity data.order=step data.attributes=age",
}
FORMS = {
    "german.csv": lambda f, p: f.to_csv(p, index=False, sep=";", decimal=",", encoding="utf-8-sig"),
    "unicode.txt": lambda f, p: f.to_csv(
        p, index=False, sep="\t", encoding="utf-16", lineterminator="\r\n"
    ),
    "titled.csv": lambda f, p: p.write_text(
        "Export\n\n" + f.rename(columns=lambda n: f" {n.upper()} ").to_csv(index=False) + "\n\n"
    ),
    "indexed.csv": lambda f, p: f.to_csv(p),
    "packed.csv.gz": lambda f, p: f[f.columns[::-1]].to_csv(p, index=False),
    "sheet.xlsx": lambda f, p: f.to_excel(p, index=False, startrow=2),
    "table.parquet": lambda f, p: f.to_parquet(p),
    "table.feather": lambda f, p: f.to_feather(p),
    "lines.jsonl": lambda f, p: f.to_json(p, orient="records", lines=True),
    "array.json": lambda f, p: f.to_json(p, orient="records", indent=1),
}


def sample(file):
    return pd.read_csv(DATA / file, sep="\t" if file.endswith("tsv") else ",")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return {
        file: fl_app.train(
            f"data.path={DATA / file}",
            *roles.split(),
            "rounds=2",
            f"output={tmp_path_factory.mktemp('run')}",
        )
        for file, roles in TASKS.items()
    }


@pytest.fixture
def predict(cli):
    def predict(run, path, *options):
        printed = cli("predict", f"run={run}", f"input={path}", "output=out.csv", *options)
        return pd.read_csv("out.csv", dtype={"prediction": str, "id": str}), printed

    return predict


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("file", TASKS)
def test_every_form_trains_and_predicts_like_the_clean_file(
    cli, predict, runs, tmp_path, file, form
):
    FORMS[form](sample(file), tmp_path / form)
    cli("train", f"data.path={form}", *TASKS[file].split(), "rounds=2", "output=run")
    clean, _ = predict(runs[file].folder, DATA / file)
    pd.testing.assert_frame_equal(predict("run", form)[0], clean)


@pytest.mark.parametrize("file", TASKS)
def test_results_follow_the_input_order_in_any_chunks(predict, runs, monkeypatch, file):
    frame = sample(file).assign(id=lambda f: [f"{n:05}" for n in f.index])
    expected = fl_app.load(runs[file]).predict(frame)
    order = np.random.default_rng(0).permutation(len(frame))
    frame.iloc[order].to_csv("shuffled.csv", index=False)
    monkeypatch.setattr(scorer, "_ROWS_AT_ONCE", 50)
    monkeypatch.setattr(file_scoring, "_ROWS_AT_ONCE", 111)
    monkeypatch.setattr("fl_app.jobs.journeys.case_history._EVENTS_AT_ONCE", 200)
    scored, _ = predict(runs[file].folder, "shuffled.csv", "keep=id")
    assert scored["id"].tolist() == frame["id"].iloc[order].tolist()
    assert list(scored)[1:] == ["prediction", *(f"p_{c}" for c in runs[file].result["classes"])]
    np.testing.assert_allclose(scored.iloc[:, 2:], expected.iloc[order, 1:], atol=1e-5)
    np.testing.assert_allclose(scored.iloc[:, 2:].sum(axis=1), 1, atol=1e-5)


def test_figures_are_shown_only_with_labels(predict, runs):
    run, frame = runs["payments.csv"], sample("payments.csv")
    scored, printed = predict(run.folder, DATA / "payments.csv")
    accuracy = (scored["prediction"].astype(int) == frame["fraud"]).mean()
    assert f"{accuracy:.4f}" in printed
    assert ((scored["p_1"] >= run.result["threshold"]) == (scored["prediction"] == "1")).all()
    new = frame.drop(columns=["fraud", "bank"]).assign(channel="pigeon", merchant="moon", extra=1)
    new.to_csv("new.csv", index=False)
    _, printed = predict(run.folder, "new.csv")
    assert "AUC" not in printed
    assert "100.0% of the words or categories" in printed


def test_a_column_that_is_unlike_in_training_is_named(predict, runs):
    frame, run = sample("payments.csv"), runs["payments.csv"].folder
    assert "Warning" not in predict(run, DATA / "payments.csv")[1]
    frame.assign(amount=None, channel=frame["channel"] + "s").to_csv("changed.csv", index=False)
    printed = predict(run, "changed.csv")[1]
    assert re.findall(r'Hardly any cell of "(\w+)"', printed) == ["amount", "channel"]


def test_a_frames_row_is_a_row(runs):
    for file in "payments.csv", "messages.tsv":
        model, frame = fl_app.load(runs[file]), sample(file)
        pd.testing.assert_frame_equal(model.predict(frame.iloc[0]), model.predict(frame[:1]))
    assert len(model.predict(frame["text"])) == len(frame)


def test_one_row_scores_as_it_does_among_others(runs):
    model = fl_app.load(runs["payments.csv"])
    frame = pd.read_csv(DATA / "payments.csv", dtype=str).fillna({"distance_km": "n/a"}).head(60)
    assert "n/a" in frame["distance_km"].tolist()
    alone = pd.concat(model.predict(frame.loc[[row]]) for row in frame.index)
    pd.testing.assert_frame_equal(alone, model.predict(frame), atol=1e-6)


def test_texts_need_no_frame_and_may_be_empty(predict, runs):
    run = runs["messages.tsv"]
    texts = ["win a prize", "", "NA"]
    assert fl_app.load(run).predict(texts).drop(columns="problem").notna().all(axis=None)
    assert fl_app.load(run).predict([]).columns.tolist() == ["prediction", "p_ham", "p_spam"]
    pd.DataFrame({"message": texts}).to_csv("texts.csv", index=False)
    assert len(predict(run.folder, "texts.csv")[0]) == 3


def test_a_plain_list_of_texts_does_not_lose_its_first(cli, predict, runs):
    run = runs["messages.tsv"].folder
    Path("list.txt").write_text("win a prize now\nsee you, then\nok\n")
    paths = f"run={run}", "input=list.txt", "output=out.csv"
    assert "data.header=false" in cli("predict", *paths, fails=True)
    assert len(predict(run, "list.txt", "data.header=false", "data.delimiter=tab")[0]) == 3
    Path("list.txt").write_text("a,b\nc,d\n")
    assert 'no column "text"' in cli("predict", *paths, "data.header=false", fails=True)


def test_a_column_under_another_name_gets_a_remedy_that_works(cli, predict, runs):
    run = runs["messages.tsv"].folder
    Path("new.csv").write_text("id,body\n1,win a prize now\n2,see you\n")
    paths = f"run={run}", "input=new.csv", "output=out.csv"
    refusal = cli("predict", *paths, fails=True)
    assert "data.text" not in refusal
    remedy = refusal.split()[-1].replace("ITS_NAME", "body")
    assert len(predict(run, "new.csv", remedy)[0]) == 2
    assert "data.rename" not in cli("predict", *paths, remedy, "keep=di", fails=True)


def test_one_dict_is_a_row_and_other_inputs_are_refused(runs):
    model = fl_app.load(runs["messages.tsv"])
    pd.testing.assert_frame_equal(model.predict({"text": "hi"}), model.predict(["hi"]))
    for rows in "messages.tsv", [{"label": "ham"}]:
        with pytest.raises(UserError):
            model.predict(rows)


def test_without_a_header_the_label_may_be_absent(cli, predict):
    frame = sample("payments.csv")[["fraud", "amount", "hour"]]
    frame.to_csv("all.csv", index=False, header=False)
    frame.iloc[:, 1:].to_csv("new.csv", index=False, header=False)
    cli("train", "data.path=all.csv", "data.header=false", "data.label=0", "rounds=1", "output=run")
    pd.testing.assert_frame_equal(predict("run", "new.csv")[0], predict("run", "all.csv")[0])


def test_an_event_without_a_case_keeps_its_row(predict, runs):
    Path("log.csv").write_text("case,step,activity,age\n1,1,10,x\n,2,6,x\n1,3,2,x\n")
    scored, printed = predict(runs["journeys.csv"].folder, "log.csv")
    assert scored["prediction"].isna().tolist() == [False, True, False]
    assert "row 2, case: it is blank" in printed


def test_kept_text_is_not_a_formula(predict, runs):
    ids = ["=1+1", "@a", "-5", "007", "null"]
    pd.DataFrame({"id": ids, "text": "hello"}).to_csv("new.csv", index=False)
    predict(runs["messages.tsv"].folder, "new.csv", "keep=id")
    rows = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert [row["id"] for row in rows] == ["'=1+1", "'@a", "-5", "007", "null"]


def test_no_file_is_lost(cli, predict, runs):
    run = runs["payments.csv"].folder
    sample("payments.csv").to_csv("mine.csv", index=False)
    sample("payments.csv").drop(columns="amount").to_csv("short.csv", index=False)
    predict(run, "mine.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for source, target, reason in [
        ("mine.csv", "mine.csv", "already exists"),
        ("short.csv", "mine.csv", "already exists"),
        ("short.csv", "out.csv", 'no column "amount"'),
    ]:
        paths = f"input={source}", f"output={target}"
        assert reason in cli("predict", f"run={run}", *paths, fails=True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
