"""The history features of payments, for training and for scoring alike.

A feature uses only payments of an earlier time, and only labels that have had time to arrive.
Sums are taken in integers, so that it does not depend on which other rows are at hand.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import pandas as pd

from fl_app.randomness import mix

DAY = 86_400.0
UNKNOWN = np.uint64(0)  # the hash of a blank entity or counterparty
AMOUNT_UNIT = 1e-4
LARGEST_AMOUNT = 1e12
# A time that lies so long after this share of the payments is taken for a mistake.
_STRAY_AFTER, _NEARLY_ALL = 30 * DAY, 0.999


@dataclass(frozen=True)
class Payments:
    """What history needs of each payment. Every array is (N,)."""

    times: np.ndarray  # seconds since 1970, or NaN
    entities: np.ndarray  # uint64 hashes
    amounts: np.ndarray  # float64, NaN where blank
    counterparties: np.ndarray  # uint64 hashes
    frauds: np.ndarray  # bool; false also where the label is blank
    owners: np.ndarray  # uint64 hashes of the clients, each of which sees only its own payments
    unreadable: np.ndarray  # bool; whether the amount is a word that the model does not know

    def __len__(self) -> int:
        return len(self.times)

    def own(self, identifiers: np.ndarray) -> np.ndarray:
        """`entities` or `counterparties`, told apart by the client that saw them."""
        return np.where(identifiers == UNKNOWN, UNKNOWN, identifiers + self.owners)

    def identities(self) -> np.ndarray:
        """(N,) uint64: a hash of the time, entity, counterparty and amount."""
        times, amounts = self.times.view(np.uint64), self.amounts.view(np.uint64)
        return mix(times, self.entities, self.counterparties, amounts)

    def uncounted(self, places: np.ndarray) -> Self:
        """The payments, with those at these places in nobody's history."""
        entities, counterparties = self.entities.copy(), self.counterparties.copy()
        entities[places] = counterparties[places] = UNKNOWN
        return replace(self, entities=entities, counterparties=counterparties)

    def take(self, index: np.ndarray | slice) -> Self:
        """The payments at these places."""
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The payments of all parts, in their order."""
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        return cls(*map(np.concatenate, columns))


def entity_features(
    entities: np.ndarray, times: np.ndarray, amounts: np.ndarray, windows: Sequence[float]
) -> Iterator[np.ndarray]:
    """Each entity's behaviour before each of its payments, as (N,) float32 columns.

    For each window, in seconds and ascending: the number of payments, then their mean amount.
    Last come the amount over the longest window's mean, and the hours since the last payment (at
    most that window). All are NaN where the entity or the time is unknown.
    """
    usable = np.flatnonzero((entities != UNKNOWN) & ~np.isnan(times))
    by_time = usable[np.argsort(times[usable], kind="stable")]
    clock = times[by_time]
    groups = pd.factorize(entities[by_time])[0]
    # Sorted by entity and then time, each window is a run of neighbouring rows.
    keys, by_entity = _sorted_with_places(groups)
    rows = by_time[by_entity]
    offsets = keys - by_entity

    def first_from(moments: np.ndarray) -> np.ndarray:
        """Where each payment's entity has its first payment at or after the given moment."""
        return keys.searchsorted(offsets + clock.searchsorted(moments)[by_entity])

    def in_given_order(values: np.ndarray) -> np.ndarray:
        column = np.full(len(times), np.nan, np.float32)
        column[rows] = values
        return column

    paid = amounts[rows].clip(-LARGEST_AMOUNT, LARGEST_AMOUNT)
    known = ~np.isnan(paid)
    spent = _running_sum(np.rint(np.where(known, paid, 0) / AMOUNT_UNIT))
    priced = _running_sum(known)
    end = first_from(clock)
    for window in windows:
        start = first_from(clock - window)
        mean = _ratio((spent[end] - spent[start]) * AMOUNT_UNIT, priced[end] - priced[start])
        yield in_given_order(end - start)
        yield in_given_order(mean)
    yield in_given_order(_ratio(paid, mean))
    pause = np.where(end > start, times[rows] - times[rows[end - 1]], windows[-1])
    yield in_given_order(pause / 3600)


