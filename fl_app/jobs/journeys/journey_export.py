"""The export of a journey's model: the inputs of `event_inputs`, as a graph."""

import re

import numpy as np
import pandas as pd

from fl_app.data.blanks import NEVER_A_NAME
from fl_app.data.columns import column_key
from fl_app.data.contracts import contracts_of
from fl_app.data.labels import OTHER
from fl_app.data.xes import activities
from fl_app.export.categories import BLANK
from fl_app.export.characters import mixed, words
from fl_app.export.generated_cells import generated_times
from fl_app.export.graph import Graph, NotExportable, Value, concatenate
from fl_app.export.module_graphs import BinsAndCells, Features
from fl_app.export.table_features import table_features
from fl_app.export.table_inputs import read_cells
from fl_app.export.task_export import Feed, Output, TaskExport, fed_cells, fed_strings
from fl_app.inference.saved_model import Model
from fl_app.inference.scorer import Batch, Scorer
from fl_app.jobs.journeys import durations, event_bins, event_inputs
from fl_app.jobs.journeys.event_encoder import Agreed, estimator, usual_indicators
from fl_app.jobs.journeys.event_inputs import AGE, CLOCK, GAP, POSITION, WINDOW, Vocabulary
from fl_app.jobs.journeys.event_log import DAY, END, hash_activities, read_events
from fl_app.jobs.journeys.journey_task import SETTLED, Journey
from fl_app.tasks.task import Schema

EARLIER, COUNT = "earlier activities", "earlier events"
SINCE_LAST, SINCE_START = "seconds since the last event", "seconds since the start"
OUTCOME = "outcome so far"
_CERTAIN = 1e3  # a difference of logits
_CASES = 30  # of the generated events
# Within a class of durations, the days can rise steeply with its probability.
_DURATION_TOLERANCE = 1e-3


