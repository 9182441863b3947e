"""A run's metrics in TensorBoard or MLflow, written while the run goes on."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from urllib.parse import urlparse

from filelock import FileLock

from fl_app.config import nested
from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.server.state import Row

WRITE_SECONDS = 1.0  # faster rounds are written together
CLOSING_SECONDS = 10  # that a finished run waits for a remote MLflow
_MLFLOW_FAILED = "MLflow lacks some metrics, which metrics.csv has; check MLFLOW_TRACKING_URI: %s"
_PACKAGES = {"tensorboard": "tensorboard", "mlflow": "mlflow-skinny alembic sqlalchemy"}

Point = tuple[str, float, int]  # a metric's name, its value and the round


class Tracker:
    """Passes each round's metrics on once. This base class sends them nowhere."""

    def __init__(self) -> None:
        self._rounds_written = 0
        self._written_at = time.monotonic()

    def update(self, history: Sequence[Row]) -> None:
        """Call after each round. The last row waits for its validation metrics."""
        if time.monotonic() - self._written_at >= WRITE_SECONDS:
            self.catch_up(history[:-1])

    def catch_up(self, history: Sequence[Row]) -> None:
        """Write the rows that have not been written."""
        points = []
        for index in range(self._rounds_written, len(history)):
            for name, value in history[index].items():
                if name != "round" and value is not None:
                    points.append((name.replace("_", "/", 1), value, index + 1))
        self._write(points)
        self._rounds_written = max(self._rounds_written, len(history))
        self._written_at = time.monotonic()

    def finish(self, history: Sequence[Row], test: dict[str, Any]) -> None:
        """Write the remaining rounds, and the chosen model's test metrics."""
        self.catch_up(history)
        numbers = {name: value for name, value in test.items() if isinstance(value, int | float)}
        self._write([(f"test/{name}", value, len(history)) for name, value in numbers.items()])

    def close(self, failed: bool) -> None:
        """The run has ended."""

    def _write(self, points: list[Point]) -> None:
        pass


class _TensorBoard(Tracker):
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        super().__init__()
        for earlier in folder.glob("events.out.tfevents.*"):
            earlier.unlink()  # a resumed run's history includes them
        self._writer = SummaryWriter(str(folder))

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _write(self, points: list[Point]) -> None:
        for name, value, number in points:
            self._writer.add_scalar(name, value, number)
        self._writer.flush()


class _MLflow(Tracker):
    """A thread makes every call, since MLflow retries one for minutes while its server is away."""

    def __init__(self, settings: Settings, folder: Path, run: str, part: str) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        import mlflow

        super().__init__()
        own_database = f"sqlite:///{folder.parent / 'mlflow.db'}"
        uri = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else own_database
        self._is_local = urlparse(uri).scheme in ("", "file", "sqlite")
        if not self._is_local and "://" in uri and not urlparse(uri).netloc:
            raise UserError(f"MLFLOW_TRACKING_URI={uri} names no server.")
        self._open = partial(_MLflowRun, uri, settings, folder, run, part)
        self._queue: SimpleQueue[list[Point] | str] = SimpleQueue()  # points, then the status
        self._sender = threading.Thread(target=self._send_until_closed, daemon=True)
        self._sender.start()

    def close(self, failed: bool) -> None:
        self._queue.put("FAILED" if failed else "FINISHED")
        self._sender.join(None if self._is_local else CLOSING_SECONDS)
        if self._sender.is_alive():
            log.warning(_MLFLOW_FAILED, f"no answer within {CLOSING_SECONDS} s")

    def _write(self, points: list[Point]) -> None:
        self._queue.put(points)

    def _send_until_closed(self) -> None:
        """Points that could not be sent go with the next ones, so a passing outage loses none."""
        run = status = None
        unsent: list[Point] = []
        while status is None:
            for _ in range(max(1, self._queue.qsize())):
                item = self._queue.get()
                if isinstance(item, str):
                    status = item
                else:
                    unsent += item
            try:
                run = run or self._open()
                run.log(unsent)
                unsent = []
                if status:
                    run.end(status)
            except Exception as error:  # each of MLflow's stores fails with errors of its own
                log.warning(_MLFLOW_FAILED, error)


class _MLflowRun:
    """A new run in MLflow, or the one that a resumed run had."""

    def __init__(self, uri: str, settings: Settings, folder: Path, run: str, part: str) -> None:
        from mlflow import MlflowClient

        self._rounds_logged = 0
        # A parallel sweep's runs would all make the database and the experiment at once.
        with FileLock(folder.parent / ".mlflow.lock"):
            self._client = MlflowClient(uri)
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "fl-app")
            found = self._client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else self._client.create_experiment(name)
        tags = {"fl_app.run": run, "fl_app.folder": str(folder / part)}
        title = Path(folder.name, part).as_posix()
        self._id = self._reopen(experiment, tags) or self._create(experiment, tags, title, settings)

    def log(self, points: list[Point]) -> None:
        """Send the points, except those of rounds that were there before a resume."""
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        metrics = [
            Metric(name, float(value), now, number)
            for name, value, number in points
            if number > self._rounds_logged or name.startswith("test/")
        ]
        self._client.log_batch(self._id, metrics=metrics)

    def end(self, status: str) -> None:
        """Mark the run as FINISHED or FAILED."""
        self._client.set_terminated(self._id, status)

    def _reopen(self, experiment: str, tags: dict[str, str]) -> str | None:
        query = f"tags.`fl_app.run` = '{tags['fl_app.run']}'"
        for earlier in self._client.search_runs([experiment], query):
            if tags.items() <= earlier.data.tags.items():
                logged = self._client.get_metric_history(earlier.info.run_id, "seconds")
                self._rounds_logged = max((metric.step for metric in logged), default=0)
                self._client.update_run(earlier.info.run_id, status="RUNNING")
                return earlier.info.run_id
        return None

    def _create(self, experiment: str, tags: dict[str, str], title: str, settings: Settings) -> str:
        from mlflow.entities import Param

        created = self._client.create_run(experiment, tags=tags, run_name=title).info.run_id
        values = settings.model_dump(mode="json", exclude={"overrides"}, exclude_none=True)
        params = []
        for key in nested.keys(values):
            value = nested.get(values, key)
            if not isinstance(value, dict):
                params.append(Param(key, str(value)))
        self._client.log_batch(created, params=params)
        return created


def check(settings: Settings) -> None:
    """Called before the nodes are greeted, so that no work is lost to a missing package."""
    name = settings.tracking
    if name != "none" and not find_spec(name):
        raise UserError(f"tracking={name} needs a package: pip install {_PACKAGES[name]}")


@contextmanager
def tracked(settings: Settings, folder: Path | None, run: str, part: str = "") -> Iterator[Tracker]:
    """The tracker that `tracking` names, for a run with a folder, or for a `part` of a study."""
    tracker = Tracker()
    if folder and settings.tracking == "tensorboard":
        tracker = _TensorBoard(folder / "tensorboard" / part)
    elif folder and settings.tracking == "mlflow":
        tracker = _MLflow(settings, folder.absolute(), run, part)
    failed = True
    try:
        yield tracker
        failed = False
    finally:
        tracker.close(failed)
