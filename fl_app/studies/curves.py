"""ROC, precision-recall and calibration on fixed grids, so that those of many models average."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fl_app.targets.class_scores import ClassScores
from fl_app.targets.metrics import Scores

GRID = np.linspace(0, 1, 201)


def curves_of(scores: Scores) -> dict[str, list[Any]] | None:
    """None unless there are two classes and rows of both."""
    if not (isinstance(scores, ClassScores) and scores.classes == 2 and scores.rows):
        return None
    _, false, true = scores.curve
    if not (false[-1] and true[-1]):
        return None
    recall = true / true[-1]
    precision = true[1:] / (true + false)[1:]
    return {
        "roc": np.interp(GRID, false / false[-1], recall).tolist(),
        "precision": precision[np.searchsorted(recall[1:], GRID)].tolist(),
        "calibration": scores.calibration().tolist(),
    }


def average(curves: Sequence[dict[str, list[Any]]]) -> dict[str, list[Any]]:
    """The mean of several models' curves."""
    means = {name: np.mean([curve[name] for curve in curves], axis=0) for name in curves[0]}
    return {name: mean.round(5).tolist() for name, mean in means.items()}
