"""`refit=true` trains again on all rows, and leaves the test metrics honest."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score

import fl_app
from fl_app.errors import UserError


@pytest.fixture
def days(tmp_path):
    """Rows in order of time. Only the latest have the shop "new", whose label is always 1."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"day": np.arange(1000), "x": random.normal(size=1000)})
    frame["shop"] = np.where((frame["day"] > 850) & (frame["day"] % 2 == 0), "new", "old")
    frame["y"] = ((frame["x"] > 0.8) | (frame["shop"] == "new")).astype(int)
    frame.loc[::7, "shop"] = "other"
    frame.to_csv(tmp_path / "days.csv", index=False)
    settings = f"data.path={tmp_path / 'days.csv'}", "data.label=y", "data.time=day"
    return frame, settings


@pytest.mark.parametrize("model", ["model=trees", "model=linear secure_sum=true", "model=mlp"])
def test_the_refitted_model_knows_the_newest_rows(days, tmp_path, model):
    frame, settings = days
    given = *settings, *model.split(), "rounds=40"
    tested = fl_app.train(*given, f"output={tmp_path / 'tested'}")
    refitted = fl_app.train(*given, "refit=true", f"output={tmp_path / 'refitted'}")
    for name in ("test", "best_round", "threshold"):
        assert refitted.result[name] == pytest.approx(tested.result[name], rel=1e-4)

    new = frame[(frame["shop"] == "new") & frame["x"].between(-1, 0)]
    before, after = (fl_app.load(run).predict(new)["p_1"] > 0.5 for run in (tested, refitted))
    assert accuracy_score(new["y"], before) < 0.1
    assert accuracy_score(new["y"], after) > 0.9


def test_a_finished_run_can_be_refitted_later(days, tmp_path):
    frame, settings = days
    given = *settings, "model=linear"
    at_once = fl_app.train(*given, "refit=true", f"output={tmp_path / 'a'}")
    fl_app.train(*given, f"output={tmp_path / 'b'}")
    later = fl_app.train(f"resume={tmp_path / 'b'}", "refit=true")
    pd.testing.assert_frame_equal(*(fl_app.load(run).predict(frame) for run in (at_once, later)))


@pytest.mark.parametrize("other", ["dp=record dp.epsilon=1", "strategy=fedper"])
def test_what_cannot_be_refitted_is_refused(federate, other):
    with pytest.raises(UserError, match="refit"):
        federate("refit=true", "data.size=300", *other.split())
