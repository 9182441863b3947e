"""The log loss and its derivatives, on a grid on which sums are exact.

Two classes have one output, the log-odds of the second. More have an output each.
"""

import numpy as np

# Multiples of this add up without rounding, in any order and in the secure sum. So the model
# does not depend on which node holds which row.
_GRID = 2.0**-20


def on_grid(values: np.ndarray) -> np.ndarray:
    """The nearest multiples of the grid's step."""
    return np.rint(values / _GRID) * _GRID


def output_count(classes: int) -> int:
    """How many margins a model gives each row."""
    return 1 if classes == 2 else classes


def prior_margins(class_totals: np.ndarray) -> np.ndarray:
    """(outputs,): the margins that give each class its share of the (classes,) totals."""
    logs = np.log(class_totals + 0.5)
    return logs[1:] - logs[0] if len(logs) == 2 else logs - logs.mean()


def as_logits(margins: np.ndarray) -> np.ndarray:
    """(N, classes) float32 logits from (outputs, N) margins."""
    if len(margins) == 1:
        margins = np.concatenate([np.zeros_like(margins), margins])
    return margins.T.astype(np.float32)


def probabilities(margins: np.ndarray) -> np.ndarray:
    """(outputs, N): the probability of each output's class, for (outputs, N) margins."""
    if len(margins) == 1:
        return 1 / (1 + np.exp(-margins.clip(min=-700)))
    odds = np.exp(margins - margins.max(axis=0))
    # Output by output: NumPy's own sum takes another order if there is only one row.
    return odds / sum(odds)


def gradients(margins: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(outputs, N): the probabilities less the true classes."""
    if len(margins) == 1:
        return probabilities(margins) - labels
    return probabilities(margins) - (labels == np.arange(len(margins))[:, None])


def hessians(gradients: np.ndarray) -> np.ndarray:
    """(outputs, N): p(1 - p), from the gradients or from the probabilities.

    Several outputs move at the same time, which Friedman's factor makes up for.
    """
    errors = np.abs(gradients)
    factor = 1.0 if len(gradients) == 1 else len(gradients) / (len(gradients) - 1)
    return factor * errors * (1 - errors)


def errors(gradients: np.ndarray) -> np.ndarray:
    """(N,): one less the probability of the true class."""
    return np.abs(gradients).max(axis=0)


def losses(errors: np.ndarray) -> np.ndarray:
    """(N,): the log loss of rows with these errors."""
    return -np.log((1 - errors).clip(min=1e-16))
