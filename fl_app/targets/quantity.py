"""The target of a model that predicts a number, with an 80% interval.

A model gives one logit: the number's distance from the labels' mean, in deviations. The interval
is equally wide on both sides on the scale of normal scores, on which the training labels would be
normally distributed. So it leans and widens as the labels do, and stays at zero where many are.
Its half-width there is the model's `margin`, which validation rows set (split conformal
prediction; Lei et al., JASA 2018).
"""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, FiniteFloat
from pydantic.dataclasses import dataclass as checked_dataclass

from fl_app.config.fields import Positive
from fl_app.config.settings import Threshold
from fl_app.targets.class_scores import margin_bins, margin_edges
from fl_app.targets.losses import CURVATURE, SquaredLoss
from fl_app.targets.metrics import FINE_BINS, MAX_LOSS, Metrics, Scores
from fl_app.targets.target import Target

COVERAGE = 0.8
_NORMAL_SCORES = np.linspace(-2.5, 2.5, 51)  # at which the labels' quantiles are kept
_FAR_SCORE = 40.0  # up to which they are continued in a straight line
_WIDEST_MARGIN = 8.0
_FEWEST_ROWS = 10  # that can set a margin
_FARTHEST_LOGIT = 1000.0
_SIDES: tuple[Literal["left"], Literal["right"]] = "left", "right"
_SUMS = 6  # the entries before the histograms
_BINS_A_HISTOGRAM = 8  # so many of the `bins` that two classes would get make one


