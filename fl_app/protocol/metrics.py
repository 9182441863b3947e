"""Evaluation as statistics that add up, so that figures are those of the pooled rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fl_app.config.settings import Metric, Threshold

Metrics = dict[str, float | None]
MAX_LOSS = 1e4  # per row; only a diverged model comes near it

# Two-class scores are counted by their margin (the difference of the logits), in bins that are
# finest around zero and reach ±200.
_BINS = 2**15
_REACH = 6.0
EDGES = np.sinh((np.arange(_BINS + 1) - _BINS // 2) * (2 * _REACH / _BINS))


@dataclass(frozen=True, eq=False)
class Scores:
    """[rows, loss, top-3 hits], then a margin histogram per class or three counts per class."""

    vector: np.ndarray
    classes: int

    @staticmethod
    def size(classes: int) -> int:
        return 3 + (2 * _BINS if classes == 2 else 3 * classes)

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray) -> "Scores":
        classes = logits.shape[1]
        # A broken model must show as a huge loss, which even a masked sum can carry.
        broken = not np.isfinite(logits).all()
        by_class = np.nan_to_num(logits.T.astype(np.float64, order="C")).clip(-1e30, 1e30)
        true = by_class[labels, np.arange(len(labels))]
        top = by_class.max(axis=0)
        losses = np.log(np.exp(by_class - top).sum(axis=0)) + (top - true)
        loss = MAX_LOSS * len(labels) if broken else losses.clip(max=MAX_LOSS).sum()
        head = [len(labels), loss, ((by_class > true).sum(axis=0) < 3).sum()]
        if classes == 2:
            cells = labels * _BINS + _bin(by_class[1] - by_class[0])
            return cls(np.concatenate([head, np.bincount(cells, minlength=2 * _BINS)]), classes)
        guesses = logits.argmax(axis=1)
        kinds = labels[guesses == labels], guesses, labels
        counts = [np.bincount(kind, minlength=classes) for kind in kinds]
        return cls(np.concatenate([head, *counts]), classes)

    @property
    def rows(self) -> int:
        return round(self.vector[0])

    @property
    def histograms(self) -> np.ndarray:
        """With two classes, the margins of the negatives and of the positives."""
        return self.vector[3:].reshape(2, _BINS)

    def counts(self, margin: float = 0.0) -> np.ndarray:
        """For each class, the rows that it was rightly guessed for, was guessed for, and has."""
        if self.classes > 2:
            return self.vector[3:].reshape(3, -1)
        sides = np.hsplit(self.histograms, [np.searchsorted(EDGES, margin)])
        confusion = np.stack([side.sum(1) for side in sides], axis=1)
        return np.stack([confusion.diagonal(), confusion.sum(0), confusion.sum(1)])

    @cached_property
    def curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Falling margins, with how many negatives and positives lie at or above each."""
        negatives, positives = self.histograms
        used = np.flatnonzero(negatives + positives)[::-1]
        # Each margin lies midway between two occupied bins, the safest place for new rows.
        cuts = np.concatenate([[_BINS], (used[:-1] + 1 + used[1:]) // 2, used[-1:]])
        false, true = (np.append(0, n[used].cumsum()) for n in (negatives, positives))
        return EDGES[cuts], false, true

    def choose_margin(self, goal: Threshold) -> float:
        """The decision threshold that meets an alert budget or else maximises macro-F1."""
        if self.classes != 2 or not self.rows:
            return 0.0
        margins, false, true = self.curve
        if goal.alert_rate:
            return float(margins[false + true <= goal.alert_rate * self.rows][-1])
        if goal.false_positive_rate:
            return float(margins[false <= goal.false_positive_rate * false[-1]][-1])
        if not (false[-1] and true[-1]):
            return 0.0
        errors = false + true[-1] - true
        f1 = sum(hits / (hits + errors / 2) for hits in (true, false[-1] - false))
        return float(margins[np.argmax(f1)])

    def metrics(self, margin: float = 0.0) -> Metrics:
        """Empty without rows. `margin` is the threshold between two classes."""
        if not self.rows:
            return {}
        hits, guessed, actual = self.counts(margin)
        seen = guessed + actual > 0
        metrics = {
            "loss": self.vector[1] / self.rows,
            "accuracy": hits.sum() / self.rows,
            "macro_f1": (2 * hits[seen] / (guessed + actual)[seen]).mean(),
        }
        if self.classes > 2:
            metrics["top3_accuracy"] = self.vector[2] / self.rows
        else:
            metrics |= self._ranking() | {
                "precision": hits[1] / guessed[1] if guessed[1] else None,
                "recall": hits[1] / actual[1] if actual[1] else None,
                "false_positive_rate": (guessed[1] - hits[1]) / actual[0] if actual[0] else None,
                "alerts": guessed[1],
                "caught": hits[1],
                "missed": actual[1] - hits[1],
            }
        metrics["rows"] = self.rows
        return {name: None if value is None else float(value) for name, value in metrics.items()}

    def _ranking(self) -> Metrics:
        _, false, true = self.curve
        if not (false[-1] and true[-1]):
            return {"auc": None, "average_precision": None}
        precision = true[1:] / (true + false)[1:]
        return {
            "auc": float(np.trapezoid(true, false)) / (true[-1] * false[-1]),
            "average_precision": np.diff(true) @ precision / true[-1],
        }


def merit(metrics: Metrics, metric: Metric) -> tuple[float, float]:
    """Higher is better. The loss breaks ties, and decides where the metric is undefined."""
    loss = metrics["loss"] or 0.0
    return (0.0 if metric == "loss" else metrics.get(metric) or 0.0), -loss


def _bin(margins: np.ndarray) -> np.ndarray:
    place = np.floor(np.arcsinh(margins) * (_BINS / (2 * _REACH))) + _BINS // 2
    return place.clip(0, _BINS - 1).astype(np.int64)
