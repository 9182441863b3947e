"""The metrics, and the statistics behind them, which add up over parties."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fl_app.config.settings import Metric, Threshold

Metrics = dict[str, float | None]
Intervals = dict[str, list[float | None]]  # the low and the high end by metric; None is unbounded

# As readers are shown them, in that order.
LABELS = {
    "rmse": "root mean squared error",
    "mae": "mean absolute error (days)",
    "r2": "R²",
    "coverage": "interval coverage",
    "auc": "AUC",
    "average_precision": "average precision",
    "accuracy": "accuracy",
    "top3_accuracy": "top-3 accuracy",
    "macro_f1": "macro-F1",
    "loss": "loss",
}
IN_UNITS = ("rmse", "mae")  # of the label, and so of any size
LOWER_IS_BETTER = ("loss", *IN_UNITS)
OF_A_QUANTITY = ("rmse", "mae", "r2", "coverage")
RANKING = ("auc", "average_precision")  # the metrics that need two classes
MAX_LOSS = 1e4  # per row; only a diverged model comes near it

# The number of bins in which `Scores` count rows.
FINE_BINS = 2**15  # for the threshold and the test
COARSE_BINS = 2**12  # for each round's validation, where the traffic adds up


@dataclass(frozen=True, eq=False)
class Scores(ABC):
    """How a model did on some rows. A `Target` makes them.

    The vectors of several parties add up to that of their pooled rows.
    """

    vector: np.ndarray  # it starts with the number of rows

    @property
    def rows(self) -> int:
        """How many rows were scored."""
        return round(self.vector[0])

    @property
    @abstractmethod
    def weight(self) -> float:
        """How many rows they stand for: the sum of their `data.weight`, or else their number."""

    def __add__(self, other: Self) -> Self:
        return replace(self, vector=self.vector + other.vector)

    def packed(self) -> np.ndarray:
        """As those of rows without weights travel. `Target.unpacked` reads a sum of these."""
        return self.vector

    def compacted(self) -> tuple[np.ndarray, Self]:
        """The places of some entries of `vector`, and scores of only those with the same `metrics`.

        The entries serve any resample of these rows as well.
        """
        return np.arange(len(self.vector)), self

    @abstractmethod
    def distribution(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Where a row has a single score: the rows (K,) between ascending scores (K + 1,)."""

    @abstractmethod
    def choose_margin(self, goal: Threshold) -> float:
        """The one number that validation rows tune, such as the threshold between two classes."""

    @abstractmethod
    def metrics(self, margin: float = 0.0) -> Metrics:
        """Empty without rows. `margin` comes from `choose_margin`."""

    @abstractmethod
    def trivial_guess(self) -> Metrics:
        """The metrics of the best prediction that is the same for all rows."""

    def _sizes(self) -> Metrics:
        """`rows`, and `weighted_rows` if weights make them stand for another number."""
        if math.isclose(self.weight, self.vector[0], rel_tol=1e-6):
            return {"rows": self.rows}
        return {"rows": self.rows, "weighted_rows": self.weight}


def weighted_rows(metrics: Mapping[str, Any]) -> float:
    """The number of rows of which counts such as `alerts` are a part."""
    return metrics.get("weighted_rows") or metrics["rows"]


def labels_for(metrics: Collection[str]) -> dict[str, str]:
    """`LABELS` for a model with these metrics. Only a journey's error is known to be in days."""
    return LABELS | {"mae": "mean absolute error"} if "rmse" in metrics else LABELS


def in_digits(value: float, sign: str = "") -> str:
    """A number of any size with four significant digits or more, and without an exponent."""
    decimals = 3 - math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 3
    return f"{value:{sign},.{min(max(decimals, 0), 12)}f}"


def merit(metrics: Metrics, metric: Metric) -> tuple[float, float]:
    """Higher is better. The loss breaks ties, and decides where the metric is undefined."""
    value = 0.0 if metric == "loss" else metrics.get(metric) or 0.0
    return value, -(metrics["loss"] or 0.0)
