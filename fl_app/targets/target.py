"""A target: what a model predicts, and how its predictions are scored."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from fl_app.targets.losses import Loss, output_count
from fl_app.targets.metrics import FINE_BINS, Scores

_LOGITS_AT_ONCE = 2**21


class Target(ABC):
    """The parties settle it once, and everything else finds it as `schema.target`.

    >>> target = schema.target
    >>> target.score(model.logits(rows), task.targets(rows, schema)).metrics()
    """

    loss: ClassVar[Loss]

    @property
    @abstractmethod
    def width(self) -> int:
        """How many logits a model gives each row."""

    @property
    def outputs(self) -> int:
        """How many margins trees and linear models give each row."""
        return output_count(self.width)

    @property
    def positive(self) -> str | None:
        """The class that alerts and a history's frauds are about. Only two classes have one."""
        return None

    @property
    def rows_at_once(self) -> int:
        """How many rows' logits fit in memory with ease."""
        return _LOGITS_AT_ONCE // self.width

    @abstractmethod
    def is_known(self, labels: np.ndarray) -> np.ndarray:
        """(N,): which labels from `Task.targets` are neither blank nor foreign to the target."""

    @abstractmethod
    def classes_of(self, labels: np.ndarray) -> np.ndarray:
        """(N,) numbers below `width`, by which rows with these known labels are weighed."""

    @abstractmethod
    def flipped(self, labels: np.ndarray) -> np.ndarray:
        """(N,): the wrong labels that a simulated attacker trains on."""

    @abstractmethod
    def predictions(self, logits: np.ndarray, margin: float) -> dict[str, np.ndarray]:
        """The columns that `predict` writes, for logits (N, width)."""

    @abstractmethod
    def score(
        self,
        logits: np.ndarray,
        labels: np.ndarray,
        bins: int = FINE_BINS,
        weights: np.ndarray | None = None,
    ) -> Scores:
        """From logits (N, width), known labels (N,) and the rows' `data.weight` (N,), if any."""

    @abstractmethod
    def scores_from(self, vector: np.ndarray) -> Scores:
        """From a `Scores.vector`, or a sum of several."""

    def unpacked(self, packed: np.ndarray) -> Scores:
        """From a sum of `Scores.packed`."""
        return self.scores_from(packed)

    @abstractmethod
    def no_scores(self, bins: int = FINE_BINS) -> Scores:
        """Those of no rows."""
