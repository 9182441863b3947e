"""Validation and test scores under DP: coarse histograms that stand up to noise."""

from dataclasses import dataclass

import numpy as np

from fl_app.data.splits import Split
from fl_app.learners.evaluation import learner_at
from fl_app.learners.learner import in_blocks
from fl_app.privacy.noise import bounded_histogram
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Sensitivity, Shapes
from fl_app.protocol.shard import Shard
from fl_app.targets.class_scores import ClassScores, margin_bins, margin_edges, row_losses
from fl_app.targets.metrics import FINE_BINS, Scores

_SPLITS = (Split.VALIDATION, Split.TEST)
_MARGIN_BINS = 128  # for two classes
_SUB_BINS = 8  # over which each is spread, so that a threshold can fall inside it
_LOSS_EDGES = np.array([0, 0.1, 0.3, 0.6, 1, 1.5, 2, 3, 4, 6, 10])  # for more classes
_LOSSES = (_LOSS_EDGES[:-1] + _LOSS_EDGES[1:]) / 2
_CELLS_A_ROW = 3  # with more classes: its outcome, its guess and its loss
_ROWS_AT_ONCE = 2**13


@dataclass(frozen=True, eq=False)
class NoisedEvaluate(Query):
    """`counts` (2, cells) of the validation rows and of the test rows; see `read_scores`."""

    state: Arrays  # the learner's `model_keys`

    remembered = True

    def shapes(self, plan: Plan) -> Shapes:
        classes = len(plan.schema.classes)
        cells = 2 * _MARGIN_BINS if classes == 2 else 3 * classes + 2 * len(_LOSSES)
        return {"counts": (len(_SPLITS), cells)}

    def compute(self, shard: Shard) -> Arrays:
        splits, size = self.shapes(shard.plan)["counts"]
        by_split = [shard.rows(split) for split in _SPLITS]
        cells = [number * size + self._cells(shard, rows) for number, rows in enumerate(by_split)]
        units = shard.units(np.concatenate(by_split))
        counts = bounded_histogram(np.concatenate(cells), units, splits * size)
        return {"counts": counts.reshape(splits, size)}

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(1.0, held_out=plan.protection.in_one_split)

    def _cells(self, shard: Shard, rows: np.ndarray) -> np.ndarray:
        """(len(rows), k) the cells that each row counts in."""
        two_classes = len(shard.plan.schema.classes) == 2
        blocks = [np.empty((0, 1 if two_classes else _CELLS_A_ROW), np.int64)]
        cells_of = _margin_cells if two_classes else _outcome_cells
        for some in in_blocks(rows, _ROWS_AT_ONCE):
            logits = learner_at(shard).logits(self.state, shard, some)
            logits = np.nan_to_num(logits.astype(np.float64)).clip(-1e30, 1e30)
            blocks.append(cells_of(logits, shard.examples.labels[some]))
        return np.concatenate(blocks)


def read_scores(counts: np.ndarray, classes: int, deviation: float) -> list[Scores]:
    """Estimates of the validation and the test scores, from the total of `NoisedEvaluate`.

    A unit of several rows weighs about as much as a single row.
    """
    if classes > 2:
        return [_from_outcomes(own * _CELLS_A_ROW**0.5, classes) for own in counts]
    histograms = counts.reshape(len(_SPLITS), 2, _MARGIN_BINS).copy()
    for label in range(2):
        # Both splits have the same distribution, so together they show where it lies.
        inside = _support(histograms[:, label].sum(axis=0), deviation * len(_SPLITS) ** 0.5)
        for histogram in histograms[:, label]:
            cleaned = _non_negative(histogram[inside])
            histogram[:] = 0
            histogram[inside] = cleaned
    return [_from_margins(own) for own in histograms]


def _margin_cells(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    bins = margin_bins(logits[:, 1] - logits[:, 0], _MARGIN_BINS)
    return (labels * _MARGIN_BINS + bins)[:, None]


def _outcome_cells(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """By class the misses, the hits and the guesses; then the losses outside and in the top 3."""
    classes = logits.shape[1]
    guesses = logits.argmax(axis=1)
    losses, ranks = row_losses(logits, labels)
    loss_bins = np.digitize(losses, _LOSS_EDGES[1:-1])
    outcome = (guesses == labels) * classes + labels
    loss = 3 * classes + (ranks < 3) * len(_LOSSES) + loss_bins
    return np.column_stack([outcome, 2 * classes + guesses, loss])


def _support(histogram: np.ndarray, deviation: float) -> slice:
    """The stretch of bins in which the counts, taken together, stand out most from the noise."""
    gains = np.append(0, np.cumsum(histogram - deviation / 2))
    stop = int(np.argmax(gains - np.minimum.accumulate(gains)))
    return slice(int(np.argmin(gains[: stop + 1])), stop)


def _non_negative(histogram: np.ndarray) -> np.ndarray:
    """The counts whose running total is the nearest that never falls. Clipping would add rows."""
    from scipy.optimize import isotonic_regression  # slow to import

    if not len(histogram):
        return histogram
    totals = isotonic_regression(np.cumsum(histogram)).x.clip(min=0)
    return np.diff(totals, prepend=0)


def _from_margins(histograms: np.ndarray) -> Scores:
    """From (2, bins) counts of the negatives and the positives."""
    width = FINE_BINS // (_MARGIN_BINS * _SUB_BINS)
    places = np.arange(width // 2, FINE_BINS, width)
    fine = np.zeros((2, FINE_BINS))
    fine[:, places] = np.repeat(histograms, _SUB_BINS, axis=1) / _SUB_BINS
    margins = margin_edges(FINE_BINS)[:-1]
    loss = fine[0] @ np.logaddexp(0, margins) + fine[1] @ np.logaddexp(0, -margins)
    return ClassScores(np.concatenate([[fine.sum(), loss, fine.sum()], fine.ravel()]), 2)


def _from_outcomes(counts: np.ndarray, classes: int) -> Scores:
    misses, hits, guessed = (_non_negative(own) for own in counts[: 3 * classes].reshape(3, -1))
    losses = np.stack([_non_negative(own) for own in counts[3 * classes :].reshape(2, -1)])
    actual = hits + misses
    rows = actual.sum()
    shares = losses / max(losses.sum(), 1.0)
    loss = rows * shares.sum(axis=0) @ _LOSSES
    in_top3 = max(hits.sum(), rows * shares[1].sum())
    by_class = hits, np.maximum(guessed, hits), actual
    return ClassScores(np.concatenate([[rows, loss, in_top3], *by_class]), classes)
