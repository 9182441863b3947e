"""What a model sees of an event: the event itself and earlier ones of its case, never later ones.

The arrays of `Rows.inputs` stay in the log's order when rows are picked, so the events before a
row are the entries just before its own.
"""

from dataclasses import dataclass, replace

import numpy as np

from fl_app.jobs.journeys.event_log import DAY, EventLog, hash_activities
from fl_app.tasks.encoders.column_cells import blocks, places
from fl_app.tasks.rows import Features, Rows

# Keys of `Rows.inputs`. Capitals, because the attributes' keys beside them are in lower case.
HISTORY = "HISTORY"  # (N, history) hashes of the latest activities, the event's own first
POSITION = "POSITION"  # how many events of the case came before
CLOCK, GAP, AGE = "CLOCK", "GAP", "AGE"  # days since 1970, the previous event and the first

WINDOW = 128  # the events that counts look back on, which bounds the work and memory for a case
# The longest that a row's attributes, or its counts, may be as a vector. A longer input takes
# larger training steps, and hundreds of columns would otherwise wreck the model.
MAX_NORM = 3.0
_DOUBLINGS = 28  # of a second, to eight years
TIME_INDICATORS = {
    "time since the last event": _DOUBLINGS,
    "time since the start": _DOUBLINGS,
    "hour": 24,
    "weekday": 7,
}
# What each number and each indicator of `time_features` says.
TIME_SOURCES = (
    list(TIME_INDICATORS)[:2],
    [name for name, size in TIME_INDICATORS.items() for _ in range(size)],
)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The activities that have an input of their own."""

    keys: np.ndarray  # ascending `hash >> shift`
    shift: int = 0
    other: int = -1  # the number that all other activities get

    def __len__(self) -> int:
        return len(self.keys)

    def numbers(self, hashes: np.ndarray) -> np.ndarray:
        """Each activity's number, or -1 for no event."""
        found = places(self.keys, hashes >> np.uint32(self.shift)).astype(np.int32)
        found[found < 0] = self.other
        found[hashes == 0] = -1
        return found


def history_inputs(events: EventLog, history: int) -> dict[str, np.ndarray]:
    """The latest activities and the position of each event."""
    hashes = hash_activities(events.activities.categories)[events.activities.codes]
    latest = np.zeros((len(events), history), np.uint32)
    for back in range(min(history, len(events))):
        latest[back:, back] = hashes[: len(events) - back]
    latest[events.steps[:, None] < np.arange(history)] = 0
    return {HISTORY: latest, POSITION: events.steps.astype(np.float32)}


def time_inputs(events: EventLog) -> dict[str, np.ndarray]:
    """The times of each event. They are NaN in a log without any, as is a first event's gap."""
    if not events.dated:
        return dict.fromkeys((CLOCK, GAP, AGE), events.clock)
    age = events.clock - events.clock[events.firsts][events.cases]
    gap = np.concatenate([[np.nan], events.waits[:-1]])
    return {CLOCK: events.clock, GAP: gap, AGE: age}


def event_numbers(rows: Rows) -> np.ndarray:
    """Where each row stands in the arrays of `Rows.inputs`."""
    return np.arange(len(rows)) if rows.picked is None else rows.picked


