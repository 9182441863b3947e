"""The event-log task: from an event and those before it, what follows, how it ends, or when."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from pydantic import ConfigDict
from pydantic.dataclasses import dataclass

from fl_app.config.data import Data
from fl_app.config.fields import Positive
from fl_app.config.settings import FoundDates, Settings
from fl_app.data.columns import column_key
from fl_app.data.repeats import Repeats
from fl_app.data.xes import has_standard_names, passed_over, standard_roles
from fl_app.errors import UserError
from fl_app.jobs.journeys import advice, answers, durations, open_cases
from fl_app.jobs.journeys.event_bins import EventBinner
from fl_app.jobs.journeys.event_encoder import DURATION, Agreed, EventEncoder
from fl_app.jobs.journeys.event_inputs import CLOCK, HISTORY, history_inputs, time_inputs
from fl_app.jobs.journeys.event_log import END, EventLog, read_attributes, read_events
from fl_app.log import log
from fl_app.tasks.dataset import Dataset
from fl_app.tasks.task import Rows, Schema, labels_of

# The key in `Rows.inputs` of the outcome that the events so far have settled, or -1. No feature.
SETTLED = "SETTLED"
_SPELLING = "SPELLING"  # likewise, the event's activity as it is written
_PREDICTED = {
    "next": "the next activity",
    "outcome": "the case's outcome",
    "time_to_next": "the time to the next event",
    "remaining_time": "the time until the case ends",
}
_IDLE_DAYS = 30
_FEWEST_CASES = 10  # fewer say nothing about how cases end
_RESOURCES = ("org:resource", "org:group", "org:role", "resource")  # often numbers, but codes


@dataclass(frozen=True, kw_only=True, config=ConfigDict(coerce_numbers_to_str=True))
class Journey(EventEncoder):
    """Reads an event log. docs/journeys.md explains the settings.

    The defaults here are what a model without the setting means; conf/ has those of a new run.
    """

    outcome: str | None = None
    ends: tuple[str, ...] = ()
    find_open: bool = False
    idle_days: Positive | None = None
    found: FoundDates | None = None  # not a setting; under DP it stands in for the other cases

    scorer_class = "fl_app.jobs.journeys.journey_scorer.JourneyScorer"
    run_hooks_class = "fl_app.jobs.journeys.journey_results.JourneyHooks"
    report_function = "fl_app.jobs.journeys.journey_report.journey_sections"
    export_class = "fl_app.jobs.journeys.journey_export.JourneyExport"
    has_cases = True
    takes_records = True

    def __post_init__(self) -> None:
        if self.outcome and self.predict != "outcome":
            raise UserError(f"task.outcome does not go with task.predict={self.predict}.")

    @property
    def own_classes(self) -> tuple[str, ...]:
        if self.predict == "outcome":
            return answers.NO_AND_YES if self.outcome else ()
        return durations.SPAN_NAMES if self.predicts_time else (END,)

    @property
    def needs_found(self) -> tuple[str, ...]:
        if self.ends or not self.find_open:
            return ()
        return ("end",) if self.idle_days else ("end", "idle_days")

    def roles(self, frame: pd.DataFrame, data: Data, where: str) -> Data:
        data = standard_roles(frame, data, where)
        if data.label and not data.activity:
            raise UserError(
                "task=journey reads events (data.case, data.activity, data.order); for rows that "
                "already have features and a label, use task=fraud with data.client."
            )
        if self.predict != "outcome" or self.outcome:
            data = data.but(label=None)
        elif not data.label:
            raise UserError(
                "task.predict=outcome needs a column in data.label or an activity in task.outcome."
            )
        elif column_key(data.label) in map(column_key, data.attributes):
            raise UserError(f'"{data.label}" is the label, so leave it out of data.attributes.')
        if self.inputs != "basic":
            codes = [name for name in data.attributes if column_key(name) in _RESOURCES]
            data = data.but(categories=tuple(dict.fromkeys([*data.categories, *codes])))
        if not (data.order or data.time):
            log.warning("No data.order is given, so the events of %s count in file order.", where)
        return data.but(order=data.order or data.time)

    def rows(self, frame: pd.DataFrame, data: Data, where: str) -> Rows:
        events = read_events(frame, data, where)
        # `data.cutoff` was that of the training file, so it does not apply here.
        rows = self._rows(frame, events, self._open(events, None, self.find_open), data, where)
        return _with_repeats(rows, events.repeats, len(frame))

    def training_rows(self, frame: pd.DataFrame, data: Data, where: str, private: bool) -> Rows:
        events = read_events(frame, data, where)
        self._check(events, data, where)
        for notice in events.repeats.notices("events"):
            log.warning("%s: %s", where, notice)
        usable = len(events) + len(events.repeats.places)
        unusable = len(frame) - usable - int(passed_over(frame, data).sum())
        if unusable > 0:
            log.warning(
                "%s: %s of %s rows have no case, activity or order and are left out.",
                where,
                unusable,
                len(frame),
            )
        if private and self.found:
            is_open = self._open_by_found(events, data.cutoff, self.found)
        else:
            is_open = self._open(events, data.cutoff, self.find_open and not private)
        if events.dated and not (self.find_open or self.ends or data.cutoff):
            log.warning(
                "%s: every case counts as ended; if some are open, give task.ends or data.cutoff.",
                where,
            )
        self._tell_open(is_open, where)
        rows = self._rows(frame, events, is_open, data, where)
        self._advise(advice.Sample.of(frame, events, rows.labels, is_open), data, where)
        spellings = np.asarray(events.activities, object)
        return replace(rows, inputs=rows.inputs | {_SPELLING: spellings}).labelled()

    def identifying_inputs(self, rows: Rows) -> list[np.ndarray]:
        return [values for key, values in rows.inputs.items() if key != _SPELLING]

    def tree_encoder(self, max_bin: int) -> EventBinner | None:
        has_own_input = type(self).encode is not EventEncoder.encode
        return None if has_own_input else EventBinner(self, max_bin)

    def needs_clock(self, schema: Schema) -> bool:
        return Agreed.of(schema).dated

    def finds_roles(self, frame: pd.DataFrame) -> bool:
        return has_standard_names(frame)

    def warnings(self, dataset: Dataset, settings: Settings) -> Iterator[str]:
        return advice.crossing_cases(dataset)

    def check_all_rows(self, rows: Rows) -> None:
        if not self.outcome:
            return
        held = rows.labels.remove_unused_categories().categories
        if len(held) == 1:
            raise UserError(
                f'Every case has the outcome "{held[0]}"; is task.outcome spelled rightly?'
            )

    def purpose(self) -> str:
        return f"After each event of a case, it predicts {_PREDICTED[self.predict]}."

    def days(self, dataset: Dataset) -> np.ndarray | None:
        return dataset.rows[CLOCK] if CLOCK in dataset.rows.inputs else None

    def current_steps(self, rows: Rows) -> np.ndarray:
        return rows[HISTORY][:, 0]

    def names(self, rows: Rows) -> pd.Categorical:
        """An activity that only ever opens a case is no row's label, but is still an input."""
        if self.predict != "next":
            return rows.labels
        # Each spelling counts by itself, so that one which a single case has is never told.
        return pd.Categorical(rows[_SPELLING])

    def _rows(
        self, frame: pd.DataFrame, events: EventLog, is_open: np.ndarray, data: Data, where: str
    ) -> Rows:
        carry = self.inputs != "basic"
        names, inputs = read_attributes(frame, events, list(data.attributes), data, where, carry)
        inputs |= history_inputs(events, self.history)
        if self.inputs != "basic":
            inputs |= time_inputs(events)

        labels, extras = self._answers(frame, events, is_open, data, where)
        return Rows(inputs | extras, labels, events.keys, events.positions, events.cases, names)

    def _answers(
        self, frame: pd.DataFrame, events: EventLog, is_open: np.ndarray, data: Data, where: str
    ) -> tuple[pd.Categorical, dict[str, np.ndarray]]:
        """Each event's label, and further entries of `Rows.inputs` that are no features."""
        if self.predict == "next":
            for_the_map = {} if self.inputs == "basic" else {DURATION: events.waits}
            return answers.next_activities(events, is_open), for_the_map
        if self.predicts_time:
            to_next = self.predict == "time_to_next"
            days = events.waits if to_next else answers.remaining_times(events, is_open)
            return durations.spans(days), {DURATION: days}
        if self.outcome:
            settled = answers.settled(events, self.outcome, self.ends)
            return answers.reaches(events, is_open, self.outcome, self.ends), {SETTLED: settled}
        given = labels_of(frame, data, where)[events.positions]
        return answers.case_labels(events, is_open, given, self.ends), {}

    def _open(self, events: EventLog, cutoff: str | None, find: bool) -> np.ndarray:
        """(cases,): whether each case is still running. `find` allows a look at the others."""
        if self.ends:
            return open_cases.without_end(events, self.ends)
        find = find and len(events.lasts) >= _FEWEST_CASES
        if not (events.dated and (find or cutoff)):
            return np.zeros(len(events.lasts), bool)
        exported = open_cases.export_day(events, cutoff)
        if find and not self.idle_days:
            return open_cases.likely_to_go_on(events, exported)
        return open_cases.recently_active(events, exported, self.idle_days or _IDLE_DAYS)

    def _open_by_found(self, events: EventLog, cutoff: str | None, found: FoundDates) -> np.ndarray:
        """As `_open`, but no case depends on another."""
        exported = open_cases.export_day(events, cutoff) if cutoff else found.end
        if exported is None:
            return np.zeros(len(events.lasts), bool)
        idle_days = self.idle_days or found.idle_days or _IDLE_DAYS
        return open_cases.recently_active(events, exported, idle_days)

    def _check(self, events: EventLog, data: Data, where: str) -> None:
        """Refuse a log that cannot answer the question, and point out mistyped activities."""
        if not len(events):
            return
        distinct = len(events.activities.categories)
        is_settled = data.private and data.settled  # a server could choose a period of few events
        if distinct > max(20, 0.7 * len(events)) and not is_settled:
            raise UserError(
                f'Column "{data.activity}" has {distinct:,} different values, so it looks '
                "continuous or like an id; name the activities' column in data.activity."
            )
        if not events.dated and self.predicts_time:
            setting = f"task.predict={self.predict}"
            raise UserError(f"{setting} needs the events' times; name their column in data.order.")
        for name in filter(None, (self.outcome, *self.ends)):
            if not events.is_any([name]).any():
                some = ", ".join(f'"{known}"' for known in events.activities.categories[:30])
                log.warning('%s has no activity "%s"; it has %s.', where, name, some)

    def _tell_open(self, is_open: np.ndarray, where: str) -> None:
        if not is_open.any():
            return
        some = f"{is_open.sum():,} of {len(is_open):,} cases"
        if self.ends:
            log.info("%s: %s have none of task.ends, and count as open.", where, some)
        else:
            log.info(
                "%s: %s were still active near the log's end, and count as open; if you know "
                "which activities end a case, list them in task.ends.",
                where,
                some,
            )

    def _advise(self, sample: advice.Sample, data: Data, where: str) -> None:
        for warning in advice.leak_warnings(sample, data):
            log.warning("%s: %s", where, warning)
        revealing = advice.revealing_activities(sample) if self.predict == "outcome" else []
        if revealing:
            log.warning(
                "%s: the outcome is always the same after %s; list those that reveal it in "
                "task.ends, and they are not scored.",
                where,
                ", ".join(f'"{name}"' for name in revealing[:10]),
            )
        for suggestion in advice.suggestions(sample, data):
            log.info("%s: %s", where, suggestion)


def _with_repeats(rows: Rows, repeats: Repeats, length: int) -> Rows:
    """The rows of a table of this length, with each repeat as a copy of its original."""
    if not len(repeats.places):
        return rows
    row_at = np.zeros(length, np.int64)
    row_at[rows.positions] = np.arange(len(rows))
    index = np.concatenate([np.arange(len(rows)), row_at[repeats.originals]])
    order = np.argsort(index, kind="stable")
    positions = np.concatenate([rows.positions, repeats.places])
    return replace(rows.take(index[order]), positions=positions[order])
