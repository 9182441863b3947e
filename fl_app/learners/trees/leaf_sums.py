"""One round's question to the nodes under DP: gradients and hessians by leaf."""

import math
from dataclasses import dataclass

import numpy as np

from fl_app.data.splits import Split
from fl_app.learners import loss
from fl_app.learners.trees import loops
from fl_app.learners.trees.forest import Forest
from fl_app.learners.trees.margins import Margins, margins_at
from fl_app.privacy.clipping import clip_factors
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Sensitivity, Shapes
from fl_app.protocol.shard import Shard

HESSIAN_SCALE = 3.33  # the largest at which a row's gradient and hessian keep a norm of 1


@dataclass(frozen=True, eq=False)
class LeafSums(Query):
    """Gradients and scaled hessians under `forest`, by the node of `trees` in which a row ends."""

    forest: Arrays
    trees: Arrays  # a second forest, whose values do not matter

    def shapes(self, plan: Plan) -> Shapes:
        outputs = loss.output_count(len(plan.schema.classes))
        return {"sums": (2, outputs, 2 * len(Forest.of(self.trees)))}

    def sensitivity(self, plan: Plan) -> Sensitivity:
        # A row ends in one node of each tree.
        return Sensitivity(plan.settings.dp.clip * math.sqrt(len(Forest.of(self.trees).entrances)))

    def compute(self, shard: Shard) -> Arrays:
        rows = shard.rows(Split.TRAIN)
        margins = margins_at(shard, rows, Forest.of(self.forest))
        gradients = loss.gradients(margins.values, shard.examples.labels[rows])
        derivatives = np.concatenate([gradients, HESSIAN_SCALE * loss.hessians(gradients)])
        # Crafted values can overflow for chosen rows, and a NaN would show that one is there.
        derivatives = np.nan_to_num(derivatives)
        norms = np.linalg.norm(derivatives, axis=0)
        derivatives *= clip_factors(norms, shard.plan.settings.dp.clip)
        # The rows of one protected unit share its bound.
        _, unit, sizes = np.unique(shard.units(rows), return_inverse=True, return_counts=True)
        derivatives /= sizes[unit]

        sums = np.zeros((len(derivatives), 2 * len(Forest.of(self.trees))))
        for leaves in self.leaves(margins):
            for total, values in zip(sums, derivatives, strict=True):
                total += np.bincount(leaves, values, len(total))
        return {"sums": sums.reshape(2, len(gradients), -1)}

    def leaves(self, margins: Margins) -> np.ndarray:
        """(trees, N): the node in which each row ends."""
        trees = Forest.of(self.trees)
        trees.check(len(margins.bins), len(margins.values))
        nodes = np.repeat(trees.entrances[:, None], margins.bins.shape[1], axis=1)
        unused = np.zeros_like(margins.values)
        loops.descend(trees.routes, margins.bins, nodes, trees.depth(), unused)
        return nodes
