"""The trees' input for an event log: bins of what a case has been through, then of its attributes.

The first have fixed edges, so the parties count nothing for them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic.dataclasses import dataclass

from fl_app.jobs.journeys.event_encoder import Agreed, EventEncoder
from fl_app.jobs.journeys.event_inputs import (
    AGE,
    CLOCK,
    GAP,
    HISTORY,
    POSITION,
    TIME_INDICATORS,
    WINDOW,
    activity_counts,
    event_numbers,
)
from fl_app.jobs.journeys.event_log import DAY
from fl_app.tasks.encoders.bins import BINS, OTHER, Feature, as_json, column_features_of
from fl_app.tasks.encoders.column_cells import Kind, blocks
from fl_app.tasks.encoders.exact_bins import ExactBinner
from fl_app.tasks.task import Rows, Schema

# Stored models depend on all of these. Each edge is the lowest value of bin 2, of bin 3 and so on.
POSITION_EDGES = np.arange(1.0, WINDOW + 1)
COUNT_EDGES = np.array([1.0, 2, 3, 5, 9])
# Four to a doubling, up to eight years. None is a round time, which rounding could move across.
_SECOND_EDGES = 2 ** ((np.arange(112) + 0.5) / 4)
TIME_EDGES = (_SECOND_EDGES, _SECOND_EDGES, np.arange(1.0, 24), np.arange(1.0, 7))
_LEVELS = BINS - 1  # the activities in one feature


@dataclass(frozen=True)
class EventBinner(ExactBinner):
    """Encodes events as (N, features) uint8.

    In order: the latest activities, the position, the times, the counts, and the attributes.
    """

    task: EventEncoder

    def agree(
        self, schema: Schema, step: int, counts: list[np.ndarray], min_count: float
    ) -> dict[str, Any]:
        agreed = super().agree(schema, step, counts, min_count)
        if step != self.task.steps - 1:
            return agreed
        own = [as_json(feature) for _, feature in self._event_features(schema)]
        return agreed | {"bins": own + agreed["bins"]}

    def sources(self, schema: Schema) -> list[str]:
        """For each feature, what it says about the case, or its column."""
        names = [name for name, _ in self._event_features(schema)]
        return names + [schema.columns[one.column] for one in column_features_of(schema)]

    def encode(self, rows: Rows, schema: Schema) -> np.ndarray:
        parts = [self._activity_bins(rows, schema), _bins_of(rows[POSITION], POSITION_EDGES)]
        if Agreed.of(schema).dated:
            clock = rows[CLOCK]
            hour = clock % 1 * 24 + 1e-6  # so that rounding leaves a full hour in its own hour
            times = rows[GAP] * DAY, rows[AGE] * DAY, hour, clock % 7
            parts += map(_bins_of, times, TIME_EDGES)
        if self.task.inputs == "full":
            parts.append(self._count_bins(rows, schema))
        if column_features_of(schema):
            parts.append(super().encode(rows, schema).T)
        return np.vstack(parts).T

    def activity_table(self, schema: Schema) -> np.ndarray:
        """(k, activities + 1): each activity's bin, and last that of none, in k features.

        One feature is enough unless there are more activities than it has bins.
        """

        def make() -> np.ndarray:
            numbers = np.arange(len(self.task.vocabulary(schema)))
            features = len(numbers[::_LEVELS])
            table = np.full((features, len(numbers) + 1), OTHER, np.uint8)
            table[numbers // _LEVELS, numbers] = 1 + numbers % _LEVELS
            return table

        return schema.cached("activity bins", make)

    def _event_features(self, schema: Schema) -> Iterator[tuple[str, Feature]]:
        """Each feature that reads no column, with the name by which a reason calls it."""
        no_column = len(schema.columns)
        activities = range(len(self.task.vocabulary(schema)))

        def ordered(edges: np.ndarray) -> Feature:
            return Feature(no_column, Kind.NUMBER, tuple(edges.tolist()))

        for first in activities[::_LEVELS]:
            feature = Feature(no_column, Kind.TEXT, levels=tuple(activities[first:][:_LEVELS]))
            for back in range(self.task.history):
                yield f"activity {back} back" if back else "activity", feature
        yield "events so far", ordered(POSITION_EDGES)
        if Agreed.of(schema).dated:
            yield from zip(TIME_INDICATORS, map(ordered, TIME_EDGES), strict=True)
        if self.task.inputs == "full":
            yield from [("activities so far", ordered(COUNT_EDGES))] * len(activities)

    def _activity_bins(self, rows: Rows, schema: Schema) -> np.ndarray:
        """(k * history, N)"""
        numbers = self.task.vocabulary(schema).numbers(rows[HISTORY][:, : self.task.history])
        table = self.activity_table(schema)
        return table[:, numbers.T].reshape(len(table) * self.task.history, len(rows))

    def _count_bins(self, rows: Rows, schema: Schema) -> np.ndarray:
        """(activities, N)"""
        vocabulary = self.task.vocabulary(schema)
        activities = vocabulary.numbers(rows.inputs[HISTORY][:, 0])
        lasts = event_numbers(rows)
        lengths = np.minimum(rows[POSITION] + 1, WINDOW).astype(np.int64)
        bin_of_count = _bins_of(np.arange(WINDOW + 1), COUNT_EDGES)
        bins = np.empty((len(vocabulary), len(rows)), np.uint8)
        for some in blocks(len(rows), max(WINDOW, len(vocabulary))):
            counts = activity_counts(activities, lasts[some], lengths[some], len(vocabulary))
            bins[:, some] = bin_of_count[counts.T]
        return bins


def _bins_of(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    bins = 1 + edges.searchsorted(values, side="right")
    return np.where(np.isnan(values), OTHER, bins).astype(np.uint8)
