"""Scores under DP: the cells in which rows are counted, and what their noised counts tell.

An interval comes from repeating the noise on the estimate. It is meant to hold the metric that
exact sums would give on the same rows, and says nothing of how other rows would differ.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fl_app.targets.class_scores import ClassScores, margin_bins, margin_edges, row_losses
from fl_app.targets.metrics import FINE_BINS, LOWER_IS_BETTER, Intervals, Metrics, Scores

_MARGIN_BINS = 128  # for two classes
_SUB_BINS = 8  # over which each is spread, so that a threshold can fall inside it
_SPARE_BINS = 2  # on each side of the stretch in which rows show
_LOSS_EDGES = np.array([0, 0.1, 0.3, 0.6, 1, 1.5, 2, 3, 4, 6, 10])  # for more classes
_LOSS_BINS = len(_LOSS_EDGES) - 1
_DRAWS = 200
# For intervals of 95%. With few positives the estimate's draws vary less than the truth's would.
_COVERED_DRAWS = 0.99
# The counts do not show where in a bin its rows lie. These are the deviations of the log-density's
# slope across a bin: the part that all bins of a class share, and each one's own.
_SHARED_SLOPE, _OWN_SLOPE = 0.7, 2.0
_COUNTS = ("rows", "alerts", "caught", "missed")
_OF_POSITIVES = ("auc", "average_precision", "precision", "recall", "caught", "missed")
_UNSEEN_ROWS = 3.0  # deviations of the noise
_CLEAR_POSITIVES = 2.5  # deviations of the noise
# The widest interval with which a metric still says something. That of the loss is relative.
_WIDEST, _WIDEST_AUC = 0.5, 0.3


def cell_count(classes: int) -> int:
    """How many cells the rows of one split are counted in."""
    return 2 * _MARGIN_BINS if classes == 2 else 3 * classes + 2 * _LOSS_BINS


def cells_a_row(classes: int) -> int:
    """In how many cells each row counts."""
    return 1 if classes == 2 else 3


def score_cells(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(N, `cells_a_row`) from logits (N, classes).

    Two classes have a histogram of margins each. More have by class the misses, the hits and the
    guesses, and then the losses outside and in the top 3.
    """
    logits = np.nan_to_num(logits.astype(np.float64)).clip(-1e30, 1e30)
    classes = logits.shape[1]
    if classes == 2:
        bins = margin_bins(logits[:, 1] - logits[:, 0], _MARGIN_BINS)
        return (labels * _MARGIN_BINS + bins)[:, None]
    guesses = logits.argmax(axis=1)
    losses, ranks = row_losses(logits, labels)
    outcome = (guesses == labels) * classes + labels
    loss = 3 * classes + (ranks < 3) * _LOSS_BINS + np.digitize(losses, _LOSS_EDGES[1:-1])
    return np.column_stack([outcome, 2 * classes + guesses, loss])


def within_site_sums(counts: np.ndarray) -> np.ndarray:
    """(2,) from one site's (cells,) counts of two classes: w (2 AUC - 1), and w.

    With P positives and N negatives the weight w is P N / (P + N). A row moves each by less than 1.
    """
    negatives, positives = counts.reshape(2, -1)
    outranked, outranking = negatives.cumsum() - negatives, negatives.sum() - negatives.cumsum()
    pairs = np.array([positives @ (outranked - outranking), positives.sum() * negatives.sum()])
    return pairs / max(1.0, counts.sum())


def within_site_auc(sums: np.ndarray, deviation: float) -> tuple[Metrics, Intervals]:
    """From a noised total of `within_site_sums`."""
    noise = np.random.default_rng(0).normal(0, deviation, (2, _DRAWS))
    lead, weight = sums[:, None] + np.column_stack([np.zeros(2), noise])
    auc = np.divide(lead, weight, out=np.full(len(lead), np.nan), where=weight > 0) / 2 + 0.5
    low, high = np.nan_to_num(_interval(auc[0], auc[1:]), nan=0.5).clip(0, 1).tolist()
    intervals: Intervals = {"auc": [low, high] if weight[0] > 0 else [0.0, 1.0]}
    return without_drowned({"auc": float(auc[0].clip(0, 1))}, intervals), intervals


