"""What a run's result is held against: the trivial guess, the model in use, and earlier rounds."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from fl_app.config.settings import Settings
from fl_app.privacy.protection import protection_of
from fl_app.targets.metrics import Metrics, Scores, weighted_rows
from fl_app.targets.significance import CONFIDENCE, advantage

_RARE_SHARE = 0.05  # the share of positives below which AUC says little
_LOSS_GAIN = 0.01  # as a share; less over the last rounds is not worth more of them
_METRIC_GAIN = 0.002


def telling_metric(positives: float | None) -> str:
    """The metric that a verdict goes by, from the share of positives if there are two classes.

    With few positives, the AUC of a poor model is high too.
    """
    if positives is None:
        return "accuracy"
    return "average_precision" if positives < _RARE_SHARE else "auc"


def verdict_metric(select: str, metrics: Metrics) -> str:
    """Which of a model's metrics decides between it and another, given the run's `select`."""
    if metrics.get("rmse") is not None:  # R² means the same in every unit and at every client
        return "rmse" if metrics["r2"] is None else "r2"
    if metrics.get("mae") is not None:
        return "mae"
    if select != "loss" and metrics.get(select) is not None:
        return select
    if metrics.get("auc") is None:
        return "accuracy"
    positives = (metrics["caught"] or 0) + (metrics["missed"] or 0)
    return telling_metric(positives / weighted_rows(metrics))


def ranks_backwards(scores: Scores) -> bool:
    """Whether the positives clearly score below the negatives."""
    metrics = scores.metrics()
    auc = metrics.get("auc")
    return auc is not None and beats_guess(metrics | {"auc": 1 - auc}, scores.trivial_guess())


def beats_guess(test: Metrics, guess: Metrics) -> bool:
    """Whether the model's lead over the guess is clear, given what luck does to a guess."""
    rows = test["rows"] or 1
    if "rmse" in guess:
        # A model that knows nothing reaches an R² above 4 / rows about once in 40 times.
        name, variance = "r2", (2 / rows) ** 2
    elif "mae" in guess:
        name, variance = "mae", 0.0  # the sums hold no spread of the errors
    elif test.get("auc") is not None and "auc" in guess:
        name = "auc"
        positives = rows * (guess["average_precision"] or 0)
        variance = (rows + 1) / (12 * positives * (rows - positives))  # Mann and Whitney's
    else:
        name = "accuracy"
        share = guess["accuracy"] or 0
        variance = share * (1 - share) / rows
    lead = (test[name] or 0) - (guess[name] or 0)
    reach = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * math.sqrt(variance)
    return advantage({"mean": lead, "low": lead - reach, "high": lead + reach}, name) > 0


def still_improving(history: Sequence[Metrics], settings: Settings) -> bool:
    """Whether `rounds` ended a run whose last fifth still brought a better validation metric."""
    if not protection_of(settings).exact or len(history) < settings.rounds:
        return False  # under DP more rounds would mean more noise in each
    values = [row.get(f"validation_{settings.select}") for row in history]
    curve = np.array([value for value in values if value is not None])
    if len(curve) < 2:
        return len(curve) == len(history)
    late = max(1, len(curve) // 5)
    if settings.select == "loss":
        return bool(curve[-late:].min() < (1 - _LOSS_GAIN) * curve[:-late].min())
    return bool(curve[-late:].max() > curve[:-late].max() + _METRIC_GAIN)


def baseline_logits(scores: np.ndarray) -> np.ndarray:
    """(N, 2) logits that order the rows as the scores (N,) do, whatever their scale.

    A row without a score ranks lowest, since the model in use raised no alert for it.
    """
    filled = np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf)
    _, levels, counts = np.unique(filled, return_inverse=True, return_counts=True)
    share_below = (counts.cumsum() - counts / 2) / len(scores)
    margins = np.log(share_below / (1 - share_below))[levels]
    return np.column_stack([np.zeros(len(scores)), margins])
