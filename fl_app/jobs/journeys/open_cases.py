"""Which cases were still running when the log was exported."""

import numpy as np
import pandas as pd

from fl_app.errors import UserError
from fl_app.jobs.journeys.event_log import EventLog

# Learning a false end does more harm than missing a true one, so a small chance is enough.
_OPEN_FROM = 0.05
_LAST_EVENTS = 0.999  # the quantile of the times that is the log's end, whatever a stray date says


def without_end(events: EventLog, ends: tuple[str, ...]) -> np.ndarray:
    """(cases,): whether a case has none of the end activities."""
    return ~events.so_far(events.is_any(ends))[events.lasts]


def export_day(events: EventLog, cutoff: str | None) -> float:
    """When the log was cut, in days since 1970: at `cutoff`, or else at its last events."""
    if cutoff is None:
        return float(np.quantile(events.clock, _LAST_EVENTS, method="higher"))
    moment = pd.to_datetime(cutoff, format="ISO8601", utc=True, errors="coerce")
    if pd.isna(moment):
        raise UserError(f"data.cutoff={cutoff} is no date; write it as 2024-12-31.")
    return (moment - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)


def recently_active(events: EventLog, exported: float, days: float) -> np.ndarray:
    """(cases,): whether a case has an event in the last `days` before the export."""
    return events.clock[events.lasts] > exported - days


def likely_to_go_on(events: EventLog, exported: float) -> np.ndarray:
    """(cases,): whether other cases went on after being as long silent at the same point.

    The point is the last two activities. Where few cases have been there, the estimate leans on
    that for the last activity alone, and that one on the whole log's.
    """
    lasts = events.lasts
    silences = events.waits.copy()
    silences[lasts] = np.maximum(exported - events.clock[lasts], 0)
    went_on = np.ones(len(events), bool)
    went_on[lasts] = False

    current = events.activities.codes.astype(np.int64)
    previous = np.where(events.steps > 0, np.roll(current, 1), -1)
    pairs, _ = pd.factorize(previous * len(events.activities.categories) + current)
    span = silences.max() + 1
    chance = np.zeros(len(lasts))
    for points in (np.zeros_like(current), current, pairs):
        # Sorted by these keys, a point's events stand together, the longest silence last.
        keys = points * span + silences
        limits = (points[lasts] + 1) * span - 0.5
        continued = _count_between(keys[went_on], keys[lasts], limits)
        stayed_silent = _count_between(keys[lasts], keys[lasts], limits)
        chance = (continued + chance) / (continued + stayed_silent + 1)
    return chance > _OPEN_FROM


def _count_between(values: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    return ordered.searchsorted(highs) - ordered.searchsorted(lows)
