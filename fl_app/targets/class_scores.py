"""The scores of a model that predicts classes."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fl_app.config.settings import Threshold
from fl_app.targets.metrics import FINE_BINS, MAX_LOSS, Metrics, Scores

# Two-class scores are counted by their margin (the difference of the logits), in bins that are
# finest around zero and reach ±200.
_REACH = 6.0
_HEAD = 3  # the entries before the histograms or counts
_PACKING = 2.0**26  # a float64, and the secure sum, hold 26 bits on each side of the point exactly


@dataclass(frozen=True, eq=False)
class ClassScores(Scores):
    """[rows, loss, top-3 hits], then a margin histogram per class or three counts per class.

    In all but the first entry, a row counts as often as its `data.weight` says.
    """

    classes: int
    uneven_edges: np.ndarray | None = None  # once `compacted` has merged the empty bins

    @staticmethod
    def size(classes: int, bins: int = FINE_BINS) -> int:
        """The length of `vector`."""
        return _HEAD + (2 * bins if classes == 2 else 3 * classes)

    def packed(self) -> np.ndarray:
        """As it travels. A bin is one number, whose fraction counts the positives."""
        if self.classes != 2:
            return self.vector
        negatives, positives = self.histograms
        return np.concatenate([self.vector[:_HEAD], negatives + positives / _PACKING])

    @classmethod
    def unpacked(cls, packed: np.ndarray, classes: int) -> Self:
        """From the sum of several nodes' `packed`."""
        if classes != 2:
            return cls(packed, classes)
        fractions, negatives = np.modf(packed[_HEAD:])
        return cls(np.concatenate([packed[:_HEAD], negatives, fractions * _PACKING]), classes)

    @classmethod
    def of(
        cls,
        logits: np.ndarray,
        labels: np.ndarray,
        bins: int = FINE_BINS,
        weights: np.ndarray | None = None,
    ) -> Self:
        """From logits (N, classes) and class indices (N,), and any weights (N,)."""
        classes = logits.shape[1]
        by_class = logits.T.astype(np.float64, order="C")
        finite = np.isfinite(logits).all()
        if not finite:
            by_class = np.nan_to_num(by_class).clip(-1e30, 1e30)
        losses, ranks = row_losses(by_class.T, labels)
        if not finite:
            losses[:] = MAX_LOSS  # huge, yet within the range of a masked sum
        weights = np.ones(len(labels)) if weights is None else weights
        head = [len(labels), (weights * losses.clip(max=MAX_LOSS)).sum(), weights[ranks < 3].sum()]
        if classes == 2:
            cells = labels * bins + margin_bins(by_class[1] - by_class[0], bins)
            return cls(np.concatenate([head, np.bincount(cells, weights, 2 * bins)]), classes)
        guesses = logits.argmax(axis=1)
        hits = np.bincount(labels, weights * (guesses == labels), classes)
        counts = [np.bincount(kind, weights, classes) for kind in (guesses, labels)]
        return cls(np.concatenate([head, hits, *counts]), classes)

    @property
    def weight(self) -> float:
        return float(self.vector[_HEAD:].sum() if self.classes == 2 else self.counts()[2].sum())

    @property
    def histograms(self) -> np.ndarray:
        """With two classes, (2, bins): the margins of the negatives and of the positives."""
        return self.vector[_HEAD:].reshape(2, -1)

    @property
    def edges(self) -> np.ndarray:
        """(bins + 1,) the margins between which `histograms` counts."""
        if self.uneven_edges is not None:
            return self.uneven_edges
        return margin_edges(self.histograms.shape[1])

    def compacted(self) -> tuple[np.ndarray, Self]:
        if self.classes != 2:
            return super().compacted()
        used = np.flatnonzero(self.histograms.any(axis=0))
        bins = self.histograms.shape[1]
        places = np.concatenate([np.arange(_HEAD), _HEAD + used, _HEAD + bins + used])
        edges = self.edges[np.append(used, bins)]
        return places, replace(self, vector=self.vector[places], uneven_edges=edges)

    def distribution(self) -> tuple[np.ndarray, np.ndarray] | None:
        return (self.histograms.sum(axis=0), self.edges) if self.classes == 2 else None

    def counts(self, margin: float = 0.0) -> np.ndarray:
        """(3, classes): the rows that each was rightly guessed for, was guessed for, and has."""
        if self.classes > 2:
            return self.vector[_HEAD:].reshape(3, -1)
        cut = np.searchsorted(self.edges, margin)
        below = self.histograms[:, :cut].sum(axis=1)
        above = self.histograms[:, cut:].sum(axis=1)
        confusion = np.stack([below, above], axis=1)
        return np.stack([confusion.diagonal(), confusion.sum(axis=0), confusion.sum(axis=1)])

    @cached_property
    def curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Falling margins, with how many negatives and positives lie at or above each."""
        negatives, positives = self.histograms
        used = np.flatnonzero(negatives + positives != 0)[::-1]
        # Each margin lies midway between two occupied bins, the safest place for new rows.
        midway = (used[:-1] + 1 + used[1:]) // 2
        cuts = np.concatenate([[len(negatives)], midway, used[-1:]])
        false = np.append(0, negatives[used].cumsum())
        true = np.append(0, positives[used].cumsum())
        return self.edges[cuts], false, true

    def calibration(self) -> np.ndarray:
        """(3, 10) by tenth of the chance: the rows, their summed chances, the positives."""
        negatives, positives = self.histograms
        rows = negatives + positives
        chances = chance((self.edges[:-1] + self.edges[1:]) / 2)
        tenths = np.minimum(chances * 10, 9).astype(int)
        summed = rows, rows * chances, positives
        return np.stack([np.bincount(tenths, weights, 10) for weights in summed])

    def as_expected(self) -> Self:
        """With two classes, the scores if each row were positive to the degree of its chance."""
        rows = self.histograms.sum(axis=0)
        positives = rows * chance((self.edges[:-1] + self.edges[1:]) / 2)
        vector = np.concatenate([self.vector[:_HEAD], rows - positives, positives])
        return replace(self, vector=vector)

    def choose_margin(self, goal: Threshold) -> float:
        """The decision threshold that meets an alert budget or else maximises macro-F1."""
        if self.classes != 2 or not (self.rows and self.weight):
            return 0.0
        margins, false, true = self.curve
        negatives, positives = false[-1], true[-1]
        if goal.alert_rate:
            return float(margins[false + true <= goal.alert_rate * (negatives + positives)][-1])
        if goal.false_positive_rate:
            return float(margins[false <= goal.false_positive_rate * negatives][-1])
        if not (negatives and positives):
            return 0.0
        errors = false + positives - true
        f1 = sum(hits / (hits + errors / 2) for hits in (true, negatives - false))
        return float(margins[np.argmax(f1)])

    def metrics(self, margin: float = 0.0) -> Metrics:
        """Empty without rows. `margin` is the threshold between two classes."""
        weight = self.weight
        if not (self.rows and weight):
            return {}
        hits, guessed, actual = self.counts(margin)
        seen = guessed + actual > 0
        metrics = {
            "loss": self.vector[1] / weight,
            "accuracy": hits.sum() / weight,
            "macro_f1": (2 * hits[seen] / (guessed + actual)[seen]).mean(),
        }
        if self.classes > 2:
            metrics["top3_accuracy"] = self.vector[2] / weight
        else:
            metrics |= self._ranking()
            metrics |= {
                "precision": _ratio(hits[1], guessed[1]),
                "recall": _ratio(hits[1], actual[1]),
                "false_positive_rate": _ratio(guessed[1] - hits[1], actual[0]),
                "alerts": guessed[1],
                "caught": hits[1],
                "missed": actual[1] - hits[1],
            }
        metrics |= self._sizes()
        return {name: None if value is None else float(value) for name, value in metrics.items()}

    def trivial_guess(self) -> Metrics:
        """The metrics of giving every row the classes' shares, and so the commonest class."""
        _, _, actual = self.counts()
        if not self.rows or not (actual > 0).any():
            return {}
        shares = np.sort(actual[actual > 0])[::-1] / actual[actual > 0].sum()
        commonest = shares[0]
        metrics = {
            "loss": -shares @ np.log(shares),
            "accuracy": commonest,
            "macro_f1": 2 * commonest / (1 + commonest) / len(shares),
        }
        if self.classes > 2:
            metrics["top3_accuracy"] = shares[:3].sum()
        elif len(shares) == 2:
            metrics |= {"auc": 0.5, "average_precision": actual[1] / actual.sum()}
        return {name: float(value) for name, value in metrics.items()}

    def _ranking(self) -> Metrics:
        _, false, true = self.curve
        negatives, positives = false[-1], true[-1]
        if not (negatives and positives):
            return {"auc": None, "average_precision": None}
        precision = true[1:] / (true + false)[1:]
        return {
            "auc": float(np.trapezoid(true, false)) / (positives * negatives),
            "average_precision": np.diff(true) @ precision / positives,
        }


def row_losses(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For finite logits (N, classes): each row's loss, and how many classes outrank its own."""
    by_class = logits.T
    true = by_class[labels, np.arange(len(labels))]
    top = by_class.max(axis=0)
    shifted = by_class - top
    losses = np.log(np.exp(shifted, out=shifted).sum(axis=0)) + (top - true)
    return losses, (by_class > true).sum(axis=0, dtype=np.int32)


@cache
def margin_edges(bins: int) -> np.ndarray:
    """(bins + 1,) the ascending bounds of the margins' bins."""
    return np.sinh((np.arange(bins + 1) - bins // 2) * (2 * _REACH / bins))


def margin_bins(margins: np.ndarray, bins: int) -> np.ndarray:
    """The bin of each margin."""
    place = np.floor(np.arcsinh(margins) * (bins / (2 * _REACH))) + bins // 2
    return place.clip(0, bins - 1).astype(np.int64)


def chance(margin: ArrayLike) -> np.ndarray:
    """The positive class's probability at a margin: the sigmoid, without overflow."""
    return (1 + np.tanh(np.divide(margin, 2))) / 2


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
