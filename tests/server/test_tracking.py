"""What TensorBoard and MLflow read back, during a run and after it."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fl_app.config.compose import compose
from fl_app.errors import UserError
from fl_app.runtimes.local import LocalGrid
from fl_app.server import tracking
from fl_app.server.coordinator import coordinate

RUN = "task=fraud", "model=mlp", "data.size=600", "rounds=5"


@pytest.fixture(autouse=True)
def nothing_leaves(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


def mlflow_run(folder):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder.parent / 'mlflow.db'}")
    (run,) = client.search_runs([client.get_experiment_by_name("fl-app").experiment_id])
    return client, run


def points(tracker, folder, name):
    if tracker == "tensorboard":
        events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(name)
    else:
        client, run = mlflow_run(folder)
        events = client.get_metric_history(run.info.run_id, name)
    return sorted((event.step, event.value) for event in events)


@pytest.mark.parametrize("tracker", ["tensorboard", "mlflow"])
def test_rounds_are_there_during_the_run_and_once_after_a_resume(tracker, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "WRITE_SECONDS", 0)
    folder, during = tmp_path / "run", []

    def watch(message, reply):
        if '"round":5,"margin"' in message.content["ask"]["request"]:
            during.extend(points(tracker, folder, "validation/loss"))

    coordinate(LocalGrid(1, watch), compose([*RUN, f"tracking={tracker}", f"output={folder}"]))
    assert [step for step, _ in during] == [1, 2, 3]

    outcome = coordinate(LocalGrid(1), compose([f"resume={folder}", "rounds=7"]))
    expected = [(row["round"], pytest.approx(row["validation_loss"])) for row in outcome.history]
    assert points(tracker, folder, "validation/loss") == expected
    assert points(tracker, folder, "test/auc")[-1] == (
        7,
        pytest.approx(outcome.result["test"]["auc"]),
    )
    if tracker == "mlflow":
        _, run = mlflow_run(folder)
        assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
        assert run.data.params["strategy.name"] == "fedavg"


def test_mlflow_marks_a_run_that_fails(federate, tmp_path):
    with pytest.raises(UserError, match="diverged"):
        federate(*RUN, "client.lr=1e9", "tracking=mlflow", f"output={tmp_path / 'run'}")
    assert mlflow_run(tmp_path / "run")[1].info.status == "FAILED"


def test_a_wrong_tracking_uri_is_named(federate, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://")
    with pytest.raises(UserError, match="MLFLOW_TRACKING_URI"):
        federate(*RUN, "tracking=mlflow", f"output={tmp_path / 'run'}")
