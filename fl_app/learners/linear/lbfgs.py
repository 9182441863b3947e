"""L-BFGS (Nocedal and Wright, Numerical Optimization, chapter 7), one evaluation at a time.

SciPy's minimiser calls the function itself, so it cannot be saved between two rounds.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

Preconditioner = Callable[[np.ndarray], np.ndarray]
_SUFFICIENT_DECREASE = 1e-4
_TOLERANCE = 1e-7
# With few pairs, rounding errors grow from round to round on an ill-conditioned table.
_MAX_PAIRS = 50
_MIN_PAIRS = 3
_REMEMBERED_NUMBERS = 2**23  # bounds a checkpoint, by keeping fewer pairs for a large model


class Search(NamedTuple):
    """A minimisation that waits for the loss and gradient at `weights`, whose shape is P."""

    weights: np.ndarray  # P, float32: the point that is tried next
    point: np.ndarray  # P, float32: the best so far
    loss: np.ndarray  # () at `point`
    gradient: np.ndarray  # P, float32, at `point`
    steps: np.ndarray  # (pairs, *P), float32: the latest moves, oldest first
    changes: np.ndarray  # (pairs, *P), float32: how each move changed the gradient

    @classmethod
    def start(cls, point: np.ndarray) -> Self:
        """A search whose first trial is `point`."""
        no_pairs = np.zeros((0, *point.shape), np.float32)
        return cls(point, point, np.array(np.inf), np.zeros_like(point), no_pairs, no_pairs)

    @property
    def expected_decrease(self) -> float:
        """How much lower the loss would be at `weights` if it were linear."""
        return -float(np.vdot(self.gradient, self.weights - self.point))

    @property
    def converged(self) -> bool:
        """Whether the loss has all but stopped falling."""
        loss = self.loss.item()
        return math.isfinite(loss) and self.expected_decrease <= _TOLERANCE * max(loss, 1)

    def advance(self, loss: float, gradient: np.ndarray, precondition: Preconditioner) -> Self:
        """The next search, given the loss and the gradient at `weights`.

        `precondition` multiplies a gradient by a first guess at the inverse Hessian.
        """
        if not loss <= self.loss - _SUFFICIENT_DECREASE * self.expected_decrease:
            return self._backtrack(loss)
        gradient = gradient.astype(np.float32)
        steps, changes = self._remember(self.weights - self.point, gradient - self.gradient)
        trial = self.weights - _times_inverse_hessian(gradient, steps, changes, precondition)
        return type(self)(trial, self.weights, np.array(loss), gradient, steps, changes)

    def _backtrack(self, loss: float) -> Self:
        """Shorten the step to the lowest point of a parabola through what is known."""
        decrease = self.expected_decrease
        share = decrease / (2 * (loss - self.loss.item() + decrease))
        share = min(max(share, 0.01), 0.5)
        return self._replace(weights=self.point + share * (self.weights - self.point))

    def _remember(self, step: np.ndarray, change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if np.vdot(step, change) <= 0:  # the first trial, or a move that rounding has swallowed
            return self.steps, self.changes
        pairs = np.clip(_REMEMBERED_NUMBERS // (2 * step.size), _MIN_PAIRS, _MAX_PAIRS)
        older = slice(1 - pairs, None)
        return np.stack([*self.steps[older], step]), np.stack([*self.changes[older], change])


def _times_inverse_hessian(
    gradient: np.ndarray, steps: np.ndarray, changes: np.ndarray, precondition: Preconditioner
) -> np.ndarray:
    """The two-loop recursion."""
    pairs = [
        (step, change, np.vdot(step, change)) for step, change in zip(steps, changes, strict=True)
    ]
    result = gradient.copy()
    alphas = []
    for step, change, curvature in reversed(pairs):
        alphas.append(np.vdot(step, result) / curvature)
        result -= alphas[-1] * change
    result = precondition(result)
    if pairs:
        _, change, curvature = pairs[-1]
        result *= curvature / np.vdot(change, precondition(change))
    for step, change, curvature in pairs:
        beta = np.vdot(change, result) / curvature
        result += (alphas.pop() - beta) * step
    return result
