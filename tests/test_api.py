"""DataFrames and dicts must give exactly the run that files and the command line give."""

import tempfile

import numpy as np
import pandas as pd
import pytest
import yaml

import fl_app
from fl_app.config.compose import compose
from fl_app.config.overrides import as_overrides
from fl_app.errors import UserError
from fl_app.tasks.models import MLP

QUICK = "rounds=2", "data.label=fraud", "model.hidden=8"


@pytest.fixture
def payments(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pd.read_parquet(samples / "payments.parquet")


def test_a_frame_trains_as_its_file_does_and_leaves_no_copy(
    payments, samples, tmp_path, monkeypatch
):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    from_frame = fl_app.train(*QUICK, data=payments)
    from_file = fl_app.train(*QUICK, f"data.path={samples / 'payments.parquet'}")
    assert from_frame.result["test"] == from_file.result["test"]
    assert not list(tmp_path.glob("**/*.parquet"))


def test_a_dict_of_frames_is_a_frame_for_each_client(payments):
    banks = {f"{name}/1": rows.drop(columns="bank") for name, rows in payments.groupby("bank")}
    run = fl_app.train(*QUICK, data=banks)
    by_column = fl_app.train(*QUICK, "data.client=bank", data=payments)
    found = [(client["name"], client["rows"]) for client in run.result["per_client"]]
    assert found == [(f"{c['name']}-1", c["rows"]) for c in by_column.result["per_client"]]


def test_a_run_on_a_frame_resumes_with_the_same_frame_only(payments):
    whole = fl_app.train(*QUICK, "rounds=3", data=payments)
    begun = fl_app.train(*QUICK, data=payments)
    with pytest.raises(UserError):
        fl_app.train({"resume": begun.folder, "rounds": 3}, data=payments[:-50])
    resumed = fl_app.train({"resume": begun.folder, "rounds": 3}, data=payments)
    assert resumed.result["test"] == whole.result["test"]


def test_untidy_frames_are_read_and_left_unchanged(payments):
    mixed = pd.Series([1, "a", None, 2.5] * (len(payments) // 4), dtype=object)
    frame = payments.assign(mixed=mixed).rename(columns={"amount": 7}).set_axis(mixed.index[::-1])
    before = frame.copy()
    run = fl_app.train(*QUICK, data=frame)
    pd.testing.assert_frame_equal(frame, before)
    assert len(fl_app.load(run).predict(frame).dropna()) == len(frame)


@pytest.mark.slow
def test_compare_takes_a_frame_and_a_dict(payments):
    settings = {"data": {"label": "fraud", "client": "bank"}, "seeds": 1, "rounds": 2}
    comparison = fl_app.compare(settings, data=payments)
    assert "federated" in comparison.means.index


def test_a_dict_gives_the_settings_of_the_command_line(tmp_path):
    given = {
        "task": "fraud",
        "strategy": "fedprox",
        "strategy.mu": np.float64(1e-5),
        "secure_sum": True,
        "client": {"clip": None, "lr": 0.5},
        "model": {"_target_": MLP},
        "data": {"path": tmp_path / "a b.csv", "label": 3, "drop": pd.Index(["a,b", 'c "d"'])},
    }
    typed = [
        *("task=fraud", "strategy=fedprox", "strategy.mu=1e-5", "secure_sum=true"),
        *("client.clip=null", "client.lr=0.5", "model._target_=fl_app.tasks.models.MLP"),
        *(f"data.path={tmp_path}/a b.csv", "data.label=3", 'data.drop="a,b","c ""d"""'),
    ]
    found = compose(list(as_overrides(given)))
    assert found.but(overrides=()) == compose(typed).but(overrides=())
    assert found.data.drop == ("a,b", 'c "d"')


def test_a_plus_moves_to_the_front_and_odd_text_is_quoted():
    (override,) = as_overrides({"model": {"+names": ["a b", 2]}})
    name, _, value = override.partition("=")
    assert (name, yaml.safe_load(value)) == ("+model.names", ["a b", 2])


@pytest.mark.parametrize(
    ("settings", "data", "said"),
    [
        ([], {}, "empty"),
        ([], {"a": [1, 2]}, "list"),
        ([], "rows.csv", "str"),
        (["dataset=sms"], pd.DataFrame({"a": [1]}), "own data"),
        ([pd.DataFrame({"a": [1]})], None, "data=frame"),
        ([{"roundz": 3}], None, "rounds"),
    ],
)
def test_mistakes_are_named(settings, data, said):
    with pytest.raises(UserError, match=said):
        fl_app.train(*settings, data=data)
