"""Run folders of format 2, on generated rows. They must go on opening: never write them anew."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import fl_app

EXACT = ["trees", "logistic", "scaffold", "payments", "ngrams", "gru", "journey"]
PRIVATE = ["private_trees", "private_ngrams"]  # tests/node has one that was stopped


@pytest.fixture(autouse=True)
def stored(name, tmp_path):
    shutil.copytree(Path(__file__).parent / name, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("name", EXACT + PRIVATE)
def test_predict(cli, name):
    cli("predict", "run=run", "input=rows.csv", "output=found.csv")
    found, expected = pd.read_csv("found.csv"), pd.read_csv("expected.csv")
    # The last payments have the most history.
    found = found[-len(expected) :] if name == "payments" else found[: len(expected)]
    pd.testing.assert_frame_equal(found.reset_index(drop=True), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["payments"])
def test_a_live_model_scores_as_it_did(tmp_path):
    rows, expected = pd.read_csv(tmp_path / "rows.csv"), pd.read_csv(tmp_path / "expected.csv")
    live = fl_app.load(tmp_path / "run").live(history=rows[:-1])
    answer = live.predict(rows.drop(columns="fraud").iloc[-1].to_dict())
    assert answer["p_1"].item() == pytest.approx(expected["p_1"].iloc[-1], abs=1e-5)


@pytest.mark.parametrize("name", EXACT + PRIVATE)
def test_report(cli):
    cli("report", "run=run")
    accuracy = json.loads(Path("run/result.json").read_text())["test"]["accuracy"]
    assert f"{accuracy:.3f}" in Path("run/report.html").read_text()


@pytest.mark.parametrize("name", EXACT)
def test_resume(cli):
    before = pd.read_csv("run/metrics.csv")
    cli("train", "resume=run", "data.path=rows.csv", "rounds=5")
    after = pd.read_csv("run/metrics.csv")
    assert after["round"].tolist() == [1, 2, 3, 4, 5]
    pd.testing.assert_frame_equal(after[:3], before, atol=1e-5)


@pytest.mark.parametrize("name", ["trees", "payments", "ngrams"])
def test_a_new_run_starts_from_it(cli):
    cli("train", "init=run", "data.path=rows.csv", "rounds=2", "output=next")
    old, new = (json.loads(Path(run, "result.json").read_text()) for run in ("run", "next"))
    assert new["classes"] == old["classes"]