class JourneyExport(TaskExport):
    """The caller gives an event with the activities before it, and the graph does the rest."""

    def __init__(self, scorer: Scorer, graph: Graph) -> None:
        super().__init__(scorer, graph)
        assert isinstance(self.model.task, Journey)
        self.task = self.model.task
        self.dated = any(Agreed.of(schema).dated for schema in self.schemas)
        self.reach = max(self.task.history, WINDOW if self.task.inputs == "full" else 1)
        self.hashes = self._activity_hashes()
        self.count = graph.input(COUNT, np.float64, "How many events the case had before this one")
        self.times = self._times() if self.dated else None
        self.time_features = _time_features(self.times) if self.times else None
        self.columns = self.input_columns()
        self.cells = read_cells(graph, self.columns, self.roles, {})
        self.carries = self.task.inputs != "basic"
        if self.carries:
            self._flag_blank_markers()

    def features(self, part: Model) -> Features:
        task, schema = part.task, part.spec.agreed
        assert isinstance(task, Journey)
        if task.inputs == "sequence":
            raise NotExportable("task.inputs=sequence")
        if isinstance(part.encoder, event_bins.EventBinner):
            return BinsAndCells(self._bins(part.encoder, schema), self.cells)
        numbers, indicators = table_features(self.cells, schema, task.scale)
        each = _one_hot(self.hashes, task.vocabulary(schema))  # (N, reach, activities)
        latest = each.take(np.arange(task.history), axis=1).reshape(0, -1)
        count = self.count if task.inputs == "basic" else self.count.apply("Min", WINDOW)
        position = ((count + 1).apply("Log") - 1).astype(np.float32).with_axis()
        if task.inputs == "basic":
            return concatenate([numbers, position, indicators, latest])

        indicators = indicators * ~usual_indicators(schema)[:-1]
        scale = _shortening(concatenate([numbers, indicators]))
        time_numbers, time_indicators = [], []
        if self.time_features and Agreed.of(schema).dated:
            time_numbers, time_indicators = [self.time_features[0]], [self.time_features[1]]
        counts = (_occurrences(each) + 1).apply("Log")
        all_numbers = [numbers * scale, position, *time_numbers]
        all_indicators = [indicators * scale, latest, *time_indicators]
        return concatenate([*all_numbers, *all_indicators, counts * _shortening(counts)])

    def outputs(self, logits: Value) -> dict[str, Output]:
        if self.task.predicts_time:
            chances = logits.astype(np.float64).apply("Softmax")
            found = estimator(self.model.spec.agreed)
            return {
                name: Output(_quantile(chances, level, found), [name], _DURATION_TOLERANCE)
                for name, level in durations.QUANTILES.items()
            }
        if self.task.outcome:
            ends = f", else 0 once it has had any of {list(self.task.ends)}" * bool(self.task.ends)
            meaning = f'1 once the case has had "{self.task.outcome}"{ends}, else NaN'
            settled = self.graph.input(OUTCOME, np.float64, meaning).with_axis()
            certain = settled.equals([0, 1]).astype(logits.dtype) * _CERTAIN
            logits = settled.is_nan().where(logits, certain)
        return super().outputs(logits)

    def duties(self) -> list[str]:
        duties = ["Describe each event by the earlier ones of its case, as docs/export.md says."]
        if self.columns and self.carries:
            duties.append("Where an attribute is blank, give its latest value in the case.")
        if self.roles.relabel and not self.roles.label:
            duties.append(f"Rename these activities: {dict(self.roles.relabel)}.")
        if self.roles.lifecycle == "all":
            duties.append("Write each activity with its transition, as in Check+complete.")
        elif self.roles.lifecycle:
            duties.append(f"Leave out events whose transition is not {self.roles.lifecycle}.")
        return duties

    def generated_rows(self, random: np.random.Generator, count: int) -> pd.DataFrame:
        roles = self.roles
        rows = self.generated_cells(self.columns, random, count)
        rows[roles.case] = [f"case {number}" for number in random.integers(_CASES, size=count)]
        rows[roles.activity] = random.choice(self._generated_activities(), count)
        if roles.order:
            rows[roles.order] = generated_times(roles.order, roles, random, count)
        if roles.lifecycle == "all":
            parts = rows[roles.activity].str.rpartition("+")
            rows[roles.activity] = parts[0].where(parts[0] != "", parts[2])
            rows["lifecycle:transition"] = parts[2]
        return rows

    def feed(self, batch: Batch) -> Feed:
        rows, roles = batch.rows, self.scorer.roles_in(batch.frame, labels=False)
        log = read_events(batch.frame, roles, "the input")
        events = event_inputs.event_numbers(rows)
        names = np.asarray(activities(batch.frame, roles, "the input"), object)[log.positions]
        back = np.arange(1, max(2, min(self.reach, log.steps.max(initial=0) + 1)))
        earlier = names[np.maximum(events[:, None] - back, 0)]
        feed = {
            str(roles.activity): names[events],
            EARLIER: np.where(back <= log.steps[events, None], earlier, ""),
            COUNT: rows[POSITION].astype(np.float64),
        }
        if self.dated:
            for name, key in (str(roles.order), CLOCK), (SINCE_LAST, GAP), (SINCE_START, AGE):
                feed[name] = rows[key] * DAY
        if self.task.outcome:
            feed[OUTCOME] = np.where(rows[SETTLED] < 0, np.nan, rows[SETTLED])
        for column in self.columns:
            source = np.arange(len(log))
            if self.carries:
                source = log.latest(fed_strings(batch, column.name)[log.positions] != "")
            feed[column.name] = fed_cells(column, batch, log.positions[source[events]])
        return feed

    def _flag_blank_markers(self) -> None:
        """`predict` fills a blank such as `n/a` from earlier events, which the graph lacks."""
        for column in self.columns:
            if column.is_string:
                is_written = ~self.graph.inputs[column.name].value.equals("").with_axis()
                codes = self.cells.codes
                assert codes
                is_blank = codes.take([self.cells.code_places[column.key]]).equals(BLANK)
                self.graph.flag(is_written & is_blank)

    def _activity_hashes(self) -> Value:
        """(N, reach) `hash_activities` of the event and those before it, and 0 for none."""
        graph, roles = self.graph, self.roles
        own = graph.input(str(roles.activity), object, "The event's activity")
        meaning = f"Those of the {self.reach - 1} events before it, the latest first, then blanks"
        earlier = graph.input(EARLIER, object, meaning, "events")
        names = concatenate([own.with_axis(), earlier])[: self.reach]
        checksums, lengths, unsure = words(names.reshape(-1), column_key)
        hashes = mixed(checksums.astype(np.uint64)).astype(np.uint32).astype(np.int64) | 1
        hashes = lengths.equals(0).where(0, hashes).apply("Reshape", names.shape())

        graph.flag(unsure.apply("Reshape", names.shape()) | names.matches(self._unusual_name()))
        graph.flag(hashes[:1].equals(0))
        relabelled = hash_activities(old for old, _ in roles.relabel)
        if roles.relabel and not roles.label:
            graph.flag(hashes.lookup(dict.fromkeys(relabelled.tolist(), 1), default=0) > 0)
        return hashes.padded(0, self.reach, 0)[: self.reach]

    def _unusual_name(self) -> str:
        """Activities that the reader leaves out or respells."""
        (contract,) = contracts_of(self.roles, [column_key(str(self.roles.activity))])
        patterns = [
            *map(re.escape, sorted(NEVER_A_NAME)),
            END,
            r"[-+]?\d+[.,]0+\.?",
            r"[\d.]+e\+\d+",
        ]
        patterns.append(r"[\pN\pP]*[^\x00-\x7f\pL\pS\p{Pd}][\pN\pP]*")  # digits of other scripts
        if contract.width > 1:
            patterns.append(rf"\d{{1,{contract.width - 1}}}")
        return rf"(?i)\s*(?:{'|'.join(patterns)})\s*"

    def _bins(self, binner: event_bins.EventBinner, schema: Schema) -> Value:
        """(N, k) int64: as `EventBinner.encode`, without the attributes."""
        task = binner.task
        vocabulary = task.vocabulary(schema)
        latest = _activity_numbers(self.hashes[: task.history], vocabulary)
        tables = binner.activity_table(schema).astype(np.int64)
        parts = [self.graph.value(table).take(latest) for table in tables]
        parts.append(_bins_of(self.count.with_axis(), event_bins.POSITION_EDGES))
        if self.times and Agreed.of(schema).dated:
            for place, edges in enumerate(event_bins.TIME_EDGES):
                parts.append(_bins_of(self.times.take([place]), edges))
        if task.inputs == "full" and len(vocabulary):
            counts = _occurrences(_one_hot(self.hashes, vocabulary))
            parts.append(_bins_of(counts, event_bins.COUNT_EDGES))
        return concatenate(parts)

    def _times(self) -> Value:
        """(N, 4): the seconds since the last event and the start, the hour and the weekday."""
        meanings = {
            str(self.roles.order): "The event's time, in seconds since 1970 in UTC",
            SINCE_LAST: "NaN for a case's first event",
            SINCE_START: "Since the case's first event",
        }
        clock, gap, age = (
            self.graph.input(name, np.float64, meaning).with_axis()
            for name, meaning in meanings.items()
        )
        self.graph.flag(clock.is_nan())
        days = clock / DAY
        return concatenate([gap, age, days % 1 * 24 + 1e-6, days % 7])

    def _generated_activities(self) -> list[str]:
        """The classes if they are activities, and otherwise made-up names with known hashes."""
        names = [name for name in (self.task.outcome, *self.task.ends) if name] + ["a new one"]
        if self.task.predict == "next":
            return names + [name for name in self.scorer.classes if name not in (END, OTHER)]
        made_up = np.array([f"activity {number}" for number in range(2**17)])
        vocabulary = self.task.vocabulary(self.model.spec.agreed)
        numbers, firsts = np.unique(vocabulary.numbers(hash_activities(made_up)), return_index=True)
        return names + made_up[firsts[numbers >= 0]].tolist()


