"""How many rows the federation has."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fl_app.data.splits import Split
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Shapes
from fl_app.protocol.shard import Shard

_FINGERPRINTS = 2**28  # within the secure sum's range


class Census(NamedTuple):
    """Row counts over all nodes."""

    read: float
    train: float
    validation: float
    test: float
    fingerprint: float  # changes with any row


@dataclass(frozen=True, eq=False)
class CountRows(Query):
    """The fields of a `Census`."""

    diagnostic = True

    def shapes(self, plan: Plan) -> Shapes:
        return {"census": (len(Census._fields),)}

    def compute(self, shard: Shard) -> Arrays:
        train, validation, test = (len(shard.rows(split)) for split in Split)
        census = Census(0, train, validation, test, 0)
        # Simulated nodes share one population, which only the first of them reports.
        if shard.clients.start == 0:
            population = shard.population
            fingerprint = population.fingerprint % _FINGERPRINTS
            census = census._replace(read=population.dataset.read, fingerprint=fingerprint)
        return {"census": np.array(census)}
