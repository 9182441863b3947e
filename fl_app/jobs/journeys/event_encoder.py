"""What the parties count and agree on for an event log, and the inputs that follow from it."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from pydantic.dataclasses import dataclass

from fl_app.config.fields import Count, Frozen
from fl_app.data.labels import MAX_CLASSES, OTHER, class_indices, merge_classes
from fl_app.jobs.journeys import durations, event_inputs
from fl_app.jobs.journeys.event_inputs import CLOCK, GAP, HISTORY, POSITION, Events, Vocabulary
from fl_app.jobs.journeys.event_log import END, hash_activities
from fl_app.tasks.encoders.column import columns_of
from fl_app.tasks.encoders.column_cells import places
from fl_app.tasks.encoders.table import TableEncoder
from fl_app.tasks.rows import Inputs
from fl_app.tasks.task import Rows, Schema

DURATION = "DURATION"  # the key in `Rows.inputs` of the days that are to come; no feature
_HASH_BITS = 16  # by which activities are counted where their names are not the classes
TIME_SUMS = 3  # the rows, their absolute errors, and how many the interval covers


class Agreed(Frozen):
    """`Schema.encoder["events"]`."""

    dated: bool = False
    activities: tuple[int, ...] = ()  # leading bits of hashes, unless the classes name them
    common: tuple[str, ...] | None = None  # the activities that keep a class, if there are too many
    durations: tuple[float, ...] = ()  # their histogram, if they are to be predicted
    gaps: tuple[float, ...] = ()  # for each activity of the vocabulary, the median days before it

    @classmethod
    def of(cls, schema: Schema) -> "Agreed":
        """What a schema holds so far."""
        return schema.cached("events", lambda: cls.model_validate(schema.encoder.get("events", {})))


@dataclass(frozen=True, kw_only=True)
class EventEncoder(TableEncoder):
    """Adds histograms of the events to those of their attributes."""

    history: Count
    inputs: Literal["basic", "full", "sequence"] = "basic"
    predict: Literal["next", "outcome", "time_to_next", "remaining_time"] = "next"
    max_activities: Count = MAX_CLASSES - 1

    @property
    def predicts_time(self) -> bool:
        """Whether the classes stand for durations."""
        return self.predict in ("time_to_next", "remaining_time")

    def sizes(self, schema: Schema, step: int) -> list[int]:
        return [*super().sizes(schema, step), *self._histograms(schema, step).values()]

    def cells(self, rows: Rows, schema: Schema, step: int) -> Iterator[np.ndarray]:
        yield from super().cells(rows, schema, step)
        for name, size in self._histograms(schema, step).items():
            if name == "dated":
                yield np.where(np.isnan(rows[CLOCK]), -1, 0)
            elif name == "activities":
                yield (rows[HISTORY][:, 0] >> (32 - _HASH_BITS)).astype(np.int64)
            elif name == "classes":
                yield class_indices(rows.labels, schema.classes)
            elif name == "durations":
                yield durations.cells_of(rows[DURATION], size)
            else:
                yield self._gap_cells(rows, schema)

    def agree(
        self, schema: Schema, step: int, counts: list[np.ndarray], min_count: float
    ) -> dict[str, Any]:
        columns = len(super().sizes(schema, step))
        encoder = super().agree(schema, step, counts[:columns], min_count)
        own = dict(zip(self._histograms(schema, step), counts[columns:], strict=True))
        found: dict[str, Any] = {}
        if "dated" in own:
            found["dated"] = bool(own["dated"].any())
        if "activities" in own:
            found["activities"] = self._commonest(own["activities"], min_count)
        if "classes" in own:
            is_activity = np.array(schema.classes) != END
            common = self._commonest(own["classes"] * is_activity, min_count)
            found["common"] = tuple(schema.classes[place] for place in common)
        if "durations" in own:
            found["durations"] = tuple(own["durations"].round(2).tolist())
        if "gaps" in own:
            by_activity = own["gaps"].reshape(-1, durations.DOUBLINGS)
            found["gaps"] = tuple(map(durations.median, by_activity))
        events = Agreed.of(schema).but(**found).model_dump(mode="json", exclude_defaults=True)
        return (encoder | {"events": events}) if events else encoder

    def final_classes(self, schema: Schema) -> tuple[str, ...]:
        agreed = Agreed.of(schema)
        if agreed.durations:
            # A party that trains alone keeps the federation's classes, so that the two compare.
            given = durations.classes_among(schema.classes)
            return given or durations.class_names(np.array(agreed.durations))
        if agreed.common is not None:
            return merge_classes([*agreed.common, END, OTHER])
        return schema.classes

    def targets(self, rows: Rows, schema: Schema) -> np.ndarray:
        if self.predicts_time and durations.classes_among(schema.classes):
            return durations.class_of(rows[DURATION], schema.classes)
        return super().targets(rows, schema)

    def own_sums(self, rows: Rows, logits: np.ndarray, schema: Schema) -> np.ndarray:
        if not self.predicts_time:
            return super().own_sums(rows, logits, schema)
        days = rows[DURATION]
        estimate = estimator(schema).estimate(logits)
        covered = (estimate["low"] <= days) & (days <= estimate["high"])
        errors = np.abs(estimate["prediction"] - days)
        return np.array([np.isfinite(days).sum(), np.nansum(errors), covered.sum()])

    def own_metrics(self, sums: np.ndarray) -> dict[str, float | None]:
        if not sums.any():
            return {}
        rows, errors, covered = sums.tolist()
        return {"mae": errors / rows, "coverage": covered / rows}

    def vocabulary(self, schema: Schema) -> Vocabulary:
        """The activities that the model tells apart."""
        return schema.cached("activities", lambda: self._vocabulary(schema))

    def features(self, schema: Schema) -> int:
        blocks = {"basic": self.history, "full": self.history + 1, "sequence": 1}[self.inputs]
        times = sum(map(len, event_inputs.TIME_SOURCES)) if Agreed.of(schema).dated else 0
        return super().features(schema) + 1 + blocks * len(self.vocabulary(schema)) + times

    def encode(self, rows: Rows, schema: Schema) -> Inputs:
        vocabulary = self.vocabulary(schema)
        if self.inputs == "basic":
            latest = event_inputs.activity_features(rows[HISTORY], rows[POSITION], vocabulary)
            return event_inputs.joined(self.features_of(rows, schema), latest)
        if self.inputs == "full":
            return event_inputs.WithCounts.of(
                self._events(rows, schema, self.history), rows, vocabulary
            )
        context = event_inputs.with_history(rows, self.history)
        lasts = event_inputs.event_numbers(context).searchsorted(event_inputs.event_numbers(rows))
        events = self._events(context, schema, 1)
        return event_inputs.Sequences(events, lasts, rows[POSITION], self.history)

    def sources(self, schema: Schema) -> list[str]:
        """For each feature, its column or what it says about the case."""
        columns = super().sources(schema)
        numbers = sum(column.numbers for column in columns_of(schema).values())
        time_numbers, time_indicators = (
            event_inputs.TIME_SOURCES if Agreed.of(schema).dated else ([], [])
        )
        blocks = ["activity"]
        if self.inputs != "sequence":
            blocks += [f"activity {back} back" for back in range(1, self.history)]
        activities = len(self.vocabulary(schema))
        counts = ["activities so far"] if self.inputs == "full" else []
        return [
            *columns[:numbers],
            "events so far",
            *time_numbers,
            *columns[numbers:],
            *np.repeat(blocks, activities).tolist(),
            *time_indicators,
            *np.repeat(counts, activities).tolist(),
        ]

    def unseen(self, rows: Rows, schema: Schema) -> tuple[int, int]:
        unseen, total = super().unseen(rows, schema)
        vocabulary = self.vocabulary(schema)
        unknown = vocabulary.numbers(rows[HISTORY][:, 0]) == vocabulary.other
        return unseen + int(unknown.sum()), total + len(rows)

    def _vocabulary(self, schema: Schema) -> Vocabulary:
        if self.predict != "next":
            return Vocabulary(np.array(Agreed.of(schema).activities, np.uint32), 32 - _HASH_BITS)
        keys = np.sort(hash_activities(name for name in schema.classes if name != END))
        if OTHER not in schema.classes:
            return Vocabulary(keys)
        return Vocabulary(keys, other=int(keys.searchsorted(hash_activities([OTHER])[0])))

    def _events(self, rows: Rows, schema: Schema, history: int) -> Events:
        """The rows' own features, with indicators for their last `history` activities."""
        positions = np.minimum(rows[POSITION], event_inputs.WINDOW)
        latest = rows[HISTORY][:, :history]
        parts = [event_inputs.activity_features(latest, positions, self.vocabulary(schema))]
        if Agreed.of(schema).dated:
            parts.append(event_inputs.time_features(rows))
        if self.inputs == "full":
            parts.append(event_inputs.empty_indicators(len(rows), len(self.vocabulary(schema))))
        usual = schema.cached("usual", lambda: usual_indicators(schema))
        return Events.of(self.features_of(rows, schema), usual, *parts)

    def _histograms(self, schema: Schema, step: int) -> dict[str, int]:
        """The size of each histogram that a step counts beside the attributes'."""
        sizes = {}
        if step == 1:
            if self.predict == "next" and Agreed.of(schema).dated:
                sizes["gaps"] = len(self.vocabulary(schema)) * durations.DOUBLINGS
            return sizes
        if self.inputs != "basic":
            sizes["dated"] = 1
        if self.predict != "next":
            sizes["activities"] = 2**_HASH_BITS
        elif len(schema.classes) > self.max_activities + 1 and OTHER not in schema.classes:
            sizes["classes"] = len(schema.classes)
        if self.predicts_time:
            # Few `bins` are asked for under DP, where small counts would drown.
            fine = self.bins >= durations.CELLS
            sizes["durations"] = durations.CELLS if fine else durations.DOUBLINGS
        return sizes

    def _gap_cells(self, rows: Rows, schema: Schema) -> np.ndarray:
        activities = self.vocabulary(schema).numbers(rows[HISTORY][:, 0]).astype(np.int64)
        gaps = durations.cells_of(rows[GAP], durations.DOUBLINGS)
        cells = activities * durations.DOUBLINGS + gaps
        return np.where((activities < 0) | (gaps < 0), -1, cells)

    def _commonest(self, counts: np.ndarray, min_count: float) -> tuple[int, ...]:
        """The places of at most `max_activities` of the largest counts, ascending."""
        largest = np.argsort(-counts, kind="stable")[: self.max_activities]
        enough = (counts[largest] > 0) & (counts[largest] >= min_count)
        return tuple(np.sort(largest[enough]).tolist())


def estimator(schema: Schema) -> durations.Estimator:
    """What turns the logits of a model of durations into days."""
    counts = Agreed.of(schema).durations
    return schema.cached("estimator", lambda: durations.Estimator(schema.classes, counts))


def current_classes(rows: Rows, schema: Schema) -> np.ndarray:
    """(N,): the class of each row's own activity, or -1, where the classes are activities."""
    hashes = hash_activities(schema.classes)
    order = np.argsort(hashes)
    other = schema.classes.index(OTHER) if OTHER in schema.classes else -1
    return np.append(order, other)[places(hashes[order], rows[HISTORY][:, 0])]


def usual_indicators(schema: Schema) -> np.ndarray:
    """For each indicator, and last for none, whether its value fills most of its column."""
    columns = columns_of(schema).values()
    shares = [share for column in columns for share in column.shares[: len(column.levels)]]
    return np.array([*shares, 0.0]) > 0.5
