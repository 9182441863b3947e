"""The Python API, for notebooks and services."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fl_app.config.compose import compose
from fl_app.config.overrides import as_overrides
from fl_app.data.sources import Frames, as_files
from fl_app.errors import UserError
from fl_app.inference.predictor import Predictor
from fl_app.log import printable
from fl_app.runtimes.launch import launch

if TYPE_CHECKING:
    from fl_app.reports.page import Chart, Page

Setting = str | Mapping[str, Any]  # as on the command line, or a dict of several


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
        # On demand, so that training need not wait for matplotlib.
        from fl_app.reports.dispatch import page_of

        return page_of(self.folder)


class Run(Results):
    """What `train` gives.

    >>> run = fl_app.train("data.path=payments.csv", "data.label=fraud")
    >>> run.result["test"]["auc"]
    >>> run.metrics["validation_loss"].plot()
    >>> model = fl_app.load(run)
    """

    @property
    def metrics(self) -> pd.DataFrame:
        """A row per round."""
        return pd.read_csv(self.folder / "metrics.csv", index_col="round")


class Comparison(Results):
    """What `compare` gives.

    >>> comparison = fl_app.compare("data.label=fraud", "data.client=bank", data=payments)
    >>> print(comparison.verdict)
    >>> comparison.means.loc["federated", "auc"]
    """

    @property
    def verdict(self) -> str:
        """The comparison's conclusions, a sentence to a line."""
        return "\n".join(map(printable, self.result["verdict"]))

    @property
    def means(self) -> pd.DataFrame:
        """A row per arm and a column per metric, on everyone's test rows."""
        return pd.DataFrame(self.result["arms"]).T.map(lambda metric: metric["mean"])


def train(*settings: Setting, data: Frames | None = None, config_dir: str | None = None) -> Run:
    """Train one federated model, as in `train("rounds=10", {"data.label": "fraud"}, data=frame)`.

    `data` is a DataFrame, or a dict with one for each client, and replaces `data.path`.
    """
    with _overrides(settings, data) as overrides:
        return Run(*launch(compose(overrides, config_dir)))


def compare(
    *settings: Setting, data: Frames | None = None, config_dir: str | None = None
) -> Comparison:
    """Set the federated model against pooled data and each client alone, and write the report."""
    from fl_app.studies.compare.comparison_run import compare
    from fl_app.studies.compare.setup import Setup

    with _overrides(settings, data) as overrides:
        comparison = Comparison(*compare(Setup.of(overrides, config_dir)))
    comparison.report()
    return comparison


def load(run: Run | str | PathLike[str], *, trust: tuple[str, ...] = ()) -> Predictor:
    """A run's model. `trust` lists the `_target_` classes of others that may be imported."""
    return Predictor.load(run.folder if isinstance(run, Run) else Path(run), trust)


@contextmanager
def _overrides(settings: tuple[Setting, ...], data: Frames | None) -> Iterator[list[str]]:
    """The command line that a call's arguments stand for."""
    overrides: list[str] = []
    for setting in settings:
        if isinstance(setting, pd.DataFrame):
            raise UserError("Give a DataFrame by keyword, as in train(..., data=frame).")
        overrides += as_overrides(setting) if isinstance(setting, Mapping) else [setting]
    if data is None:
        yield overrides
        return
    for override in overrides:
        if str(override).startswith(("data.path=", "dataset=", "runtime=deployment")):
            raise UserError(f"{override} brings its own data; leave out either it or data=.")
    with as_files(data) as path:
        yield [*overrides, f"data.path={path}"]