@dataclass(frozen=True, eq=False)
class NoisedScores:
    """The noised counts of `score_cells` in some splits.

    `deviations` is infinite for cells whose counts may be far too low, whatever the noise.
    """

    counts: np.ndarray  # (splits, cells)
    deviations: np.ndarray  # (cells,)
    classes: int

    def estimate(self, split: int) -> Scores:
        """The scores that the counts of one split point to."""
        counts = self._cleaned(self.counts[split])
        if self.classes > 2:
            return _from_outcomes(counts, self.classes, place=0.5)
        even = np.full((2, _MARGIN_BINS, _SUB_BINS), 1 / _SUB_BINS)
        return _from_margins(counts, even, FINE_BINS)

    def hides_positives(self, split: int) -> bool:
        """Whether, of two classes, the positives' number is within reach of the noise."""
        if self.classes != 2:
            return False
        stretch = self._stretches[1]
        noise = np.linalg.norm(self.deviations[stretch])
        return bool(self.counts[split, stretch].sum() <= _CLEAR_POSITIVES * noise)

    def intervals(self, split: int, margin: float) -> Intervals:
        """For each metric of the `estimate` at this threshold."""
        random = np.random.default_rng(split)
        cleaned = self._cleaned(self.counts[split])
        noise = random.normal(size=(_DRAWS, len(cleaned))) * self._noise
        draws = [self._drawn(self._cleaned(cleaned + one), random).metrics(margin) for one in noise]
        is_unbounded = np.isinf(self.deviations).any()
        estimate = self.estimate(split).metrics(margin)
        # A few rows may lie where the cleaned counts have none, and so in none of the draws.
        unseen = _UNSEEN_ROWS * self._noise.max()
        positives = (estimate.get("caught") or 0) + (estimate.get("missed") or 0)
        of_rows = dict.fromkeys(_COUNTS, 1.0) | {"recall": positives}
        of_rows |= {"precision": estimate.get("alerts") or 0.0}
        of_rows |= {"false_positive_rate": (estimate.get("rows") or 0) - positives}
        intervals = {}
        for name, value in estimate.items():
            drawn = np.array([metrics.get(name) for metrics in draws], float)
            most = np.inf if name in (*_COUNTS, "loss") else 1.0
            least = unseen / max(1.0, of_rows.get(name, np.inf))
            low, high = _interval(value, drawn, least)
            if is_unbounded or (name in _OF_POSITIVES and self.hides_positives(split)):
                low, high = 0.0, np.inf
            high = min(high, most)
            intervals[name] = [max(low, 0.0), high if high < np.inf else None]
        return intervals

    @cached_property
    def _noise(self) -> np.ndarray:
        return np.nan_to_num(self.deviations, posinf=0.0)

    @cached_property
    def _stretches(self) -> list[slice]:
        """The runs of cells that are cleaned together. All other cells hold only noise."""
        if self.classes > 2:
            bounds = np.cumsum([0, *[self.classes] * 3, _LOSS_BINS, _LOSS_BINS])
            return list(map(slice, bounds[:-1], bounds[1:]))
        # The splits have about the same distribution, so together they show where it lies.
        totals = self.counts.sum(axis=0).reshape(2, -1)
        noise = self._noise.reshape(2, -1)[:, 0] * len(self.counts) ** 0.5
        found = [_support(*pair) for pair in zip(totals, noise, strict=True)]
        shown = [own for own in found if own.stop > own.start] or [slice(0, 0)]
        # A few positives among the negatives are lost in the noise, but decide the AUC.
        first = max(0, min(own.start for own in shown) - _SPARE_BINS)
        stop = min(_MARGIN_BINS, max(own.stop for own in shown) + _SPARE_BINS)
        return [slice(first, stop), slice(_MARGIN_BINS + first, _MARGIN_BINS + stop)]

    def _cleaned(self, counts: np.ndarray) -> np.ndarray:
        cleaned = np.zeros(len(counts))
        for stretch in self._stretches:
            cleaned[stretch] = _non_negative(counts[stretch])
        return cleaned

    def _drawn(self, counts: np.ndarray, random: np.random.Generator) -> Scores:
        """The scores of these counts, with the rows at random places within their cells."""
        if self.classes > 2:
            return _from_outcomes(counts, self.classes, place=random.uniform(0.1, 0.9))
        shared = random.normal(0, _SHARED_SLOPE, (2, 1, 1))
        slopes = random.normal(shared, _OWN_SLOPE, (2, _MARGIN_BINS, 1))
        shares = np.exp(slopes * np.linspace(-0.5, 0.5, _SUB_BINS))
        shares /= shares.sum(axis=2, keepdims=True)
        return _from_margins(counts, shares, _MARGIN_BINS * _SUB_BINS)