def _time_features(times: Value) -> tuple[Value, Value]:
    """The numbers and the indicators of `event_inputs.time_features`."""
    doublings = (times[:2] + 1).apply("Log") / np.log(2)
    times = concatenate([doublings, times.take([2, 3])])
    sizes = np.array(list(event_inputs.TIME_INDICATORS.values()))
    lowest = np.concatenate([np.arange(size, dtype=float) for size in sizes])
    beyond = lowest + 1
    beyond[sizes.cumsum() - 1] = np.inf
    spread = times.take(np.repeat(np.arange(len(sizes)), sizes))
    indicators = ((spread >= lowest) & (spread < beyond)).astype(np.float32)
    numbers = doublings.is_nan().where(0, doublings / 8 - 1.5)
    return numbers.astype(np.float32), indicators


def _activity_numbers(hashes: Value, vocabulary: Vocabulary) -> Value:
    """(N, events), as `Vocabulary.numbers`."""
    table = {key: number for number, key in enumerate(vocabulary.keys.tolist())}
    numbers = (hashes // 2**vocabulary.shift).lookup(table, default=vocabulary.other)
    return hashes.equals(0).where(-1, numbers)


def _one_hot(hashes: Value, vocabulary: Vocabulary) -> Value:
    """(N, events, activities) float32."""
    numbers = _activity_numbers(hashes, vocabulary)
    return numbers.with_axis().equals(np.arange(len(vocabulary))).astype(np.float32)


def _occurrences(one_hot: Value) -> Value:
    """(N, activities): how often each is among the latest `WINDOW` events."""
    return one_hot.take(np.arange(WINDOW), axis=1).apply("Transpose", perm=[0, 2, 1]).sum()


def _bins_of(values: Value, edges: np.ndarray) -> Value:
    """(N, k) int64 for (N, k) values. A blank is in bin 0."""
    return (values.with_axis() >= np.append(-np.inf, edges)).astype(np.int64).sum()


def _shortening(vectors: Value) -> Value:
    """(N, 1) the factors that bring (N, width) vectors down to the longest norm allowed."""
    longest = vectors.graph.value(event_inputs.MAX_NORM, np.float32)
    squares = (vectors * vectors).sum(keepdims=True)
    return longest / squares.apply("Max", event_inputs.MAX_NORM**2).apply("Sqrt")


def _quantile(chances: Value, level: float, found: durations.Estimator) -> Value:
    """(N,) days, as `Estimator` finds them."""
    graph = chances.graph
    reached = chances.cumsum()
    chosen = (reached[:-1] < level).astype(np.int64).sum(keepdims=True)
    top, chance = (one.apply("GatherElements", chosen, axis=1) for one in (reached, chances))
    upper, width = (
        graph.value(one).take(chosen) for one in (found.bounds[1:], np.diff(found.bounds))
    )
    share = upper - (top - level) / chance * width

    cell = (share >= found.below[1:-1]).astype(np.int64).sum(keepdims=True)
    slopes = np.diff(durations.EDGES) / np.diff(found.below)
    start, below, slope = (
        graph.value(one).take(cell) for one in (durations.EDGES, found.below, slopes)
    )
    return (start + (share - below) * slope).reshape(-1)
