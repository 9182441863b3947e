"""The Python API, for notebooks and services. Settings are written as on the command line."""

from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fl_app.config.compose import compose
from fl_app.inference.predictor import Predictor
from fl_app.log import printable
from fl_app.runtimes.launch import launch

if TYPE_CHECKING:
    from fl_app.reports.page import Chart, Page


@dataclass(frozen=True)
class Results:
    """A folder of results and the content of its result.json."""

    folder: Path
    result: dict[str, Any] = field(repr=False)

    @property
    def charts(self) -> dict[str, "Chart"]:
        """The report's charts by title. A notebook shows them as pictures."""
        return self._page.charts

    def report(self) -> Path:
        """Write report.html."""
        return self._page.write(self.folder)

    @cached_property
    def _page(self) -> "Page":
        from fl_app.reports.report import (
            page_of,  # on demand: training need not wait for matplotlib
        )

        return page_of(self.folder)


class Run(Results):
    @property
    def metrics(self) -> pd.DataFrame:
        """A row per round."""
        return pd.read_csv(self.folder / "metrics.csv", index_col="round")


class Comparison(Results):
    @property
    def verdict(self) -> str:
        return "\n".join(map(printable, self.result["verdict"]))

    @property
    def means(self) -> pd.DataFrame:
        """A row per arm and a column per metric, on everyone's test rows."""
        return pd.DataFrame(self.result["arms"]).T.map(lambda figure: figure["mean"])


def train(*overrides: str, config_dir: str | None = None) -> Run:
    """Train one federated model, as in `train("task=fraud", "rounds=10")`."""
    return Run(*launch(compose(overrides, config_dir)))


def compare(*overrides: str, config_dir: str | None = None) -> Comparison:
    """Set the federated model against pooled data and each client alone, and write the report."""
    from fl_app.studies.compare.run import compare
    from fl_app.studies.compare.setup import Setup

    comparison = Comparison(*compare(Setup.of(overrides, config_dir)))
    comparison.report()
    return comparison


def load(run: Run | str | PathLike[str], *, trust: tuple[str, ...] = ()) -> Predictor:
    """A run's model. `trust` lists the `_target_` classes of others that may be imported."""
    return Predictor.load(run.folder if isinstance(run, Run) else Path(run), trust)