@dataclass(frozen=True)
class DailyCounts:
    """Payments and frauds for each counterparty and day that has any, sorted by both."""

    counterparties: np.ndarray  # (K,) distinct hashes, ascending
    keys: np.ndarray  # (M,) place among the counterparties * DAYS + day
    payments: np.ndarray  # (M + 1,) running sums, from 0
    frauds: np.ndarray  # (M + 1,)

    DAYS = 2**16  # since 1970

    @classmethod
    def of(
        cls, counterparties: np.ndarray, days: np.ndarray, payments: np.ndarray, frauds: np.ndarray
    ) -> Self:
        """From (N,) entries in any order. Those of one counterparty and day are added up."""
        usable = (counterparties != UNKNOWN) & (days >= 0) & (days < cls.DAYS)
        places, distinct = pd.factorize(counterparties[usable], sort=True)
        numbered = places * cls.DAYS + days[usable].astype(np.int64)
        keys, entries = np.unique(numbered, return_inverse=True)
        sums = [np.bincount(entries, counts[usable], len(keys)) for counts in (payments, frauds)]
        return cls(distinct, keys, *map(_running_sum, sums))

    @classmethod
    def count(cls, counterparties: np.ndarray, times: np.ndarray, frauds: np.ndarray) -> Self:
        """From (N,) single payments."""
        return cls.of(counterparties, np.floor(times / DAY), np.ones(len(times)), frauds)

    def entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """(M,) each: the counterparty, day, payments and frauds, as `of` takes them."""
        places, days = np.divmod(self.keys, self.DAYS)
        return self.counterparties[places], days, np.diff(self.payments), np.diff(self.frauds)

    def features(
        self, counterparties: np.ndarray, ends: np.ndarray, windows: Sequence[float]
    ) -> Iterator[np.ndarray]:
        """For each window before day `ends`: payments, frauds and fraud rate, as (N,) float32.

        All are NaN where the counterparty or the day is unknown.
        """
        unknown = (counterparties == UNKNOWN) | np.isnan(ends)
        places = self.counterparties.searchsorted(counterparties)
        listed = np.append(self.counterparties, UNKNOWN)[places] == counterparties
        offsets = np.where(listed, places, -2) * self.DAYS  # below every key, so counts are 0
        ends = np.nan_to_num(ends).clip(0, self.DAYS).astype(np.int64)
        # Many payments share their counterparty and day, and sorted look-ups are faster.
        wanted, inverse = np.unique(offsets * 2 + ends, return_inverse=True)
        offsets, ends = np.divmod(wanted, 2 * self.DAYS)
        offsets *= self.DAYS
        end = self.keys.searchsorted(offsets + ends)
        for window in windows:
            start = self.keys.searchsorted(offsets + np.maximum(ends - int(window // DAY), 0))
            payments = self.payments[end] - self.payments[start]
            frauds = self.frauds[end] - self.frauds[start]
            for values in (payments, frauds, frauds / np.maximum(payments, 1)):
                column = values.astype(np.float32)[inverse]
                column[unknown] = np.nan
                yield column


def first_open_day(times: np.ndarray, delay: float) -> np.ndarray:
    """At each time, the first day (since 1970) of which some label may still be to come."""
    return np.floor((times - delay) / DAY)


def export_time(times: np.ndarray, payments: np.ndarray | None = None) -> float:
    """The latest of (N,) times, whatever a stray date says. `payments` (N,) weighs them."""
    known = ~np.isnan(times)
    if not known.any():
        return 0.0
    weights = None if payments is None else payments[known]
    usual = np.quantile(times[known], _NEARLY_ALL, weights=weights, method="inverted_cdf")
    return float(times[times <= usual + _STRAY_AFTER].max())


def _sorted_with_places(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ascending keys `number * (N + 1) + place`, and their places. It is faster than `argsort`."""
    keys = np.sort(numbers * (len(numbers) + 1) + np.arange(len(numbers)))
    return keys, keys % (len(numbers) + 1)


def _running_sum(values: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, dtype=np.int64, out=sums[1:])
    return sums


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below == 0, np.nan, below)
