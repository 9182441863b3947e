"""Shared risk: the counterparties' daily counts, summed over the federation.

A sum needs arrays of an agreed shape. So the federation first finds the hashes of the
counterparties that have had a fraud, a few bits at a time, and then counts only those by day.
"""

from dataclasses import dataclass

import numpy as np

from fl_app.config.data import Data
from fl_app.errors import UserError
from fl_app.jobs.payments.payment_timeline import all_payments
from fl_app.jobs.payments.risk_table import HASH_BITS, RiskTable, first_unsettled_day, short_hashes
from fl_app.jobs.payments.windows import DAY, UNKNOWN, DailyCounts, export_time
from fl_app.protocol.messages import Plan, Refusal
from fl_app.protocol.query import Arrays, Query, Shapes, Sum
from fl_app.protocol.shard import Shard
from fl_app.tasks.encoders.column_cells import places

_BITS_FOUND = (16, 20, 24, 28, HASH_BITS)  # after each exchange
_CELLS_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class CountDays(Query):
    """The payments of each day since 1970."""

    def shapes(self, plan: Plan) -> Shapes:
        return {"payments": (DailyCounts.DAYS,)}

    def compute(self, shard: Shard) -> Arrays:
        _, days, payments, _ = _entries(shard)
        return {"payments": np.bincount(days, payments, DailyCounts.DAYS)}


@dataclass(frozen=True, eq=False)
class CountPrefixes(Query):
    """The frauds before day `until`, by the bits that follow each known start of a hash."""

    prefixes: np.ndarray  # ascending, of `known` bits each
    known: int
    more: int
    until: int

    def shapes(self, plan: Plan) -> Shapes:
        return {"frauds": (len(self.prefixes) << self.more,)}

    def compute(self, shard: Shard) -> Arrays:
        hashes, days, _, frauds = _entries(shard)
        longer = hashes >> (HASH_BITS - self.known - self.more)
        place = places(self.prefixes, longer >> self.more)
        cells = place << self.more | longer % 2**self.more
        counted = (place >= 0) & (days < self.until)
        size = len(self.prefixes) << self.more
        return {"frauds": np.bincount(cells[counted], frauds[counted], size)}


@dataclass(frozen=True, eq=False)
class CountByDay(Query):
    """The payments and frauds of some counterparties on some days."""

    hashes: np.ndarray  # ascending
    days: np.ndarray  # ascending

    def shapes(self, plan: Plan) -> Shapes:
        return dict.fromkeys(["payments", "frauds"], (len(self.hashes), len(self.days)))

    def compute(self, shard: Shard) -> Arrays:
        hashes, days, payments, frauds = _entries(shard)
        row, column = places(self.hashes, hashes), places(self.days, days)
        asked = (row >= 0) & (column >= 0)
        answer = {name: np.zeros(shape) for name, shape in self.shapes(shard.plan).items()}
        answer["payments"][row[asked], column[asked]] = payments[asked]
        answer["frauds"][row[asked], column[asked]] = frauds[asked]
        return answer


def gather_risk(ask: Sum, roles: Data) -> RiskTable:
    """The table of all days whose labels have arrived."""
    by_day = np.rint(ask(CountDays())["payments"])
    days = np.flatnonzero(by_day)
    if not len(days):
        raise UserError("share_risk: no payment has both a counterparty and a date.")
    until = first_unsettled_day(export_time(days * DAY, by_day[days]), roles)
    days = days[days < until]

    hashes, known = np.zeros(1, np.int64), 0
    for bits in _BITS_FOUND:
        more = bits - known
        if len(hashes):
            cells = np.flatnonzero(
                np.rint(ask(CountPrefixes(hashes, known, more, until))["frauds"])
            )
            hashes = hashes[cells >> more] << more | cells % 2**more
        known = bits

    entries = [np.zeros((4, 0), np.int64)]
    step = _CELLS_AT_ONCE // max(1, len(days))
    for start in range(0, len(hashes), step):
        asked = hashes[start : start + step]
        totals = ask(CountByDay(asked, days))
        payments, frauds = (
            np.rint(totals[name]).astype(np.int64) for name in ("payments", "frauds")
        )
        row, column = np.nonzero(payments)
        entries.append(
            np.stack([asked[row], days[column], payments[row, column], frauds[row, column]])
        )
    hashes, days, payments, frauds = np.concatenate(entries, axis=1)
    return RiskTable.of(
        DailyCounts.of(hashes.astype(np.uint64), days, payments, frauds), until, roles
    )


def _entries(shard: Shard) -> list[np.ndarray]:
    """(M,) int64 each: the short hash, day, payments and frauds of this node's daily counts."""
    if not shard.plan.settings.share_risk:  # which a site accepts only with its consent
        raise Refusal("the run asks for counterparties' counts without share_risk")

    def count() -> list[np.ndarray]:
        payments = all_payments(shard.population.timeline)
        assert payments
        hosted = (payments.owners >= shard.clients.start) & (payments.owners < shard.clients.stop)
        hashes = np.where(hosted, short_hashes(payments.counterparties), UNKNOWN)
        counts = DailyCounts.count(hashes, payments.times, payments.frauds)
        return [column.astype(np.int64) for column in counts.entries()]

    return shard.cached("daily counts", count)
