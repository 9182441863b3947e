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

CLASSES = "classes"
_CLASS_SHARE = 0.02  # of a unit's squared norm; telling the rarer of two classes takes little

_FINGERPRINTS = 2**28  # within the secure sum's range


@dataclass(frozen=True, eq=False)
class CountCells(Query):
    """The encoder's histograms of the training rows, named "0", "1" and so on."""

    step: int
    with_classes: bool = False  # whether to count each class's rows too

    def shapes(self, plan: Plan) -> Shapes:
        sizes = encoder_of(plan.settings).sizes(plan.schema, self.step)
        shapes: Shapes = {str(number): (size,) for number, size in enumerate(sizes)}
        if self.with_classes:
            shapes[CLASSES] = (len(plan.schema.classes),)
        return shapes

    def compute(self, shard: Shard) -> Arrays:
        rows = shard.rows(Split.TRAIN)
        shapes = self.shapes(shard.plan)
        histograms = zip(shapes.items(), self._cells(shard, rows), strict=True)
        if shard.protection.exact:
            return {name: _histogram(cells, size) for (name, (size,)), cells in histograms}
        units = shard.units(rows)
        norms = self._norms(shapes)
        return {
            name: norms[name] * shard.protection.histogram(cells, units, size)
            for (name, (size,)), cells in histograms
        }

    def sensitivity(self, plan: Plan) -> Sensitivity:
        return Sensitivity(1.0)

    def _cells(self, shard: Shard, numbers: np.ndarray) -> Iterator[np.ndarray]:
        schema = shard.plan.schema
        rows = shard.population.task.with_shared(shard.population.rows, schema).take(numbers)
        yield from encoder_of(shard.plan.settings).cells(rows, schema, self.step)
        if self.with_classes:
            yield class_indices(rows.labels, schema.classes)

    def _norms(self, shapes: Shapes) -> dict[str, float]:
        """What one unit adds to each histogram, so that it adds a norm of 1 to them all."""
        of_encoder = len(shapes) - self.with_classes
        shares = {name: _CLASS_SHARE if name == CLASSES else 1 / of_encoder for name in shapes}
        total = sum(shares.values())
        return {name: (share / total) ** 0.5 for name, share in shares.items()}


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
