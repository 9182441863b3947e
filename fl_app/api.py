"""The Python API, for notebooks and services. Settings are written as on the command line."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from fl_app.configuration import compose
from fl_app.federation.predictor import Predictor
from fl_app.runtimes.launch import launch


@dataclass(frozen=True)
class Run:
    """A finished run: its folder and the content of its result.json."""

    folder: Path
    result: dict[str, Any]

    @property
    def metrics(self) -> pd.DataFrame:
        """A row per round."""
        return pd.read_csv(self.folder / "metrics.csv", index_col="round")


def train(*overrides: str, config_dir: str | None = None) -> Run:
    """Train one federated model, as in `train("task=fraud", "rounds=10")`."""
    return Run(*launch(compose(overrides, config_dir)))


def load(run: Run | str | PathLike[str], *, trust: tuple[str, ...] = ()) -> Predictor:
    """A run's model. `trust` lists the `_target_` classes of others that may be imported."""
    return Predictor.load(run.folder if isinstance(run, Run) else Path(run), trust)
