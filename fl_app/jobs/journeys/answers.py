"""Each event's answer to the question asked. It is blank where nothing is to be learnt.

Within a case the blanks always come last, so an event that is kept has all its history.
"""

import numpy as np
import pandas as pd

from fl_app.data.labels import categorical
from fl_app.jobs.journeys.event_log import END, EventLog

NO_AND_YES = ("no", "yes")


def next_activities(events: EventLog, is_open: np.ndarray) -> pd.Categorical:
    """What follows each event. Nobody knows that yet for the last event of an open case."""
    names = [*events.activities.categories, END]
    following = np.empty(len(events), np.int32)
    following[:-1] = events.activities.codes[1:]
    following[events.lasts] = np.where(is_open, -1, len(names) - 1)
    return categorical(following, names)


def remaining_times(events: EventLog, is_open: np.ndarray) -> np.ndarray:
    """The days from each event to the last of its case; NaN in an open case."""
    ended = np.where(is_open, np.nan, events.clock[events.lasts])
    return ended[events.cases] - events.clock


def reaches(
    events: EventLog, is_open: np.ndarray, activity: str, ends: tuple[str, ...]
) -> pd.Categorical:
    """Whether each event's case goes on to the activity."""
    occurs = events.is_any([activity])
    reached = events.so_far(occurs)[events.lasts]
    outcomes = _until_revealed(events, is_open, reached, occurs | events.is_any(ends))
    return categorical(outcomes, NO_AND_YES)


def settled(events: EventLog, activity: str, ends: tuple[str, ...]) -> np.ndarray:
    """At each event: 1 if the activity has occurred, 0 if the case ended without it, else -1."""
    occurred = events.so_far(events.is_any([activity]))
    ended = events.so_far(events.is_any(ends))
    return np.select([occurred, ended], [1, 0], -1).astype(np.int8)


def case_labels(
    events: EventLog, is_open: np.ndarray, labels: pd.Categorical, ends: tuple[str, ...]
) -> pd.Categorical:
    """The last label that each event's case was given in a column of `labels` (N,)."""
    current = labels.codes[events.latest(labels.codes >= 0)]
    changes = (current != np.roll(current, 1)) & (events.steps > 0)
    # A label that is filled in or changed along the way is known from its last change on.
    last_change = events.latest(changes)[events.lasts]
    reveals = events.is_any(ends)
    reveals[last_change] |= changes[last_change]
    outcomes = _until_revealed(events, is_open, current[events.lasts], reveals)
    return pd.Categorical.from_codes(outcomes, labels.categories).remove_unused_categories()


def _until_revealed(
    events: EventLog, is_open: np.ndarray, outcomes: np.ndarray, reveals: np.ndarray
) -> np.ndarray:
    """Each case's outcome at its events before the first that reveals it, and -1 elsewhere."""
    reveals = reveals.copy()
    reveals[events.lasts[~is_open]] = True
    revealed = events.so_far(reveals)
    settled = revealed[events.lasts]

    # A system often writes several events in one instant, in no telling order. A date without a
    # time of day is no instant.
    first_revealing = np.flatnonzero(revealed & ~(np.roll(revealed, 1) & (events.steps > 0)))
    instants = np.full(len(settled), np.nan)
    instants[settled] = events.clock[first_revealing]
    revealed |= (events.clock == instants[events.cases]) & (events.clock % 1 != 0)
    return np.where(settled[events.cases] & ~revealed, outcomes[events.cases].astype(np.int32), -1)
