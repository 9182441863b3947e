"""A run's metrics in TensorBoard or MLflow, written while the run goes on."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock

from fl_app.config import nested
from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.server.state import Row

WRITE_SECONDS = 1.0  # faster rounds are written together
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
    def __init__(self, settings: Settings, folder: Path, run: str, part: str) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        import mlflow

        super().__init__()
        self._mlflow = mlflow
        title = Path(folder.name, part).as_posix()
        own_database = f"sqlite:///{folder.parent / 'mlflow.db'}"
        uri = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else own_database
        try:
            # A parallel sweep's runs would all make the database and the experiment at once.
            with FileLock(folder.parent / ".mlflow.lock"):
                self._client = mlflow.MlflowClient(uri)
                self._run = self._open_run(settings, folder / part, run, title)
        except mlflow.MlflowException as error:
            raise UserError(f"tracking=mlflow failed; check MLFLOW_TRACKING_URI. {error}") from None

    def close(self, failed: bool) -> None:
        with self._sparing_the_run():
            self._client.set_terminated(self._run, "FAILED" if failed else "FINISHED")

    def _open_run(self, settings: Settings, folder: Path, run: str, title: str) -> str:
        """The id of a new MLflow run, or of the one that a resumed run had."""
        client = self._client
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "fl-app")
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        tags = {"fl_app.run": run, "fl_app.folder": str(folder)}
        for earlier in client.search_runs([experiment], f"tags.`fl_app.run` = '{run}'"):
            if tags.items() <= earlier.data.tags.items():
                logged = client.get_metric_history(earlier.info.run_id, "seconds")
                self._rounds_written = max((metric.step for metric in logged), default=0)
                client.update_run(earlier.info.run_id, status="RUNNING")
                return earlier.info.run_id

        created = client.create_run(experiment, tags=tags, run_name=title).info.run_id
        values = settings.model_dump(mode="json", exclude={"overrides"}, exclude_none=True)
        params = []
        for key in nested.keys(values):
            value = nested.get(values, key)
            if not isinstance(value, dict):
                params.append(self._mlflow.entities.Param(key, str(value)))
        client.log_batch(created, params=params)
        return created

    def _write(self, points: list[Point]) -> None:
        now = round(1000 * time.time())
        metric = self._mlflow.entities.Metric
        metrics = [metric(name, float(value), now, number) for name, value, number in points]
        with self._sparing_the_run():
            self._client.log_batch(self._run, metrics=metrics)

    @contextmanager
    def _sparing_the_run(self) -> Iterator[None]:
        try:
            yield
        except self._mlflow.MlflowException as error:
            log.warning("MLflow missed some metrics, which metrics.csv has: %s", error)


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
