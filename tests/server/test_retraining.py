"""After `init=` on a cumulative export, only new rows validate and test. All are generated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.tasks.population import load_population


@pytest.fixture
def exports(cli):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(2000, 4)).round(4), columns=list("abcd"))
    frame["y"] = frame["a"] + random.normal(size=2000) > 1
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(2000) // 10, "D")
    for rows in 1500, 1800, 2000:
        frame[:rows].to_csv(f"{rows}.csv", index=False)


def positions(split, *overrides):
    population = load_population(compose(overrides))
    return set(population.rows.positions[population.span(split)].tolist())


def rows_tested(run):
    return json.loads(Path(run, "result.json").read_text())["test"]["rows"]


@pytest.mark.parametrize("roles", [("data.drop=day",), ("data.time=day",)])
def test_after_a_refit_the_new_rows_are_split_as_usual(cli, exports, roles):
    first = "data.path=1500.csv", "data.label=y", *roles, "refit=true", "rounds=2"
    cli("train", *first, "output=a")
    second = "data.path=1800.csv", "init=a", "rounds=2"
    cli("train", *second, "output=b")
    test, validation = positions(Split.TEST, *second), positions(Split.VALIDATION, *second)
    assert min(test | validation) >= 1500
    assert 45 <= rows_tested("b") == len(test) <= 75 and len(validation) >= 20

    third = "data.path=2000.csv", "init=b", "seed=1"
    trained = set(range(1500)) | positions(Split.TRAIN, *second)
    assert not positions(Split.TEST, *third) & trained


def test_another_seed_tests_on_no_earlier_training_row(cli, exports):
    first = "data.path=1500.csv", "data.label=y", "data.drop=day"
    cli("train", *first, "rounds=2", "output=a")
    test = positions(Split.TEST, "data.path=2000.csv", "init=a", "seed=1")
    assert len(test) > 150 and not test & positions(Split.TRAIN, *first)


def test_sampled_rows_keep_their_weights(cli, exports):
    pd.read_csv("1500.csv").assign(stands_for=10).to_csv("sampled.csv", index=False)
    first = "data.label=y", "data.drop=day", "data.weight=stands_for"
    cli("train", "data.path=sampled.csv", *first, "rounds=2", "output=a")
    cli("train", "data.path=sampled.csv", "init=a", "rounds=2", "output=b")
    test = json.loads(Path("b/result.json").read_text())["test"]
    assert test["weighted_rows"] == pytest.approx(10 * test["rows"])


def test_an_alert_budget_is_not_lost_in_silence(cli, exports):
    first = "data.path=1500.csv", "data.label=y", "data.drop=day", "threshold.alert_rate=0.05"
    cli("train", *first, "rounds=2", "output=a")
    second = "data.path=2000.csv", "init=a", "rounds=2"
    assert "threshold.alert_rate=0.05" in cli("train", *second, "output=b")
    assert "earlier run did" not in cli("train", *second, "threshold.alert_rate=0.1", "output=c")


def test_a_run_without_a_list_is_warned_of(cli, exports):
    cli("train", "data.path=1500.csv", "data.label=y", "refit=true", "rounds=2", "output=a")
    shutil.rmtree("a/clients")
    printed = cli("train", "data.path=2000.csv", "init=a", "rounds=2")
    assert "the test figures are too good" in " ".join(printed.split())


@pytest.mark.slow
def test_sites_keep_their_own_lists(federate, recorder, banks, tmp_path):
    run = "task=fraud", "runtime=deployment", "dp=none", "rounds=2"
    (tmp_path / "a").mkdir()
    first = federate(*run, f"output={tmp_path / 'a'}", grid=recorder(3, banks))
    second = federate(*run, f"init={tmp_path / 'a'}", "seed=1", grid=recorder(3, banks))
    assert not list((tmp_path / "a").rglob("*.npy"))
    # Three tenths of the rows had not trained.
    assert second.result["test"]["rows"] == pytest.approx(
        0.3 * first.result["test"]["rows"], rel=0.3
    )
