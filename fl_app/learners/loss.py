"""What each training row weighs in the loss, on a grid on which sums are exact."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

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


@dataclass(frozen=True, eq=False)
class ClassTotals(Query):
    """A split's rows of each class, and the sum of their `data.weight`."""

    split: Split = Split.TRAIN

    def shapes(self, plan: Plan) -> Shapes:
        classes = plan.schema.target.width
        return {"rows": (classes,), "weights": (classes,)}

    def compute(self, shard: Shard) -> Arrays:
        rows = shard.rows(self.split)
        classes = shard.plan.schema.target.width
        labels = shard.plan.schema.target.classes_of(shard.examples.labels[rows])
        weights = on_grid(row_weights(shard, rows, np.ones(classes)))
        return {
            "rows": np.bincount(labels, minlength=classes).astype(float),
            "weights": np.bincount(labels, weights, minlength=classes),
        }


def class_factors(setting: ClassWeight, totals: Arrays, classes: tuple[str, ...]) -> np.ndarray:
    """(classes,): what multiplies a row's `data.weight`, given the sums of `ClassTotals`.

    The mean row then weighs 1, so that regularisation means the same in any unit of weight.
    """
    weights = totals["weights"]
    if not weights.any():
        raise UserError("Every training row has a data.weight of about 0; use larger weights.")
    factors = np.ones(len(weights))
    if setting and not classes:
        raise UserError("A quantity has no classes; leave out model.class_weight.")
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
    weights = factors[shard.plan.schema.target.classes_of(shard.examples.labels[rows])]
    own = shard.population.rows.weights
    return weights if own is None else weights * own[rows]
