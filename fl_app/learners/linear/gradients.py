"""The exact sums from which the linear model is fitted."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fl_app.data.splits import Split
from fl_app.learners.learner import in_blocks
from fl_app.learners.linear.linear_model import Matrix, logits
from fl_app.learners.loss import row_weights
from fl_app.protocol.counting import encoder_of
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Shapes
from fl_app.protocol.shard import Shard
from fl_app.targets.target import Target
from fl_app.tasks.rows import Inputs

_NUMBERS_AT_ONCE = 2**22


class Block(NamedTuple):
    """Consecutive training rows of a node."""

    rows: np.ndarray  # (n,) their numbers
    inputs: Matrix  # (n, features) float64, so that a sum hardly depends on who holds which row
    labels: np.ndarray  # (n,)


@dataclass(frozen=True, eq=False)
class FeatureMoments(Query):
    """The sum of each feature and of its square."""

    def shapes(self, plan: Plan) -> Shapes:
        features = encoder_of(plan.settings).features(plan.schema)
        return {"sums": (features,), "squares": (features,)}

    def compute(self, shard: Shard) -> Arrays:
        sums, squares = np.zeros((2, shard.encoder.features(shard.plan.schema)))
        for block in training_blocks(shard):
            sums += block.inputs.sum(axis=0)
            squares += (block.inputs**2).sum(axis=0)
        return {"sums": sums, "squares": squares}


@dataclass(frozen=True, eq=False)
class Gradient(Query):
    """The weighted loss of the training rows, and its gradient."""

    weights: np.ndarray  # (features + 1, outputs)
    class_factors: np.ndarray  # (classes,)

    def shapes(self, plan: Plan) -> Shapes:
        return {"loss": (), "gradient": self.weights.shape}

    def compute(self, shard: Shard) -> Arrays:
        weights = self.weights.astype(np.float64)
        loss = 0.0
        gradient = np.zeros_like(weights)
        for block in training_blocks(shard):
            losses, residuals = residuals_of(block, weights, shard.plan.schema.target)
            importance = row_weights(shard, block.rows, self.class_factors)
            residuals *= importance[:, None]
            loss += importance @ losses
            gradient[:-1] += block.inputs.T @ residuals
            gradient[-1] += residuals.sum(axis=0)
        return {"loss": np.array(loss), "gradient": gradient}


def residuals_of(
    block: Block, weights: np.ndarray, target: Target
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's loss (n,), and its derivative by the row's margins (n, outputs)."""
    scores = logits(block.inputs, weights, target.width)
    losses, residuals = target.loss.at_logits(scores, block.labels)
    return losses, residuals[:, -target.outputs :]


def training_blocks(shard: Shard) -> list[Block]:
    """The node's training rows, in blocks whose logits fit in memory."""

    def make() -> list[Block]:
        examples = shard.examples
        schema = shard.plan.schema
        features = shard.encoder.features(schema)
        parts = in_blocks(shard.rows(Split.TRAIN), _NUMBERS_AT_ONCE // schema.target.width)
        return [
            Block(rows, _matrix(examples.inputs, rows, features), examples.labels[rows])
            for rows in parts
        ]

    return shard.cached("linear blocks", make)


def _matrix(inputs: Inputs, rows: np.ndarray, features: int) -> Matrix:
    if sparse.issparse(inputs) or isinstance(inputs, np.ndarray):
        return inputs[rows].astype(np.float64)
    # A table's indicator columns are mostly zeros.
    parts = in_blocks(rows, _NUMBERS_AT_ONCE // features)
    pieces = [sparse.csr_array(inputs[part], dtype=np.float64) for part in parts]
    return sparse.vstack(pieces, format="csr")