def without_drowned(metrics: Metrics, intervals: Intervals) -> Metrics:
    """The metrics, with None for each whose interval is too wide to tell anything. Counts stay."""
    kept = dict(metrics)
    for name, (low, high) in intervals.items():
        widest = _WIDEST_AUC if name == "auc" else _WIDEST
        if name in LOWER_IS_BETTER:  # errors have no fixed scale
            widest = metrics[name] or 0.0
        if name not in _COUNTS and (high is None or high - (low or 0) > widest):
            kept[name] = None
    return kept


def _interval(value: float | None, drawn: np.ndarray, least: float = 0.0) -> tuple[float, float]:
    """Around `value`, as far on both sides as the draws reach on either.

    Making counts non-negative biases a metric, and not always in the draws as in the estimate.
    """
    errors = np.nan_to_num(abs(drawn - (np.nan if value is None else value)), nan=np.inf)
    reach = max(least, float(np.quantile(errors, _COVERED_DRAWS, method="higher")))
    return (value or 0.0) - reach, (value or 0.0) + reach


def _support(histogram: np.ndarray, deviation: float) -> slice:
    """The stretch of bins in which the counts, taken together, stand out most from the noise."""
    gains = np.append(0, np.cumsum(histogram - deviation / 2))
    stop = int(np.argmax(gains - np.minimum.accumulate(gains)))
    return slice(int(np.argmin(gains[: stop + 1])), stop)


def _non_negative(histogram: np.ndarray) -> np.ndarray:
    """The counts whose running total is the nearest that never falls. Clipping would add rows."""
    from scipy.optimize import isotonic_regression  # slow to import

    totals = isotonic_regression(np.cumsum(histogram)).x.clip(0, max(0.0, histogram.sum()))
    return np.diff(totals, prepend=0)


def _from_margins(counts: np.ndarray, shares: np.ndarray, bins: int) -> Scores:
    """`shares` (2, margin bins, sub-bins) spreads each count over its bin."""
    width = bins // (_MARGIN_BINS * _SUB_BINS)
    spread = (counts.reshape(2, -1, 1) * shares).reshape(2, -1)
    histograms = np.zeros((2, bins))
    histograms[:, width // 2 :: width] = spread
    margins = margin_edges(2 * spread.shape[1])[1::2]
    loss = spread[0] @ np.logaddexp(0, margins) + spread[1] @ np.logaddexp(0, -margins)
    rows = spread.sum()
    return ClassScores(np.concatenate([[rows, loss, rows], histograms.ravel()]), 2)


def _from_outcomes(counts: np.ndarray, classes: int, place: float) -> Scores:
    """`place` says where, from 0 to 1, the losses lie within their bins."""
    misses, hits, guessed = counts[: 3 * classes].reshape(3, -1)
    losses = counts[3 * classes :].reshape(2, -1)
    actual = hits + misses
    rows = actual.sum()
    shares = losses / max(losses.sum(), 1.0)
    loss = rows * shares.sum(axis=0) @ (_LOSS_EDGES[:-1] + place * np.diff(_LOSS_EDGES))
    in_top3 = max(hits.sum(), rows * shares[1].sum())
    by_class = hits, np.maximum(guessed, hits), actual
    return ClassScores(np.concatenate([[rows, loss, in_top3], *by_class]), classes)
