"""One point of a sweep, as the function that Hydra's launcher calls."""

import logging
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from fl_app.config.overrides import by_key
from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.folder import write_atomically, write_json
from fl_app.log import log, printable
from fl_app.runtimes.launch import launch
from fl_app.studies.sweep.points import Space
from fl_app.targets.metrics import LABELS

POINT_FILE = "point.json"


@dataclass(frozen=True)
class PointTrainer:
    """Trains one point in a numbered folder. A launcher may send it to another process."""

    space: Space
    folder: Path
    total: int | None  # None while an optimiser decides how many points there are
    worst: float  # what a point without a validation metric returns

    def __call__(self, config: DictConfig) -> float:
        """The validation metric that `select` names. A failure is recorded, not raised."""
        hydra = HydraConfig.get()
        overrides = list(hydra.overrides.task)
        folder = self.folder / str(hydra.job.num)
        _show_warnings_in_a_worker()
        record: dict[str, Any] = {"values": by_key(overrides), "error": None}
        metric = None
        try:
            point = self.space.point(overrides)
            record["values"] = point.values
            record["select"] = point.settings.select
            record["budget"] = point.budget
            record["overlap"] = _validation_per_training_row(point.settings)
            _, result = launch(point.settings.but(output=str(folder)))
            metric = (result["validation"] or {}).get(point.settings.select)
        except UserError as error:
            record["error"] = str(error)
        except Exception as error:
            write_atomically(folder / "traceback.txt", traceback.format_exc().encode())
            record["error"] = f"{error!r}; see {folder / 'traceback.txt'}"
        write_json(folder / POINT_FILE, record)
        self._announce(hydra.job.num + 1, record, metric)
        return self.worst if metric is None else metric

    def _announce(self, number: int, record: dict[str, Any], metric: float | None) -> None:
        count = f"{number}/{self.total}" if self.total else f"{number}"
        name = self.space.name([f"{key}={value}" for key, value in record["values"].items()])
        if record["error"]:
            outcome = f"FAILED: {record['error']}"
        elif metric is None:
            outcome = "done"
        else:
            outcome = f"validation {LABELS[record['select']]} {metric:.4f}"
        print_now(f"[{count}] {name or 'run'}: {outcome}")


def print_now(text: str) -> None:
    """Print a line at once, also from a launcher's worker."""
    print(printable(text), file=sys.stderr, flush=True)


def _validation_per_training_row(settings: Settings) -> float | None:
    """Validation over training rows, or None where every seed validates on the same rows."""
    if settings.data.fixes_test_rows:
        return None
    return settings.split.validation / settings.split.train


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_now(f"Warning: {record.getMessage()}")


def _show_warnings_in_a_worker() -> None:
    if not log.handlers:
        log.addHandler(_Warnings(logging.WARNING))
        log.propagate = False
