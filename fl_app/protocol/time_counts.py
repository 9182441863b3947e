"""Under DP, the histogram from which the dates of a split are found."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from fl_app.data.splits import Split
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Sensitivity, Shapes
from fl_app.protocol.shard import Shard
from fl_app.tasks.periods import day_lengths
from fl_app.tasks.population import Population

# A row's `data.time`; the time of a log's event; and the longest wait within a case.
Counted = Literal["times", "events", "waits"]


@dataclass(frozen=True, eq=False)
class CountTimes(Query):
    """`counts` of the rows of all splits, between each two `edges`."""

    counted: Counted
    edges: np.ndarray  # ascending, in days

    reads_all_splits = True

    def shapes(self, plan: Plan) -> Shapes:
        return {"counts": (len(self.edges) - 1,)}

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(1.0)

    def compute(self, shard: Shard) -> Arrays:
        population = shard.population
        rows = np.concatenate([shard.rows(split) for split in Split])
        # A unit may have rows in several splits, and they must share one bound.
        rows = rows[np.lexsort((population.keys(rows), population.owners(rows)))]
        days = self._days(population, rows)
        cells = np.where(np.isnan(days), -1, self.edges.searchsorted(days, side="right") - 1)
        size = len(self.edges) - 1
        cells[cells >= size] = -1
        return {"counts": shard.protection.histogram(cells, shard.units(rows), size)}

    def _days(self, population: Population, rows: np.ndarray) -> np.ndarray:
        dataset, places = population.dataset, population.places(rows)
        if self.counted == "times" and dataset.times is not None:
            return dataset.times[places] / day_lengths(dataset.times[places], dataset.roles)
        if self.counted == "times" or dataset.event_days is None:
            return np.full(len(rows), np.nan)
        days = dataset.event_days[places]
        if self.counted == "events":
            return days
        cases = population.cases(rows)
        waits = pd.Series(days).groupby(cases).diff()
        longest = waits.groupby(cases).transform("max").to_numpy()
        return np.where(pd.Series(cases).duplicated(), np.nan, longest)
