"""ROC, precision-recall and calibration on fixed grids, so that those of many models average."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from fl_app.protocol.metrics import Scores

GRID = np.linspace(0, 1, 201)
_CALIBRATION_BINS = 10


def curves_of(scores: Scores) -> dict[str, list[Any]] | None:
    """None unless there are two classes and rows of both."""
    if scores.classes != 2 or not scores.rows:
        return None
    _, false, true = scores.curve
    if not (false[-1] and true[-1]):
        return None
    recall, precision = true / true[-1], true[1:] / (true + false)[1:]
    negatives, positives = scores.histograms
    used = np.flatnonzero(negatives + positives)
    rows, predicted = (
        (negatives + positives)[used],
        expit((scores.edges[used] + scores.edges[used + 1]) / 2),
    )
    bins = np.minimum(predicted * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    sums = rows, rows * predicted, positives[used]
    return {
        "roc": np.interp(GRID, false / false[-1], recall).tolist(),
        "precision": precision[np.searchsorted(recall[1:], GRID)].tolist(),
        "calibration": [np.bincount(bins, s, _CALIBRATION_BINS).tolist() for s in sums],
    }


def average(curves: Sequence[dict[str, list[Any]]]) -> dict[str, list[Any]]:
    return {name: np.mean([c[name] for c in curves], 0).round(5).tolist() for name in curves[0]}
