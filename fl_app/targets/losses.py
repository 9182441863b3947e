"""The losses that trees and linear models minimise, with their derivatives.

A model's margins are (outputs, N). Two classes have one output, the log-odds of the second. More
have an output each, and a quantity has one.
"""

from abc import ABC, abstractmethod

import numpy as np

# Of the squared loss. The log loss has this at most, so the same settings suit both.
CURVATURE = 0.25


class Loss(ABC):
    """A `Target` names its own as `target.loss`."""

    @abstractmethod
    def gradients(self, margins: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """(outputs, N): each row's derivative by its margins."""

    @abstractmethod
    def hessians(self, gradients: np.ndarray) -> np.ndarray:
        """(outputs, N): the second derivatives of rows with these gradients."""

    def errors(self, gradients: np.ndarray) -> np.ndarray:
        """(N,): how much each row has to teach. For classes, one less the true one's chance."""
        return np.abs(gradients).max(axis=0)

    @abstractmethod
    def values(self, errors: np.ndarray) -> np.ndarray:
        """(N,): the loss of rows with these errors."""

    @abstractmethod
    def at_logits(self, logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's loss (N,) and its derivative by the logits (N, width), however far off."""


class LogLoss(Loss):
    """The cross-entropy of classes."""

    def gradients(self, margins: np.ndarray, labels: np.ndarray) -> np.ndarray:
        if len(margins) == 1:
            return probabilities(margins) - labels
        return probabilities(margins) - (labels == np.arange(len(margins))[:, None])

    def hessians(self, gradients: np.ndarray) -> np.ndarray:
        """p(1 - p), from the gradients or from the probabilities.

        Several outputs move at the same time, which Friedman's factor makes up for.
        """
        errors = np.abs(gradients)
        factor = 1.0 if len(gradients) == 1 else len(gradients) / (len(gradients) - 1)
        return factor * errors * (1 - errors)

    def values(self, errors: np.ndarray) -> np.ndarray:
        return -np.log((1 - errors).clip(min=1e-16))

    def at_logits(self, logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        truth = np.arange(len(labels)), labels
        shifted = logits - logits.max(axis=1, keepdims=True)
        odds = np.exp(shifted)
        totals = odds.sum(axis=1)
        residuals = odds / totals[:, None]
        residuals[truth] -= 1
        return np.log(totals) - shifted[truth], residuals


class SquaredLoss(Loss):
    """An eighth of the squared error of a standardised quantity."""

    def gradients(self, margins: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return CURVATURE * (margins - labels)

    def hessians(self, gradients: np.ndarray) -> np.ndarray:
        return np.full_like(gradients, CURVATURE)

    def errors(self, gradients: np.ndarray) -> np.ndarray:
        """With the hessian, which a row without any error adds too."""
        return np.hypot(gradients[0], CURVATURE)

    def values(self, errors: np.ndarray) -> np.ndarray:
        return (errors**2 - CURVATURE**2) / (2 * CURVATURE)

    def at_logits(self, logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        errors = logits - labels[:, None]
        return CURVATURE / 2 * errors[:, 0] ** 2, CURVATURE * errors


def output_count(width: int) -> int:
    """How many margins lie behind so many logits."""
    return 1 if width == 2 else width


def prior_margins(class_totals: np.ndarray) -> np.ndarray:
    """(outputs,): the margins that give each class its share of the (classes,) totals."""
    logs = np.log(class_totals + 0.5)
    return logs[1:] - logs[0] if len(logs) == 2 else logs - logs.mean()


def as_logits(margins: np.ndarray, width: int) -> np.ndarray:
    """(N, width) float32 logits from (outputs, N) margins."""
    if len(margins) < width:
        margins = np.concatenate([np.zeros_like(margins), margins])
    return margins.T.astype(np.float32)


def probabilities(margins: np.ndarray) -> np.ndarray:
    """(outputs, N): the probability of each output's class, for (outputs, N) margins."""
    if len(margins) == 1:
        return 1 / (1 + np.exp(-margins.clip(min=-700)))
    odds = np.exp(margins - margins.max(axis=0))
    # Output by output: NumPy's own sum takes another order if there is only one row.
    return odds / sum(odds)