@checked_dataclass(frozen=True)
class Quantity(Target):
    """A label is the number less `mean`, over `deviation`; NaN where there is none."""

    mean: FiniteFloat
    deviation: Positive
    quantiles: Annotated[tuple[FiniteFloat, ...], Field(min_length=51, max_length=51)]
    never_negative: bool

    loss = SquaredLoss()

    @classmethod
    def of(cls, values: np.ndarray, counts: np.ndarray) -> Self:
        """From a histogram of the training labels: ascending values (K,) and their rows (K,)."""
        values, counts = values[counts > 0], counts[counts > 0]
        mean = np.average(values, weights=counts)
        deviation = np.average((values - mean) ** 2, weights=counts) ** 0.5
        shares = np.array(list(map(NormalDist().cdf, _NORMAL_SCORES)))
        places = np.searchsorted(np.cumsum(counts), shares * counts.sum())
        return cls(
            mean=mean,
            deviation=deviation or abs(mean) or 1.0,
            quantiles=tuple(values[places].tolist()),
            never_negative=bool(values[0] >= 0),
        )

    @property
    def width(self) -> int:
        return 1

    def standardised(self, numbers: np.ndarray) -> np.ndarray:
        """Labels from numbers in the column's own unit."""
        return (numbers - self.mean) / self.deviation

    def is_known(self, labels: np.ndarray) -> np.ndarray:
        return np.isfinite(labels)

    def classes_of(self, labels: np.ndarray) -> np.ndarray:
        return np.zeros(len(labels), np.int64)

    def flipped(self, labels: np.ndarray) -> np.ndarray:
        return -labels

    def predictions(self, logits: np.ndarray, margin: float) -> dict[str, np.ndarray]:
        """`prediction`, `low` and `high`, in the column's own unit."""
        predicted = self._numbers(logits)
        centres = self._centres(predicted)
        scores, quantiles = self._scale
        low = np.minimum(np.interp(centres - margin, scores, quantiles), predicted)
        high = np.maximum(np.interp(centres + margin, scores, quantiles), predicted)
        return {"prediction": predicted, "low": low, "high": high}

    def errors(self, logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each (N,): a row's error in deviations, and the least margin that covers its label."""
        predicted = self._numbers(np.nan_to_num(logits))
        centres = self._centres(predicted)
        # In deviations, so that a label of exactly 0 is still equal to a quantile of 0.
        quantiles = self.standardised(self._scale[1])
        first, last = (self._scores_of(labels, quantiles, side) for side in _SIDES)
        margins = np.maximum(first - centres, centres - last).clip(min=0)
        return self.standardised(predicted) - labels, margins

    def score(
        self,
        logits: np.ndarray,
        labels: np.ndarray,
        bins: int = FINE_BINS,
        weights: np.ndarray | None = None,
    ) -> "QuantityScores":
        weights = np.ones(len(labels)) if weights is None else weights
        errors, margins = self.errors(logits, labels)
        if not np.isfinite(logits).all():  # the loop then sees that training has diverged
            errors = np.full(len(labels), (2 * MAX_LOSS / CURVATURE) ** 0.5)
        summed = np.stack([np.ones(len(labels)), errors**2, abs(errors), labels, labels**2])
        bins //= _BINS_A_HISTOGRAM
        by_margin = np.bincount(needed_margin_bins(margins, bins), weights, bins)
        by_logit = np.bincount(margin_bins(np.nan_to_num(logits[:, 0]), bins), weights, bins)
        vector = np.concatenate([[len(labels)], summed @ weights, by_margin, by_logit])
        return self.scores_from(vector)

    def scores_from(self, vector: np.ndarray) -> "QuantityScores":
        return QuantityScores(vector, self.deviation)

    def no_scores(self, bins: int = FINE_BINS) -> "QuantityScores":
        return self.scores_from(np.zeros(_SUMS + 2 * (bins // _BINS_A_HISTOGRAM)))

    def estimated_scores(
        self, rows: float, means: np.ndarray, margin_shares: np.ndarray
    ) -> "QuantityScores":
        """From the means of the last four sums, and a coarse histogram of the margins needed."""
        bins = FINE_BINS // _BINS_A_HISTOGRAM
        parts = bins // len(margin_shares)
        by_margin = np.repeat(margin_shares, parts) / parts
        return self.scores_from(rows * np.concatenate([[1, 1], means, by_margin, np.zeros(bins)]))

    def _numbers(self, logits: np.ndarray) -> np.ndarray:
        outputs = logits[:, 0].astype(np.float64).clip(-_FARTHEST_LOGIT, _FARTHEST_LOGIT)
        numbers = self.mean + self.deviation * outputs
        return numbers.clip(min=0) if self.never_negative else numbers

    def _centres(self, predicted: np.ndarray) -> np.ndarray:
        """The normal scores of predictions. Of many equal labels, the most central one's."""
        quantiles = self._scale[1]
        first, last = (self._scores_of(predicted, quantiles, side) for side in _SIDES)
        return np.clip(0, first, last)

    def _scores_of(
        self, numbers: np.ndarray, quantiles: np.ndarray, side: Literal["left", "right"]
    ) -> np.ndarray:
        """The least ("left") or the greatest normal score at which each number is a quantile."""
        scores = self._scale[0]
        upper = np.searchsorted(quantiles, numbers, side).clip(1, len(scores) - 1)
        start, span = quantiles[upper - 1], quantiles[upper] - quantiles[upper - 1]
        is_beyond = numbers > start if side == "left" else numbers >= start
        shares = np.divide(numbers - start, span, out=is_beyond.astype(float), where=span > 0)
        return scores[upper - 1] + shares.clip(0, 1) * (scores[upper] - scores[upper - 1])

    @cached_property
    def _scale(self) -> tuple[np.ndarray, np.ndarray]:
        """Ascending normal scores, and the label at each."""
        inner = np.array(self.quantiles)
        stretch = (_FAR_SCORE - _NORMAL_SCORES[-1]) / (_NORMAL_SCORES[-1] - _NORMAL_SCORES[-11])
        lowest = inner[0] - stretch * (inner[10] - inner[0])
        highest = inner[-1] + stretch * (inner[-1] - inner[-11])
        quantiles = np.concatenate([[lowest], inner, [highest]])
        scores = np.concatenate([[-_FAR_SCORE], _NORMAL_SCORES, [_FAR_SCORE]])
        if self.never_negative and lowest < 0:  # the line ends at zero
            scores[0] = np.interp(0, quantiles[:2], scores[:2]) - 1e-9
            quantiles[0] = 0
        return scores, quantiles


@dataclass(frozen=True, eq=False)
class QuantityScores(Scores):
    """Six sums, then the rows by the margin that covers their label, and by their logit.

    The sums are of rows, weights, squared errors, absolute errors, labels and squared labels.
    """

    deviation: float

    @property
    def weight(self) -> float:
        return float(self.vector[1])

    def distribution(self) -> tuple[np.ndarray, np.ndarray]:
        counts = self._histograms[1]
        return counts, margin_edges(len(counts))

    def choose_margin(self, goal: Threshold) -> float:
        """The half-width at which a new row is covered with a chance of `COVERAGE`."""
        if self.rows < _FEWEST_ROWS or not self.weight:
            return NormalDist().inv_cdf((1 + COVERAGE) / 2)  # what a model without skill needs
        edges, covered = self._coverages
        wanted = COVERAGE * (1 + 0.5 / self.rows)
        return float(edges[np.searchsorted(covered[:-1], wanted)])

    def metrics(self, margin: float = 0.0) -> Metrics:
        if not (self.rows and self.weight):
            return {}
        squared, absolute = self.vector[2:4] / self.weight
        metrics = self._of_squared_error(squared) | {
            "mae": float(absolute * self.deviation),
            "coverage": float(np.interp(margin, *self._coverages)),
        }
        return metrics | self._sizes()

    def trivial_guess(self) -> Metrics:
        """The metrics of giving every row the labels' mean."""
        return self._of_squared_error(self._variance) if self.rows and self.weight else {}

    def _of_squared_error(self, squared: float) -> Metrics:
        return {
            "loss": float(CURVATURE / 2 * squared),
            "rmse": float(squared**0.5 * self.deviation),
            "r2": float(1 - squared / self._variance) if self._variance > 1e-6 else None,
        }

    @property
    def _variance(self) -> float:
        mean, mean_square = self.vector[4:_SUMS] / self.weight
        return max(0.0, float(mean_square - mean**2))

    @property
    def _histograms(self) -> np.ndarray:
        return self.vector[_SUMS:].reshape(2, -1)

    @property
    def _coverages(self) -> tuple[np.ndarray, np.ndarray]:
        """Ascending margins, and the share of the rows that each covers."""
        counts = self._histograms[0]
        edges = _WIDEST_MARGIN * np.linspace(0, 1, len(counts) + 1) ** 2
        return edges, np.append(0, np.cumsum(counts)) / max(counts.sum(), 1e-12)


def needed_margin_bins(margins: np.ndarray, bins: int) -> np.ndarray:
    """The bin of each margin that a row needs. The bins are finest near 0."""
    return np.minimum(np.sqrt(margins / _WIDEST_MARGIN) * bins, bins - 1).astype(np.int64)
