"""The weighted log loss and its derivatives, on a grid on which sums are exact.

Two classes have one output, the log-odds of the second. More have an output each.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fl_app.config.settings import Settings
from fl_app.data.labels import class_indices
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.learners.learner import ClassWeight
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Shapes
from fl_app.protocol.shard import Shard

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


@dataclass(frozen=True, eq=False)
class ClassTotals(Query):
    """The training rows of each class, and the sum of their `data.weight`."""

    def shapes(self, plan: Plan) -> Shapes:
        classes = len(plan.schema.classes)
        return {"rows": (classes,), "weights": (classes,)}

    def compute(self, shard: Shard) -> Arrays:
        rows = shard.rows(Split.TRAIN)
        classes = len(shard.plan.schema.classes)
        labels = shard.examples.labels[rows]
        weights = on_grid(row_weights(shard, rows, np.ones(classes)))
        return {
            "rows": np.bincount(labels, minlength=classes).astype(float),
            "weights": np.bincount(labels, weights, minlength=classes),
        }


def refuse_weights(settings: Settings) -> None:
    """For private learners, in whose sums every unit has the same bound."""
    if settings.data.weight or settings.model.model_dump().get("class_weight"):
        raise UserError("dp bounds all rows alike; leave out data.weight and model.class_weight.")


def class_factors(setting: ClassWeight, totals: Arrays, classes: tuple[str, ...]) -> np.ndarray:
    """(classes,): what multiplies a row's `data.weight`, given the sums of `ClassTotals`.

    The mean row then weighs 1, so that regularisation means the same in any unit of weight.
    """
    weights = totals["weights"]
    if not weights.any():
        raise UserError("Every training row has a data.weight of about 0; use larger weights.")
    factors = np.ones(len(classes))
    if setting == "balanced":
        np.divide(1, weights, out=factors, where=weights > 0)
    elif isinstance(setting, dict):
        for name, factor in setting.items():
            place = class_indices(pd.Categorical([name]), classes)[0]
            if place < 0:
                some = ", ".join(f'"{known}"' for known in classes[:10])
                raise UserError(f'model.class_weight: "{name}" is no class; there are {some}.')
            factors[place] = factor
    return factors * (totals["rows"].sum() / (factors @ weights))


def row_weights(shard: Shard, rows: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """(len(rows),): each row's `data.weight`, or 1, times the factor of its class."""
    weights = factors[shard.examples.labels[rows]]
    own = shard.population.rows.weights
    return weights if own is None else weights * own[rows]
