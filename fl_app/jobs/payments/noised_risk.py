"""Shared risk under DP: noised counts of frauds and other payments, by counterparty and period.

Which counterparties exist is secret too. So they are hashed into buckets, and every bucket gets
noise, whether or not it is empty.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fl_app.config.data import Data
from fl_app.config.fields import seconds
from fl_app.data.labels import class_indices
from fl_app.errors import UserError
from fl_app.jobs.payments.payment_timeline import PaymentTimeline
from fl_app.jobs.payments.risk_table import RiskTable, short_hashes
from fl_app.jobs.payments.windows import DAY, UNKNOWN, DailyCounts
from fl_app.log import log
from fl_app.protocol.query import Arrays, PeriodCounts
from fl_app.protocol.shard import Shard
from fl_app.server.parties import Parties, SpentAttempt
from fl_app.tasks.periods import cutoff_day, end_of, today

_BITS = 16
_PERIOD = 2  # days; a week blurs when a risk begins and ends, and a day doubles the noise
_MOST_PERIODS = 183  # a year, for the sake of traffic
_PERIODS_AT_ONCE = 8
_ATTEMPTS = 3
_EMPTY = 0.25  # of the usual payments, below which a period lies beyond the files' end


@dataclass(frozen=True, eq=False)
class CountRisk(PeriodCounts):
    """For each period and bucket, the genuine payments and the frauds."""

    days = _PERIOD
    cells = 2 << _BITS

    def subject(self, shard: Shard) -> str:
        roles = shard.population.dataset.roles
        return f"{roles.label} in {shard.plan.schema.classes} by {roles.counterparty}"

    def compute(self, shard: Shard) -> Arrays:
        timeline, labels = shard.population.timeline, shard.population.dataset.rows.labels
        assert isinstance(timeline, PaymentTimeline)
        payments, frauds = timeline.payments, np.zeros(len(timeline.payments), bool)
        frauds[timeline.labelled] = class_indices(labels, shard.plan.schema.classes) == 1
        period = np.floor(payments.times / (DAY * self.days)) - self.first
        hosted = (payments.owners >= shard.clients.start) & (payments.owners < shard.clients.stop)
        counted = hosted & (payments.counterparties != UNKNOWN)
        counted &= (period >= 0) & (period < self.periods)
        buckets = short_hashes(payments.counterparties[counted], _BITS).astype(np.int64)
        cells = period[counted].astype(np.int64) * self.cells + 2 * buckets
        counts = np.bincount(cells + frauds[counted], minlength=self.periods * self.cells)
        return {"counts": counts.reshape(self.periods, self.cells)}


def gather_noised_risk(parties: Parties, roles: Data) -> RiskTable | None:
    """The table of a new run, over the days that its noised counts of times have shown, if any."""
    settings = parties.plan.settings
    found = settings.split.found
    if not (found and found.first is not None and found.end is not None):
        log.warning("No risk is shared: the noise hides when the payments were made.")
        return None
    cutoff = settings.data.cutoff
    stop = _settled(end_of(cutoff_day(cutoff)) if cutoff else found.end, roles)
    stop = min(stop, int(found.end // _PERIOD) + _PERIODS_AT_ONCE)
    first = max(int(found.first // _PERIOD), stop - _MOST_PERIODS, 0)
    if stop <= first:
        raise UserError("share_risk needs dates in data.time, and days whose labels have arrived.")
    entries = [_entries(*period) for period in _totals(parties, first, stop, _PERIODS_AT_ONCE)]
    return _table(entries, first * _PERIOD, stop * _PERIOD, roles, settings.dp.epsilon)


def extend_noised_risk(parties: Parties, roles: Data, held: RiskTable) -> RiskTable:
    """The table with the periods that have settled since.

    Each period is told once, so without a cutoff this goes no further than the files seem to.
    """
    cutoff = parties.plan.settings.data.cutoff
    stop = _settled(end_of(cutoff_day(cutoff) if cutoff else today()), roles)
    old = np.stack([column.astype(np.int64) for column in held.counts.entries()])
    usual = old[2].sum() * _PERIOD / (held.until - (held.since or 0))
    entries, until = [old], held.until
    at_once = _PERIODS_AT_ONCE if cutoff else 1
    for period, counts in _totals(parties, held.until // _PERIOD, stop, at_once):
        entries.append(_entries(period, counts))
        until = (period + 1) * _PERIOD
        # The stored counts are cut off at 0, and so hold this much from noise alone.
        from_noise = -counts.clip(max=0).sum()
        if not cutoff and counts.sum() < _EMPTY * (usual - from_noise):
            log.warning(
                "The sites' files seem to end before %s, and those two days now stay empty. "
                "Refresh only after an export, or give its last day as data.cutoff.",
                np.datetime64(period * _PERIOD, "D"),
            )
            break
    since = max(held.since or 0, until - _MOST_PERIODS * _PERIOD)
    return _table(entries, since, until, roles, held.epsilon)


def _settled(end: float, roles: Data) -> int:
    """The first period of which some label may still be to come, in data that ends on this day."""
    return int((end - seconds(roles.label_delay) / DAY) // _PERIOD)


def _totals(
    parties: Parties, first: int, stop: int, at_once: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Each period with its (buckets, 2) noised totals."""
    for start in range(first, stop, at_once):
        query = CountRisk(start, min(at_once, stop - start))
        counts = np.rint(_ask(parties, query)).astype(np.int64)
        yield from zip(query.numbers, counts.reshape(query.periods, -1, 2), strict=True)


def _ask(parties: Parties, query: CountRisk) -> np.ndarray:
    """The sites keep their answers, so asking again costs nothing."""
    for _ in range(_ATTEMPTS):
        with suppress(SpentAttempt):
            return parties.total(query)["counts"]
    raise UserError("The sites keep failing to sum their shared risk.")


def _entries(period: int, counts: np.ndarray) -> np.ndarray:
    """(4, M) as `DailyCounts.of` takes them. A period counts to its last day, when it is whole."""
    counts = counts.clip(min=0)
    buckets = np.flatnonzero(counts.any(axis=1))
    days = np.full(len(buckets), (period + 1) * _PERIOD - 1)
    return np.stack([buckets, days, counts[buckets].sum(axis=1), counts[buckets, 1]])


def _table(
    entries: list[np.ndarray], since: int, until: int, roles: Data, epsilon: float | None
) -> RiskTable:
    joined = np.concatenate(entries, axis=1)
    buckets, days, payments, frauds = joined[:, joined[1] >= since]
    counts = DailyCounts.of(buckets.astype(np.uint64), days, payments, frauds)
    return RiskTable.of(counts, until, roles).but(bits=_BITS, since=since, epsilon=epsilon)
