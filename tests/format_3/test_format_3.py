"""What version 0.3.0 stores, on generated rows. It must go on opening: never write it anew."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import fl_app
from fl_app.deployment import kits

EXACT = [
    "trees",
    "scaffold",
    "quantity",
    "payments",
    "text_with_columns",
    "journey",
    "journey_trees",
]
PRIVATE = ["private_trees", "private_ngrams"]


@pytest.fixture(autouse=True)
def stored(name, tmp_path):
    shutil.copytree(Path(__file__).parent / name, tmp_path, symlinks=True, dirs_exist_ok=True)


def assert_scores_as_it_did(cli, run, rows):
    cli("predict", f"run={run}", f"input={rows}", "output=found.csv")
    expected = pd.read_csv("expected.csv")
    found = pd.read_csv("found.csv")[-len(expected) :].reset_index(drop=True)
    pd.testing.assert_frame_equal(found, expected, atol=1e-5, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize("name", EXACT + PRIVATE)
def test_predict_and_report(cli):
    assert_scores_as_it_did(cli, "run", "rows.csv")
    cli("report", "run=run")
    assert "<table" in Path("run/report.html").read_text()


@pytest.mark.parametrize("name", EXACT)
def test_resume(cli):
    before = pd.read_csv("run/metrics.csv")
    cli("train", "resume=run", "data.path=rows.csv", "rounds=5")
    after = pd.read_csv("run/metrics.csv")
    assert after["round"].tolist() == [1, 2, 3, 4, 5]
    pd.testing.assert_frame_equal(after[:3], before, atol=1e-5)


@pytest.mark.parametrize("name", ["payments"])
def test_an_endpoint_s_history_is_remembered(tmp_path):
    rows, expected = pd.read_csv(tmp_path / "rows.csv"), pd.read_csv(tmp_path / "expected.csv")
    live = fl_app.load(tmp_path / "run").live()
    live.history.keep_in(tmp_path / "history.sqlite")
    answer = live.predict(rows.drop(columns="fraud").iloc[-1].to_dict())
    assert answer["p_1"].item() == pytest.approx(expected["p_1"].iloc[-1], abs=1e-5)


@pytest.fixture
def sites(stored, tmp_path):
    """Two kits that have completed a private run and were stopped in a second."""
    configs = []
    for site in "alder", "birch":
        (tmp_path / site / "signing.key").write_bytes(site.encode().ljust(32))
        own_file = {"data.path": str(tmp_path / f"{site}.csv")}
        configs.append(kits.node_config(tmp_path / site) | own_file)
    return configs


@pytest.mark.parametrize("name", ["kits"])
def test_a_kit_shows_its_runs_and_scores_as_it_did(sites, cli):
    status = json.loads(cli("status", "alder", "--json"))
    completed, stopped = status["runs"]
    assert completed["model"] and not stopped["model"]
    assert status["model_run"] == completed["run"]
    assert 4 < status["budget"]["limit"] - status["budget"]["left"] < 8
    assert_scores_as_it_did(cli, "alder/latest", "alder.csv")


@pytest.mark.parametrize("name", ["kits"])
def test_a_stopped_run_goes_on_with_no_new_approval(sites, federate, recorder, tmp_path, by_hand):
    result = federate(f"resume={tmp_path / 'stopped'}", grid=recorder(2, sites)).result
    assert result["rounds"] == 6 and result["model_at"] == ["alder", "birch"]
    assert result["privacy"]["epsilon"] <= 4
