"""The queries behind the validation and test scores of a private run."""

import math
from dataclasses import dataclass

import numpy as np

from fl_app.data.splits import Split
from fl_app.learners.learner import in_blocks
from fl_app.learners.node_evaluation import learner_at
from fl_app.privacy.noise import bounded_histogram
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Sensitivity, Shapes
from fl_app.protocol.shard import Shard
from fl_app.protocol.unit_norms import NORMS, count_norms
from fl_app.targets.noised_scores import cell_count, cells_a_row, score_cells, within_site_sums

_SPLITS = (Split.VALIDATION, Split.TEST)
_ROWS_AT_ONCE = 2**13
WITHIN_SCALE = 0.3  # it costs the counts 9% more noise


@dataclass(frozen=True, eq=False)
class _HeldOutQuery(Query):
    state: Arrays  # the learner's `model_keys`

    remembered = True

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(1.0, held_out=plan.protection.in_one_split)

    def _counted(self, shard: Shard, parts: int) -> list[tuple[np.ndarray, np.ndarray, int]]:
        """For each part of the cells, the arguments of `bounded_histogram` over both splits."""
        classes = len(shard.plan.schema.classes)
        size = cell_count(classes)
        blocks = [np.empty((0, cells_a_row(classes)), np.int64)]
        for number, split in enumerate(_SPLITS):
            for some in in_blocks(shard.rows(split), _ROWS_AT_ONCE):
                logits = learner_at(shard).logits(self.state, shard, some)
                blocks.append(number * size + score_cells(logits, shard.examples.labels[some]))
        cells = np.concatenate(blocks)
        units = shard.units(np.concatenate([shard.rows(split) for split in _SPLITS]))
        part_of_cell = cells % size * parts // size
        return [
            (np.where(part_of_cell == part, cells, -1), units, len(_SPLITS) * size)
            for part in range(parts)
        ]


@dataclass(frozen=True, eq=False)
class CountScoreNorms(_HeldOutQuery):
    """`counts` (parts, norms) of how much the units would add to `NoisedEvaluate`, over √parts.

    Each of two classes is a part, since a card has far more genuine payments than frauds.
    """

    def shapes(self, plan: Plan) -> Shapes:
        return {"counts": (2 if len(plan.schema.classes) == 2 else 1, len(NORMS))}

    def compute(self, shard: Shard) -> Arrays:
        parts, _ = self.shapes(shard.plan)["counts"]
        counts = [count_norms(*counted) for counted in self._counted(shard, parts)]
        return {"counts": np.array(counts) / parts**0.5}


@dataclass(frozen=True, eq=False)
class NoisedEvaluate(_HeldOutQuery):
    """`counts` (2, cells) of `score_cells` in the validation and the test rows, over `scales`."""

    norms: list[float]  # the bound on what a unit adds to each equal part of the cells
    within_sites: bool = False  # whether to add `within`: the test rows' `within_site_sums`

    def shapes(self, plan: Plan) -> Shapes:
        counts = len(_SPLITS), cell_count(len(plan.schema.classes))
        return {"counts": counts, "within": (2,)} if self.within_sites else {"counts": counts}

    def sensitivity(self, plan: Plan) -> Sensitivity:
        # A server may send any value in place of a bool, so it is not used as a number.
        norm = math.sqrt(1 + 2 * WITHIN_SCALE**2) if self.within_sites else 1.0
        return super().sensitivity(plan)._replace(norm=norm)

    @property
    def scales(self) -> np.ndarray:
        """(parts,) what turns the answer into numbers of rows."""
        return np.clip(self.norms, NORMS[0], NORMS[-1]) * len(self.norms) ** 0.5

    def compute(self, shard: Shard) -> Arrays:
        parts = len(self.norms)
        by_part = [
            bounded_histogram(*counted, norm=scale / parts**0.5) / scale
            for counted, scale in zip(self._counted(shard, parts), self.scales, strict=True)
        ]
        counts = np.sum(by_part, axis=0).reshape(len(_SPLITS), -1)
        if not self.within_sites:
            return {"counts": counts}
        # Only a single row of two classes is sure to move these sums by at most 1 each.
        is_one_row = shard.protection.is_one_row and not shard.population.task.has_cases
        is_bounded = is_one_row and len(shard.plan.schema.classes) == 2
        within = within_site_sums(counts[-1]) if is_bounded else np.zeros(2)
        return {"counts": counts, "within": WITHIN_SCALE * within}
