"""What TensorBoard and MLflow read back, during a run and after it."""

import socket
import time
from contextlib import suppress

import pytest
from filelock import FileLock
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


def awaited_points(tracker, folder, name, count):
    """MLflow is written to in the background."""
    while True:
        with suppress(AttributeError, ValueError), FileLock(folder.parent / ".mlflow.lock"):
            if len(found := points(tracker, folder, name)) >= count:
                return found
        time.sleep(0.1)


@pytest.mark.parametrize("tracker", ["tensorboard", "mlflow"])
def test_rounds_are_there_during_the_run_and_once_after_a_resume(tracker, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "WRITE_SECONDS", 0)
    folder, during = tmp_path / "run", []

    def watch(message, reply):
        if '"round":5,"margin"' in message.content["ask"]["request"]:
            during.extend(awaited_points(tracker, folder, "validation/loss", 3))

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


def test_a_silent_mlflow_server_holds_up_nothing(federate, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tracking, "WRITE_SECONDS", 0)
    monkeypatch.setattr(tracking, "CLOSING_SECONDS", 0.1)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # the sender ends with the server
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as server:  # which never answers
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        outcome = federate(*RUN, "tracking=mlflow", f"output={tmp_path / 'run'}")
        assert len(outcome.history) == 5
        # Its first request is still open, so no round has waited for one.
        assert caplog.text.count("MLflow lacks") == 1 and "no answer within" in caplog.text


def test_mlflow_gets_the_rounds_that_it_missed(federate, tmp_path, monkeypatch):
    from mlflow import MlflowClient, MlflowException

    log_batch, failures = MlflowClient.log_batch, [MlflowException("away")]

    def failing_once(client, run, metrics=(), params=()):
        if metrics and failures:
            raise failures.pop()
        log_batch(client, run, metrics, params)

    def await_failure(message, reply):
        while failures and '"round":5,"margin"' in message.content["ask"]["request"]:
            time.sleep(0.05)

    monkeypatch.setattr(tracking, "WRITE_SECONDS", 0)
    monkeypatch.setattr(MlflowClient, "log_batch", failing_once)
    folder = tmp_path / "run"
    federate(*RUN, "tracking=mlflow", f"output={folder}", grid=LocalGrid(1, await_failure))
    assert [step for step, _ in points("mlflow", folder, "validation/loss")] == [1, 2, 3, 4, 5]
