"""Under DP, finding from noised counts where the splits start and where the data ends.

Exact quantiles would let one row move others. Nothing is known of the times beforehand, not even
their unit, so a histogram over all magnitudes finds their range, and finer ones close in on it.
"""

from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import numpy as np

from fl_app.config.fields import seconds
from fl_app.config.settings import FoundDates, Settings
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.privacy.accounting import Release
from fl_app.protocol.time_counts import Counted, CountTimes
from fl_app.server.federation import Federation
from fl_app.server.parties import SpentAttempt, Survey
from fl_app.tasks.periods import EPOCH
from fl_app.tasks.task import build

_SHARE = 0.15  # of epsilon, if these counts stood alone; beside training it adds 2% to the noise
_PASSES = 4
_MAGNITUDES = 2.0 ** np.arange(-24, 40, 0.25)  # of days
_YEARS = np.arange(30, 80) * 365.25  # from 2000 on, where most dates lie
_COARSE_EDGES = np.union1d([*-_MAGNITUDES[::4], *_MAGNITUDES], _YEARS)
_FEWEST_CELLS, _MOST_CELLS = 8, 64
# In deviations of the noise: what a cell should hold, what it must hold on average to count as
# inside the range, and by how much the whole range must stand out.
_FULL_CELL, _INSIDE, _CLEAR = 5, 1.5, 3
_MOST_ROWS = 0.75  # a range that holds a smaller share of the rows has lost some to the noise
_IDLE_QUANTILE = 0.9  # of the cases' longest waits
_DAYS_SINCE_1970 = 3650, 73_000  # only such times are shown as dates


class _Spread(NamedTuple):
    """How many rows lie before each of some days."""

    days: np.ndarray
    rows: np.ndarray

    def before(self, day: float) -> float:
        return float(np.interp(day, self.days, self.rows))

    def day_of(self, rows: float) -> float:
        return float(np.interp(rows, self.rows, self.days))


class _Drowned(Exception):
    """No range of times stands out from the noise."""


def agree_dates(federation: Federation) -> list[Release]:
    """Put into the plan the dates that a private run needs and lacks. Returns what that cost."""
    settings = federation.plan.settings
    roles = [hello.roles for hello in federation.nodes.hellos.values()]
    delay = max(seconds(own.label_delay) for own in roles) / seconds("1d")
    has_time = all(own.time for own in roles)
    needs_starts = has_time and not (settings.split.is_declared or any(own.split for own in roles))
    needs_end = has_time and delay > 0 and not settings.data.cutoff
    of_log = build(settings.task).needs_found if all(own.order for own in roles) else ()
    wanted: dict[Counted, bool] = {
        "times": needs_starts or needs_end or settings.share_risk,
        "events": "end" in of_log and not settings.data.cutoff,
        "waits": "idle_days" in of_log,
    }
    passes = {name: 1 if name == "waits" else _PASSES for name in wanted if wanted[name]}
    if federation.protection.exact or not passes:
        return []

    survey = Survey(federation, _SHARE, sum(passes.values()))
    spreads: dict[Counted, _Spread] = {}
    for name, count in passes.items():
        with suppress(_Drowned, SpentAttempt):
            spreads[name] = _spread(survey, name, count)

    found = FoundDates()
    if "waits" in spreads:
        waits = spreads["waits"]
        found = found.but(idle_days=max(waits.day_of(_IDLE_QUANTILE * waits.rows[-1]), 1e-6))
    if "events" in spreads:  # rather too early, since a false end harms more than a missed one
        days = spreads["events"].days
        found = found.but(end=float(days[-1] - (days[1] - days[0]) / 2))
    elif "times" in spreads:
        days = spreads["times"].days
        found = found.but(first=float(days[0]), end=float(days[-1]))
    if needs_starts and "times" in spreads:
        end = found.end if needs_end else None  # rows after a cutoff's delay were not counted
        found = found.but(starts=_starts(spreads["times"], settings, delay, end))
        log.info("From noised counts, validation starts at %s and the test at %s.", *_shown(found))
    elif wanted["times"] and "times" not in spreads:
        _do_without_times(needs_end)
    settings = settings.but(split=settings.split.but(found=found))
    federation.announce(federation.plan.but(settings=settings, noise=None))
    return survey.spent


def _spread(survey: Survey, counted: Counted, passes: int) -> _Spread:
    """From so many histograms, each over the range that the one before has shown."""
    edges, counts = _clear_stretch(survey, counted, _COARSE_EDGES)
    for number in range(passes - 1):
        full_cells = int(counts.sum() / (_FULL_CELL * survey.deviation()))
        # The first range spans years, of which the rows mostly fill only a part.
        cells = min(max(full_cells, _FEWEST_CELLS), _MOST_CELLS) if number else _MOST_CELLS
        with suppress(_Drowned):
            finer = _clear_stretch(survey, counted, np.linspace(edges[0], edges[-1], cells + 1))
            if finer[1].sum() > _MOST_ROWS * counts.sum():
                edges, counts = finer
    if passes > 1 and len(counts) > 2:  # the data may end anywhere in the last cell
        filled = min(1.0, counts[-1] / np.median(counts[:-1]))
        edges[-1] = edges[-2] + filled * (edges[-1] - edges[-2])
    return _Spread(edges, np.append(0, np.cumsum(counts)))


def _clear_stretch(
    survey: Survey, counted: Counted, edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The edges and the positive counts of the stretch that stands out most from the noise."""
    counts = survey.count(CountTimes(counted, edges))
    gains = np.append(0, np.cumsum(counts / survey.deviation() - _INSIDE))
    leads = gains - np.minimum.accumulate(gains)
    stop = int(leads.argmax())
    if leads[stop] < _CLEAR:
        raise _Drowned
    start = int(gains[:stop].argmin())
    return edges[start : stop + 1].copy(), counts[start:stop].clip(min=1e-6)


def _starts(
    spread: _Spread, settings: Settings, delay: float, end: float | None
) -> tuple[float, float]:
    """Shares are of the rows whose labels have arrived. A split ends `delay` before the next."""
    rows = spread.before(np.inf if end is None else end - delay)
    test_from = spread.day_of(rows * (1 - settings.split.test))
    validation_rows = rows * settings.split.validation
    validation_from = spread.day_of(spread.before(test_from - delay) - validation_rows)
    if not spread.before(validation_from - delay):
        raise UserError(
            "data.label_delay leaves no training rows: the data must span more than three times "
            "as long."
        )
    return validation_from, test_from


def _do_without_times(needs_end: bool) -> None:
    if needs_end:
        raise UserError(
            "The noise hides when the data ends, which data.label_delay needs; give data.cutoff."
        )
    log.warning(
        "The noise hides the rows' times, so the split is at random; for one by time, give "
        "split.validation_from and split.test_from."
    )


def _shown(found: FoundDates) -> list[str]:
    first, last = _DAYS_SINCE_1970
    if first < found.starts[-1] < last:
        return [str(EPOCH + timedelta(days=day)) for day in found.starts]
    return [f"{day * seconds('1d'):.6g}" for day in found.starts]
