"""A quantity's validation and test scores under DP, from histograms that stand up to noise."""

from dataclasses import dataclass

import numpy as np

from fl_app.data.splits import Split
from fl_app.learners.learner import in_blocks
from fl_app.learners.node_evaluation import learner_at
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Sensitivity, Shapes
from fl_app.protocol.shard import Shard
from fl_app.targets.metrics import Intervals, Scores
from fl_app.targets.quantity import Quantity, needed_margin_bins

# In deviations: the bins of an error's size, and of a label.
_ERROR_EDGES = np.append(0, 2.0 ** np.arange(-7, 7.5, 0.5))
_LABEL_EDGES = np.sinh(np.linspace(-5, 5, 41))
_MARGIN_BINS = 32
_SPLITS = (Split.VALIDATION, Split.TEST)
_CLEAR_OF_NOISE = 4  # deviations; one stray count among the large errors would outweigh all others
_SHOWN_SHARE = 0.7  # of the rows must stand clear of the noise, or there are no scores
_FEWEST_ROWS = 40  # in deviations of the noise; fewer would set an interval far too narrow or wide
_DRAWS = 200
_BINNING_ERROR = 0.04  # as a share, from taking each row to lie in the middle of its bin
_SIZES = len(_ERROR_EDGES) - 1, len(_LABEL_EDGES) - 1, _MARGIN_BINS
CELLS = sum(_SIZES)
_STARTS = np.cumsum([0, *_SIZES[:-1]])


@dataclass(frozen=True, eq=False)
class NoisedErrors(Query):
    """`counts` (2, cells) of the validation and the test rows.

    Each row counts by its error, by its label and by the margin that covers it.
    """

    state: Arrays  # the learner's `model_keys`

    remembered = True

    def shapes(self, plan: Plan) -> Shapes:
        return {"counts": (len(_SPLITS), CELLS)}

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(1.0, held_out=plan.protection.in_one_split)

    def compute(self, shard: Shard) -> Arrays:
        by_split = [shard.rows(split) for split in _SPLITS]
        cells = [number * CELLS + self._cells(shard, rows) for number, rows in enumerate(by_split)]
        units = shard.units(np.concatenate(by_split))
        counts = shard.protection.histogram(np.concatenate(cells), units, len(_SPLITS) * CELLS)
        return {"counts": counts.reshape(len(_SPLITS), CELLS)}

    def _cells(self, shard: Shard, rows: np.ndarray) -> np.ndarray:
        quantity = shard.plan.schema.quantity
        assert quantity
        blocks = [np.empty((0, len(_SIZES)), np.int64)]
        for some in in_blocks(rows, quantity.rows_at_once):
            labels = shard.examples.labels[some]
            logits = learner_at(shard).logits(self.state, shard, some)
            blocks.append(error_cells(quantity, logits, labels))
        return np.concatenate(blocks)


def error_cells(quantity: Quantity, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(N, 3) the cells that rows with these logits (N, 1) and labels (N,) count in."""
    errors, margins = quantity.errors(logits, labels)
    bins = [
        np.digitize(abs(errors), _ERROR_EDGES[1:-1]),
        np.digitize(labels, _LABEL_EDGES[1:-1]),
        needed_margin_bins(margins, _MARGIN_BINS),
    ]
    return np.column_stack(bins) + _STARTS


def read_errors(counts: np.ndarray, quantity: Quantity, deviation: float) -> list[Scores]:
    """Estimates of the validation and the test scores, from the total of `NoisedErrors`."""
    is_clear = counts.sum(axis=0) > _least_clear(deviation)
    errors, labels, _ = np.split(counts.clip(min=0) * is_clear, _STARTS[1:], axis=1)
    # A quantile is not moved by stray counts, but would be by leaving out small ones.
    covered = np.maximum.accumulate(np.cumsum(counts[:, _STARTS[-1] :], axis=1), axis=1)
    covered = covered.clip(0, counts[:, _STARTS[-1] :].sum(axis=1, keepdims=True).clip(min=0))
    margins = np.diff(covered, prepend=0)
    margins[margins.sum(axis=1) < _FEWEST_ROWS * deviation] = 0
    return [_scores(*split, quantity) for split in zip(errors, labels, margins, strict=True)]


def error_intervals(
    counts: np.ndarray, quantity: Quantity, deviation: float, split: int, margin: float
) -> Intervals:
    """For the metrics of `read_errors`, from repeating the noise.

    They allow for some hidden errors of up to twice the largest that shows, but not for larger.
    """
    is_shown = counts.sum(axis=0) > _least_clear(deviation)
    is_shown[_STARTS[-1] :] = True
    shown = counts * is_shown
    random = np.random.default_rng(split)
    noised = shown + deviation * random.normal(size=(_DRAWS, *counts.shape))
    with_tail = shown.copy()
    beyond = np.flatnonzero(is_shown[: _SIZES[0]]).max(initial=0) + 1
    with_tail[:, beyond : min(beyond + 2, _SIZES[0])] = 0.51 * _least_clear(deviation)
    estimate, worst, *draws = (
        read_errors(own, quantity, deviation)[split].metrics(margin)
        for own in (counts, with_tail, *noised)
    )
    intervals: Intervals = {}
    for name, value in estimate.items():
        drawn = np.array([metrics.get(name) for metrics in draws], float)
        if value is None or np.isnan(drawn).any():
            intervals[name] = [None, None]
            continue
        reach = float(np.quantile(abs(drawn - value), 0.99)) + abs((worst[name] or 0) - value)
        reach += _BINNING_ERROR * (2 * (1 - value) if name == "r2" else value)
        most = 1.0 if name in ("r2", "coverage") else np.inf
        low = value - reach if name == "r2" else max(0.0, value - reach)
        intervals[name] = [low, min(most, value + reach)]
    return intervals


def _least_clear(deviation: float) -> float:
    """For a bin's count in both splits, which have about the same distribution."""
    return _CLEAR_OF_NOISE * deviation * len(_SPLITS) ** 0.5


def _scores(
    errors: np.ndarray, labels: np.ndarray, margins: np.ndarray, quantity: Quantity
) -> Scores:
    if not 0 < _SHOWN_SHARE * margins.sum() < min(errors.sum(), labels.sum()):
        return quantity.no_scores()
    rows = margins.sum() * len(_SIZES) ** 0.5
    sizes, values = ((edges[:-1] + edges[1:]) / 2 for edges in (_ERROR_EDGES, _LABEL_EDGES))
    means = [np.average(moment, weights=errors) for moment in (sizes**2, sizes)]
    means += [np.average(moment, weights=labels) for moment in (values, values**2)]
    return quantity.estimated_scores(rows, np.array(means), margins / margins.sum())
