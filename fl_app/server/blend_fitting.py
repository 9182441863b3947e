"""Choosing a blend's weights, and its threshold, on a party's validation rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fl_app.config.settings import Threshold
from fl_app.inference.blend import Blend, log_probabilities
from fl_app.targets.class_scores import ClassScores
from fl_app.targets.metrics import Scores

_SHARES = np.linspace(0, 1, 11)  # of the shared part, which are tried
# Before validation says otherwise, all weight on the shared part is taken to be likelier than none
# by this many nats. A model of exact sums has learnt from the party's rows and more, while noise
# can leave a model far behind the party's own.
_TRUST_IN_EXACT_SUMS, _TRUST_IN_NOISED_SUMS = 6.0, -1.0
_FEW_CLASSES = 5  # whose biases the validation rows may set freely
_ROWS_FOR_A_THRESHOLD = 50  # of the rarer class; with fewer, single labels would decide it
_TOLERANCES = {"ftol": 1e-6, "gtol": 0.02}  # of a loss that is summed over the rows


class Calibration(NamedTuple):
    """Logits times `scale`, plus `bias`, have this summed and penalised `loss`."""

    scale: float
    bias: np.ndarray  # (classes,)
    loss: float


@dataclass(frozen=True)
class Validation:
    """The rows on which a blend is chosen."""

    labels: np.ndarray  # (N,) class indices
    weights: np.ndarray  # (N,) with a mean of 1

    def loss(self, logits: np.ndarray) -> float:
        """The summed log loss of logits (N, classes)."""
        rows = np.arange(len(self.labels))
        return float(-self.weights @ log_probabilities(logits)[rows, self.labels])

    def calibration(self, logits: np.ndarray) -> Calibration:
        """The scale and bias that suit logits (N, classes). Few rows leave them near 1 and 0."""
        from scipy.optimize import minimize  # slow to import

        rows = np.arange(len(self.labels))
        # The biases' prior deviation. With many classes, free ones would learn the validation rows'
        # chance mix of classes, which costs a point or two of accuracy on other rows.
        deviation = min(1.0, _FEW_CLASSES / logits.shape[1]) ** 2

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            scale = np.exp(point[0])
            calibrated = log_probabilities(scale * logits + deviation * point[1:])
            loss = -self.weights @ calibrated[rows, self.labels]
            errors = np.exp(calibrated)
            errors[rows, self.labels] -= 1
            errors *= self.weights[:, None]
            gradient = np.append(scale * np.vdot(errors, logits), deviation * errors.sum(axis=0))
            return loss + point @ point / 2, gradient + point

        start = np.zeros(1 + logits.shape[1])
        best = minimize(objective, start, jac=True, method="L-BFGS-B", options=_TOLERANCES)
        return Calibration(float(np.exp(best.x[0])), deviation * best.x[1:], best.fun)


class NumericValidation(Validation):
    """For a quantity, whose labels are standardised numbers. Errors are taken to be normal."""

    def loss(self, logits: np.ndarray) -> float:
        variance = self.weights @ (logits[:, 0] - self.labels) ** 2 / max(1, len(self.labels))
        return len(self.labels) / 2 * float(np.log(variance + 1e-9))

    def calibration(self, logits: np.ndarray) -> Calibration:
        """None: the squared loss leaves a model calibrated, and a few huge errors would mislead."""
        return Calibration(1.0, np.zeros(1), self.loss(logits))


def fit_blend(own: np.ndarray, shared: np.ndarray, validation: Validation, exact: bool) -> Blend:
    """From both parts' log-probabilities (N, classes). `exact` says if the sums had no noise.

    The shared part's share is the mean of all shares, each weighted by how likely it makes the
    labels. Unlike the best share, that mean does not jump with the luck of a few rows.
    """
    of_own, of_shared = validation.calibration(own), validation.calibration(shared)
    own = of_own.scale * own + of_own.bias
    shared = of_shared.scale * shared + of_shared.bias

    def of_mix(share: float) -> Calibration:
        return validation.calibration((1 - share) * own + share * shared)

    losses = np.array([of_mix(share).loss for share in _SHARES])
    trust = _TRUST_IN_EXACT_SUMS if exact else _TRUST_IN_NOISED_SUMS
    evidence = trust * _SHARES - losses
    share = float(np.average(_SHARES, weights=np.exp(evidence - evidence.max())))
    scale, bias, _ = of_mix(share)
    bias = bias + scale * ((1 - share) * of_own.bias + share * of_shared.bias)
    return Blend(
        own=scale * (1 - share) * of_own.scale,
        shared=scale * share * of_shared.scale,
        bias=tuple(bias.tolist()),
    )


def choose_margin(validation: Scores, goal: Threshold) -> float:
    """The margin of a calibrated model. Where a class is scarce, its chances stand for labels."""
    if isinstance(validation, ClassScores) and validation.classes == 2:
        rarer = validation.histograms.sum(axis=1).min()
        if rarer < _ROWS_FOR_A_THRESHOLD:
            validation = validation.as_expected()
    return validation.choose_margin(goal)
