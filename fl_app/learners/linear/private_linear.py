"""The linear model under DP: gradient descent with momentum, on all rows in every round."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from torch import nn

from fl_app.config.settings import resolve
from fl_app.learners.linear.gradients import Block, residuals_of, training_blocks
from fl_app.learners.linear.logistic import LinearLearner
from fl_app.learners.noised_descent import COUNT_SHARE, counted_norm, taper
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Sensitivity, Shapes, Sum
from fl_app.protocol.shard import Shard

_BIAS = 0.4  # the constant feature behind the bias, beside a row of norm 1
_BIAS_OF_NGRAMS = 0.2  # common words do a part of its work
_MOMENTUM = 0.9
_LOGIT_NOISE = 2  # the deviation that a whole run's noise may add to a logit
# The longest step along the mean gradient, for each class at a clip of 1. Clipping flattens the
# loss, so a lower clip allows a longer step.
_STABLE_STEP = 12.5


@dataclass(frozen=True, eq=False)
class ClippedGradient(Query):
    """The sum of the units' gradients, each cut to a norm of `dp.clip`, and their count."""

    weights: np.ndarray  # (features + 1, outputs)

    def shapes(self, plan: Plan) -> Shapes:
        return {"gradient": self.weights.shape, "units": ()}

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(counted_norm(plan.protection.clip))

    def compute(self, shard: Shard) -> Arrays:
        blocks = training_blocks(shard)
        if not blocks:
            return {"gradient": np.zeros(self.weights.shape), "units": np.array(0.0)}
        clip = shard.protection.clip
        inputs, squares, units = shard.cached("scaled rows", lambda: _scaled_rows(shard, blocks))
        target = shard.plan.schema.target
        # Whatever weights the server sends, a residual is finite.
        with np.errstate(all="ignore"):
            residuals = [residuals_of(block, self.weights, target)[1] for block in blocks]
        errors = np.nan_to_num(np.concatenate(residuals), nan=0, posinf=0, neginf=0)
        norms = _gradient_norms(inputs, squares, errors, units)
        errors *= shard.protection.clip_factors(norms)[units, None]
        return {"gradient": inputs.T @ errors, "units": np.array(len(norms) * COUNT_SHARE * clip)}


class PrivateLinearLearner(LinearLearner):
    """The state has the weights, their velocity, and each round's noised count of units."""

    def start(self, init: nn.Module | None) -> Arrays:
        weights = super().start(init)["weights"]
        return {"weights": weights, "velocity": np.zeros_like(weights), "counts": np.zeros(0)}

    def round(self, state: Arrays, ask: Sum, number: int) -> Arrays:
        total = ask(ClippedGradient(state["weights"]))
        counts = np.append(state["counts"], total["units"] / (COUNT_SHARE * self.protection.clip))
        if number == self.settings.rounds:
            self._warn_of_noise(counts)
        velocity = _MOMENTUM * state["velocity"] + (1 - _MOMENTUM) * total["gradient"]
        rate = self._learning_rate(counts.mean(), number)
        scales = _scales(self.plan, features=len(velocity) - 1)
        weights = state["weights"] - rate * scales[:, None] * velocity
        return {
            "weights": weights.astype(np.float32),
            "velocity": velocity.astype(np.float32),
            "counts": counts,
        }

    @property
    def _noise_of_run(self) -> float:
        """The deviation of each entry in the sum of all rounds' gradients."""
        return self.plan.deviation(self.protection.clip) * math.sqrt(self.settings.rounds)

    def _learning_rate(self, units: float, number: int) -> float:
        """As large as both the noise and stability allow, and tapered."""
        longest = _STABLE_STEP * self.schema.target.width / min(self.protection.clip, 0.5) ** 2
        stable = longest / max(units, 1)
        largest = min(_LOGIT_NOISE / self._noise_of_run, stable)
        return taper(number, self.settings.rounds) * largest

    def _warn_of_noise(self, counts: np.ndarray) -> None:
        count_noise = self.plan.deviation(1 / COUNT_SHARE) / math.sqrt(len(counts))
        fewest_units = counts.mean() - 4 * count_noise
        if fewest_units < 3 * self._noise_of_run:
            self.protection.warn_of_noise()


def _scales(plan: Plan, features: int) -> np.ndarray:
    """(features + 1,): factors that give a table's row about the norm of a text's, and the bias."""
    has_texts = resolve(plan.settings.task.target).has_texts  # its encoder scales any columns
    columns = 1 if has_texts else max(1, len(plan.schema.columns))
    bias = _BIAS_OF_NGRAMS if plan.schema.encoder.get("lean") else _BIAS
    return np.append(np.full(features, columns**-0.5), bias)


def _scaled_rows(
    shard: Shard, blocks: list[Block]
) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
    """The inputs (N, features + 1), their squared norms (N,), and their units (N,) from 0 up."""
    inputs = sparse.vstack([sparse.csr_array(block.inputs) for block in blocks])
    rows, features = inputs.shape
    inputs = sparse.hstack([inputs, sparse.csr_array(np.ones((rows, 1)))], format="csr")
    inputs.data *= _scales(shard.plan, features)[inputs.indices]
    np.nan_to_num(inputs.data, copy=False, nan=0, posinf=0, neginf=0)
    numbers = np.concatenate([block.rows for block in blocks])
    _, units = np.unique(shard.units(numbers), return_inverse=True)
    return inputs, (inputs**2).sum(axis=1), units


def _gradient_norms(
    inputs: sparse.csr_array, squares: np.ndarray, errors: np.ndarray, units: np.ndarray
) -> np.ndarray:
    """(units,): the norm of the summed gradient of each unit's rows."""
    rows = np.arange(len(units))
    if np.array_equal(units, rows):  # a row's gradient is an outer product
        return np.sqrt(squares * (errors**2).sum(axis=1))
    total = np.zeros(units.max() + 1)
    for errors_of_output in errors.T:
        by_unit = sparse.csr_array((errors_of_output, (units, rows))) @ inputs
        total += (by_unit**2).sum(axis=1)
    return np.sqrt(total)
