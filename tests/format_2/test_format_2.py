"""Run folders of format 2, on generated rows. They must go on opening: never write them anew."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest


@pytest.fixture(autouse=True, params=["trees", "linear", "journey"])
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
