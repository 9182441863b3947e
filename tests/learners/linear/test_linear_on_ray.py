"""The linear model on a real SuperLink and Ray."""

import pytest

import fl_app

pytestmark = pytest.mark.slow


def test_supernodes_under_the_secure_sum_give_the_local_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = "task=spam", "data.size=600", "task.buckets=65536", "rounds=6"
    local = fl_app.train(*run)
    on_ray = fl_app.train(*run, "runtime=simulation", "num_nodes=2", "secure_sum=true")
    expected, found = (fl_app.load(one.folder).model.weights for one in (local, on_ray))
    assert found == pytest.approx(expected, abs=1e-4)
