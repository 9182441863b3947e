"""Run folders of format 1, on generated rows. They must go on opening: never write them anew."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import fl_app


@pytest.fixture(autouse=True, params=["spam", "fraud", "journey"])
def stored(request, tmp_path):
    shutil.copytree(Path(__file__).parent / request.param, tmp_path, dirs_exist_ok=True)


def test_predict(cli):
    cli("predict", "run=run", "input=rows.csv", "output=found.csv")
    found, expected = pd.read_csv("found.csv", nrows=10), pd.read_csv("expected.csv")
    pd.testing.assert_frame_equal(found, expected, atol=1e-5)


def test_report(cli):
    cli("report", "run=run")
    accuracy = json.loads(Path("run/result.json").read_text())["test"]["accuracy"]
    assert f"{accuracy:.3f}" in Path("run/report.html").read_text()


def test_resume(cli):
    before = pd.read_csv("run/metrics.csv")
    cli("train", "resume=run", "data.path=rows.csv", "rounds=5")
    after = pd.read_csv("run/metrics.csv")
    assert after["round"].tolist() == [1, 2, 3, 4, 5]
    pd.testing.assert_frame_equal(after[:3], before, atol=1e-5)


@pytest.mark.parametrize("stored", ["fraud"], indirect=True)
def test_a_files_own_cells_show_the_decimal_mark_that_was_not_stored(cli):
    rows = pd.read_csv("rows.csv", nrows=2).assign(amount=["2.042", "0,71"], distance_km=9)
    rows.to_csv("new.csv", index=False)
    cli("predict", "run=run", "input=new.csv", "output=found.csv")
    model = fl_app.load("run")
    expected = model.predict(rows.assign(amount=[2042, 0.71]))["p_1"].tolist()
    assert pd.read_csv("found.csv")["p_1"].tolist() == pytest.approx(expected)
    assert model.predict(rows)["p_1"].tolist() == pytest.approx(expected)
