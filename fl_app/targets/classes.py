"""The target of a model that predicts one of several classes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fl_app.data.labels import class_indices, is_yes_or_no
from fl_app.errors import UserError
from fl_app.targets.class_scores import ClassScores
from fl_app.targets.losses import LogLoss
from fl_app.targets.metrics import FINE_BINS
from fl_app.targets.target import Target

# Between classes that are about level, each seed's split might choose another.
_CLEARLY_RARER = 0.8


@dataclass(frozen=True)
class Classes(Target):
    """A label is its class's place in `names`, or -1. Of two classes the second is the positive."""

    names: tuple[str, ...]

    loss = LogLoss()

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def positive(self) -> str | None:
        return self.names[1] if self.width == 2 else None

    def is_known(self, labels: np.ndarray) -> np.ndarray:
        return labels >= 0

    def classes_of(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def flipped(self, labels: np.ndarray) -> np.ndarray:
        return (labels + 1) % self.width

    def predictions(self, logits: np.ndarray, margin: float) -> dict[str, np.ndarray]:
        """`prediction`, and a `p_<class>` for each class."""
        wide = logits.astype(np.float64)
        odds = np.exp(wide - wide.max(axis=1, keepdims=True))
        shares = (odds / odds.sum(axis=1, keepdims=True)).astype(np.float32)
        columns = {"prediction": self._name_array[predicted_classes(wide, margin)]}
        return columns | {f"p_{name}": shares[:, place] for place, name in enumerate(self.names)}

    def score(
        self,
        logits: np.ndarray,
        labels: np.ndarray,
        bins: int = FINE_BINS,
        weights: np.ndarray | None = None,
    ) -> ClassScores:
        return ClassScores.of(logits, labels, bins, weights)

    def scores_from(self, vector: np.ndarray) -> ClassScores:
        return ClassScores(vector, self.width)

    def unpacked(self, packed: np.ndarray) -> ClassScores:
        return ClassScores.unpacked(packed, self.width)

    def no_scores(self, bins: int = FINE_BINS) -> ClassScores:
        return self.scores_from(np.zeros(ClassScores.size(self.width, bins)))

    @cached_property
    def _name_array(self) -> np.ndarray:
        return np.array(self.names, object)


def positive_last(
    names: tuple[str, ...], positive: str | None, count_rows: Callable[[], np.ndarray]
) -> tuple[str, ...]:
    """Classes from `merge_classes`, in a model's order. This alone chooses the positive class.

    It is `data.positive`, or else the one that says yes, or else the clearly rarer one. Only in
    that last case is `count_rows` called, for the (2,) training rows of each.
    """
    if positive is not None:
        place = class_indices(pd.Categorical([positive]), names)[0]
        if place < 0 or len(names) != 2:
            listed = ", ".join(f'"{name}"' for name in names[:10])
            raise UserError(
                f'data.positive="{positive}" must be one of two classes; these are {listed}.'
            )
        return names if place else names[::-1]
    if len(names) != 2 or is_yes_or_no(names):
        return names
    first, second = count_rows()
    return names[::-1] if first < _CLEARLY_RARER * second else names


def predicted_classes(logits: np.ndarray, margin: float) -> np.ndarray:
    """(N,) places, from logits (N, classes). The second of two is predicted from `margin` up."""
    if logits.shape[1] > 2:
        return logits.argmax(axis=1)
    margins = np.subtract(logits[:, 1], logits[:, 0], dtype=np.float64)
    return (margins >= margin).astype(np.int64)
