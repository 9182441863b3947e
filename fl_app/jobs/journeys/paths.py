"""The sums behind the map of the journeys: how often each path is taken, and how long it takes.

A path leads from one activity to the next. Its number is `source * classes + target`, by their
places among the classes. As a source, the place of `<end>` stands for a journey's start.
"""

from dataclasses import dataclass

import numpy as np

from fl_app.jobs.journeys import durations
from fl_app.jobs.journeys.event_encoder import DURATION, current_classes
from fl_app.jobs.journeys.event_inputs import POSITION
from fl_app.jobs.journeys.event_log import END
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Sensitivity, Shapes
from fl_app.protocol.shard import Shard
from fl_app.tasks.encoders.column_cells import places

# Under DP a case that takes up to nine different paths counts in full, and a longer one for less.
NORM = 3.0


@dataclass(frozen=True, eq=False)
class CountPaths(Query):
    """How often each path is taken."""

    def shapes(self, plan: Plan) -> Shapes:
        return {"counts": (len(plan.schema.classes) ** 2,)}

    def compute(self, shard: Shard) -> Arrays:
        numbers, units = _rows(shard)
        sources, targets = _ends(shard, numbers)
        classes = shard.plan.schema.classes
        first = shard.population.rows.take(numbers)[POSITION] == 0
        starts = classes.index(END) * len(classes) + sources
        cells = np.concatenate([sources * len(classes) + targets, starts[first]])
        known = np.concatenate([sources, sources[first]]) >= 0
        units = np.concatenate([units, units[first]])
        counts = shard.protection.histogram(cells[known], units[known], len(classes) ** 2, NORM)
        return {"counts": counts}

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(NORM)


@dataclass(frozen=True, eq=False)
class CountWaits(Query):
    """A histogram of the waiting times on each of some paths."""

    paths: np.ndarray  # ascending numbers

    def shapes(self, plan: Plan) -> Shapes:
        size = durations.CELLS if plan.protection.exact else durations.DOUBLINGS
        return {"counts": (len(self.paths), size)}

    def compute(self, shard: Shard) -> Arrays:
        numbers, units = _rows(shard)
        sources, targets = _ends(shard, numbers)
        paths, size = self.shapes(shard.plan)["counts"]
        path = places(self.paths, sources * len(shard.plan.schema.classes) + targets)
        wait = durations.cells_of(shard.population.rows.take(numbers)[DURATION], size)
        known = (path >= 0) & (wait >= 0)
        cells = (path * size + wait)[known]
        counts = shard.protection.histogram(cells, units[known], paths * size, NORM)
        return {"counts": counts.reshape(paths, size)}

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(NORM)


def _rows(shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    """The rows to count, and their protected units."""
    numbers = np.concatenate([shard.rows(split) for split in shard.protection.counted_splits])
    return numbers, shard.units(numbers)


def _ends(shard: Shard, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The class of each row's own activity, or -1, and that of the next."""
    rows, schema = shard.population.rows.take(numbers), shard.plan.schema
    return current_classes(rows, schema), shard.population.task.targets(rows, schema)