def windows(lasts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The numbers of the `lengths[i]` events that end with `lasts[i]`, end to end."""
    return np.arange(lengths.sum()) + np.repeat(lasts + 1 - lengths.cumsum(), lengths)


def activity_counts(
    activities: np.ndarray, lasts: np.ndarray, lengths: np.ndarray, width: int
) -> np.ndarray:
    """(len(lasts), width): how often each of the log's `activities` occurs in the `windows`."""
    within = activities[windows(lasts, lengths)]
    cells = np.repeat(np.arange(len(lasts)) * width, lengths) + within
    counts = np.bincount(cells[within >= 0], minlength=len(lasts) * width)
    return counts.reshape(len(lasts), width)


def joined(*parts: Features) -> Features:
    """The parts' numbers side by side, and then their indicators."""
    indicators = sum(part.indicators for part in parts)
    hot = []
    first = 0
    for part in parts:
        hot.append(np.where(part.hot == part.indicators, np.int32(indicators), part.hot + first))
        first += part.indicators
    numbers = np.concatenate([part.numbers for part in parts], axis=1)
    return Features(numbers, np.concatenate(hot, axis=1), indicators)


def activity_features(
    history: np.ndarray, positions: np.ndarray, vocabulary: Vocabulary
) -> Features:
    """The position, and an indicator for each activity at each place of `history` (N, places)."""
    indicators = history.shape[1] * len(vocabulary)
    hot = np.empty(history.shape, np.int32)
    firsts = np.arange(history.shape[1], dtype=np.int32) * len(vocabulary)
    for block in blocks(history.shape[1], len(history)):
        numbers = vocabulary.numbers(history[:, block])
        hot[:, block] = np.where(numbers < 0, indicators, firsts[block] + numbers)
    return Features(np.log1p(positions)[:, None] - 1, hot, indicators)


def empty_indicators(rows: int, width: int) -> Features:
    """Indicators that are never on."""
    return Features(np.empty((rows, 0), np.float32), np.empty((rows, 0), np.int32), width)


def time_features(rows: Rows) -> Features:
    """The gap and the age as numbers and as indicators, then the hour and the weekday."""
    clock = rows[CLOCK]
    gap, age = (np.log2(1 + rows[key] * DAY) for key in (GAP, AGE))
    hour = clock % 1 * 24 + 1e-6  # so that rounding leaves a full hour in its own hour
    times = np.column_stack([gap, age, hour, clock % 7])
    sizes = np.array(list(TIME_INDICATORS.values()))
    firsts = sizes.cumsum() - sizes
    known = np.isfinite(times)
    hot = np.where(known, firsts + np.minimum(times, sizes - 1), sizes.sum())
    numbers = np.where(known[:, :2], times[:, :2] / 8 - 1.5, 0)
    return Features(numbers.astype(np.float32), hot.astype(np.int32), int(sizes.sum()))


@dataclass(frozen=True, eq=False)
class Events:
    """The features of N events, with the attributes shortened to `MAX_NORM`."""

    features: Features
    scales: np.ndarray  # (N,) for the attributes' indicators; the numbers are scaled already
    scaled: slice  # where those indicators stand in a row

    @classmethod
    def of(cls, attributes: Features, usual: np.ndarray, *others: Features) -> "Events":
        """`usual` marks the indicators that most events share. They tell little, and stay off."""
        hot = np.where(usual[attributes.hot], attributes.indicators, attributes.hot)
        squares = np.square(attributes.numbers).sum(axis=1) + (hot < attributes.indicators).sum(1)
        scales = _shortening(squares)
        numbers = attributes.numbers * scales[:, None]
        features = joined(Features(numbers, hot, attributes.indicators), *others)
        first = features.numbers.shape[1]
        return cls(features, scales, slice(first, first + attributes.indicators))

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        dense = self.features[rows]
        scales = self.scales[rows]
        if (scales < 1).any():
            dense[..., self.scaled] *= scales[..., None]
        return dense


@dataclass(frozen=True, eq=False)
class WithCounts:
    """Each event's features, and last how often each activity has occurred so far.

    The counts are made only for the rows asked for, as they would not fit in memory.
    """

    events: Events  # with room for the counts
    activities: np.ndarray  # the number of every event's activity, in the log's order
    lasts: np.ndarray  # (N,) each row's place in `activities`
    lengths: np.ndarray  # (N,) how many events each row counts
    width: int

    @classmethod
    def of(cls, events: Events, rows: Rows, vocabulary: Vocabulary) -> "WithCounts":
        """From the features of these rows, whose last indicators are left for the counts."""
        return cls(
            events=events,
            activities=vocabulary.numbers(rows.inputs[HISTORY][:, 0]),
            lasts=event_numbers(rows),
            lengths=np.minimum(rows[POSITION] + 1, WINDOW).astype(np.int16),
            width=len(vocabulary),
        )

    def __len__(self) -> int:
        return len(self.events)

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        lengths = self.lengths[rows.ravel()].astype(np.int64)
        counts = activity_counts(self.activities, self.lasts[rows.ravel()], lengths, self.width)
        counts = np.log1p(counts.reshape(*rows.shape, self.width), dtype=np.float32)
        dense = self.events[rows]
        scales = _shortening(np.einsum("...i,...i", counts, counts))
        dense[..., dense.shape[-1] - self.width :] = counts * scales[..., None]
        return dense


@dataclass(frozen=True, eq=False)
class Sequences:
    """The features (history, features) of the events up to each row, oldest first.

    Zeros stand in front where the case has fewer events.
    """

    events: Events  # of the rows and of the events before them, in the log's order
    lasts: np.ndarray  # (N,) each row's place in `events`
    positions: np.ndarray  # (N,)
    history: int

    def __len__(self) -> int:
        return len(self.lasts)

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        back = np.arange(self.history)[::-1]
        real = back <= self.positions[rows][..., None]
        return self.events[self.lasts[rows][..., None] - back * real] * real[..., None]


def with_history(rows: Rows, history: int) -> Rows:
    """The rows and the events before them, in the log's order. Only their inputs are of use."""
    lengths = np.minimum(rows[POSITION] + 1, history).astype(np.int64)
    needed = np.zeros(len(rows.inputs[POSITION]), bool)
    needed[windows(event_numbers(rows), lengths)] = True
    picked = np.flatnonzero(needed)
    return replace(rows.take(np.zeros_like(picked)), picked=picked)


def continued(rows: Rows, hashes: np.ndarray, gaps: np.ndarray) -> Rows:
    """The rows one imagined event later. It has these activities, `gaps` days on.

    The attributes stay as they are, and only the inputs are of use.
    """
    reach = max(WINDOW, rows.inputs[HISTORY].shape[1])
    lengths = np.minimum(rows[POSITION] + 1, reach).astype(np.int64) + 1
    new = lengths.cumsum() - 1
    sources = windows(event_numbers(rows) + 1, lengths)
    sources[new] -= 1  # the new event starts as a copy of the last
    inputs = {key: values[sources] for key, values in rows.inputs.items()}
    inputs[HISTORY][new] = np.column_stack([hashes, rows[HISTORY][:, :-1]])
    inputs[POSITION][new] += 1
    if CLOCK in inputs:
        inputs[GAP][new] = gaps
        inputs[CLOCK][new] += gaps
        inputs[AGE][new] += gaps
    return replace(rows, inputs=inputs, picked=new)


def _shortening(squared_norms: np.ndarray) -> np.ndarray:
    return (MAX_NORM / np.sqrt(np.maximum(squared_norms, MAX_NORM**2))).astype(np.float32)
