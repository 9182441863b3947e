"""The counts behind the schema: the federation's rows, and the histograms of their cells."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fl_app.config.settings import Settings
from fl_app.data.labels import class_indices
from fl_app.data.splits import Split
from fl_app.privacy.protection import protection_of
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Sensitivity, Shapes
from fl_app.protocol.shard import Shard
from fl_app.tasks.encoders.encoder import Encoder, encoder_for
from fl_app.tasks.task import build

_FINGERPRINTS = 2**28  # within the secure sum's range


@dataclass(frozen=True, eq=False)
class CountCells(Query):
    """The encoder's histograms of the training rows, named "0", "1" and so on."""

    step: int

    def shapes(self, plan: Plan) -> Shapes:
        sizes = encoder_of(plan.settings).sizes(plan.schema, self.step)
        return {str(number): (size,) for number, size in enumerate(sizes)}

    def compute(self, shard: Shard) -> Arrays:
        rows = shard.rows(Split.TRAIN)
        shapes = self.shapes(shard.plan)
        histograms = zip(shapes.items(), self._cells(shard, rows), strict=True)
        if shard.protection.exact:
            return {name: _histogram(cells, size) for (name, (size,)), cells in histograms}
        units = shard.units(rows)
        norm = len(shapes) ** -0.5  # in each histogram, so that a unit adds 1 to them all
        return {
            name: norm * shard.protection.histogram(cells, units, size)
            for (name, (size,)), cells in histograms
        }

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(1.0)

    def _cells(self, shard: Shard, numbers: np.ndarray) -> Iterator[np.ndarray]:
        schema = shard.plan.schema
        rows = shard.population.task.with_shared(shard.population.rows, schema).take(numbers)
        return encoder_of(shard.plan.settings).cells(rows, schema, self.step)


@dataclass(frozen=True, eq=False)
class CountClasses(Query):
    """The training rows of each class."""

    def shapes(self, plan: Plan) -> Shapes:
        return {"rows": (len(plan.schema.classes),)}

    def compute(self, shard: Shard) -> Arrays:
        rows, classes = shard.rows(Split.TRAIN), shard.plan.schema.classes
        labels = class_indices(shard.population.rows.labels[rows], classes)
        return {"rows": shard.protection.histogram(labels, shard.units(rows), len(classes))}

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(1.0)


def _histogram(cells: Any, size: int) -> np.ndarray:
    """(size,) from cell numbers, or from a sparse matrix (N, size) of ones."""
    if isinstance(cells, np.ndarray):
        return np.bincount(cells[cells >= 0], minlength=size)
    return np.bincount(cells.indices, minlength=size)


def encoder_of(settings: Settings) -> Encoder:
    """The encoder that counts for a run."""
    return protection_of(settings).adapt(encoder_for(build(settings.task), settings.model))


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
