"""History for a model that is told of each payment, and of each late label, as it comes."""

import threading
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np

from fl_app.config.data import Data
from fl_app.config.fields import seconds
from fl_app.jobs.payments.features import Columns, counterparty_columns, entity_columns
from fl_app.jobs.payments.windows import DAY, UNKNOWN, DailyCounts, Payments

MOST_ENTRIES = 1_000_000
LATENESS = DAY  # by which a payment may come after later ones and still get its whole history


class LiveHistory:
    """Keeps what the features need of recent payments. It may be called from several threads.

    It holds at most `limit` payments of entities, and as many days of counterparties. Beyond that
    it forgets whoever has been quiet for longest.
    """

    def __init__(self, roles: Data, limit: int = MOST_ENTRIES) -> None:
        self.roles = roles
        self._lock = threading.Lock()
        reach = seconds(roles.counterparty_windows[-1]) + seconds(roles.label_delay) + LATENESS
        entity_reach = seconds(roles.windows[-1]) + LATENESS
        if roles.counterparty:  # a payment must be known for as long as its label counts
            entity_reach = max(entity_reach, reach)
        self._entities = _Recent(3, entity_reach, limit)  # time, amount, fraud
        self._counterparties = _Recent(3, reach / DAY + 1, limit)  # day, payments, frauds

    def features(self, payments: Payments) -> dict[str, np.ndarray]:
        """The features of new payments, as `history_columns` gives them. Nothing changes."""
        with self._lock:
            columns = dict(self._entity_columns(payments)) if self.roles.entity else {}
            if self.roles.counterparty:
                columns.update(self._counterparty_columns(payments))
        return columns

    def remember(self, payments: Payments) -> None:
        """Take in payments, with the labels that they have so far."""
        with self._lock:
            self._remember(payments)

    def label(self, payments: Payments) -> None:
        """Take in late labels. A fraud that is known already does not count again."""
        frauds = payments.take(payments.frauds)
        described = zip(frauds.own(frauds.entities), frauds.times, frauds.amounts, strict=True)
        with self._lock:
            is_new = [self._mark_fraud(int(entity), *rest) for entity, *rest in described]
            self._count(frauds.take(np.array(is_new, bool)), 0)

    def _mark_fraud(self, entity: int, time: float, amount: float) -> bool:
        """Mark one such payment of the entity. False if it has some, and all were marked before."""
        times, amounts, frauds = self._entities.get(entity).T
        same_amount = np.isnan(amounts) if np.isnan(amount) else amounts == amount
        alike = np.flatnonzero((times == time) & same_amount)
        unmarked = alike[frauds[alike] == 0]
        frauds[unmarked[:1]] = 1
        return bool(len(unmarked) or not len(alike))

    def _entity_columns(self, payments: Payments) -> Columns:
        entities, kept = self._entities.gather(payments.own(payments.entities))
        blank = np.zeros(len(entities), np.uint64)
        no = blank.astype(bool)
        earlier = Payments(kept[:, 0], entities, kept[:, 1], blank, no, blank, no)
        for name, values in entity_columns(Payments.join([earlier, payments]), self.roles):
            yield name, values[len(earlier) :]

    def _counterparty_columns(self, payments: Payments) -> Columns:
        new = payments.own(payments.counterparties)
        counterparties, kept = self._counterparties.gather(new)
        entries = np.concatenate([kept, _daily_entries(payments, 1)])
        counts = DailyCounts.of(np.concatenate([counterparties, new]), *entries.T)
        return counterparty_columns(payments, self.roles, counts)

    def _remember(self, payments: Payments) -> None:
        entries = np.column_stack([payments.times, payments.amounts, payments.frauds])
        for entity, own in _grouped(payments.own(payments.entities), entries):
            self._entities.put(entity, np.concatenate([self._entities.get(entity), own]))
        self._count(payments, 1)

    def _count(self, payments: Payments, weight: int) -> None:
        entries = _daily_entries(payments, weight)
        for counterparty, own in _grouped(payments.own(payments.counterparties), entries):
            both = np.concatenate([self._counterparties.get(counterparty), own])
            days, day = np.unique(both[:, 0], return_inverse=True)
            sums = [np.bincount(day, both[:, 1]), np.bincount(day, both[:, 2])]
            self._counterparties.put(counterparty, np.column_stack([days, *sums]))


class _Recent:
    """For each key a (n, width) array of entries, whose first column is their time."""

    def __init__(self, width: int, reach: float, limit: int) -> None:
        self._none = np.empty((0, width))
        self._reach = reach
        self._limit = limit
        self._size = 0
        self._entries: OrderedDict[int, np.ndarray] = OrderedDict()

    def get(self, key: int) -> np.ndarray:
        return self._entries.get(key, self._none)

    def gather(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All entries of these keys: (M,) the key of each, and (M, width) the entries."""
        distinct = list(set(keys.tolist()))
        found = list(map(self.get, distinct))
        owners = np.repeat(np.array(distinct, np.uint64), list(map(len, found)))
        return owners, np.concatenate([self._none, *found])

    def put(self, key: int, entries: np.ndarray) -> None:
        # Counting back from the last but one keeps a single wrong date from erasing the rest.
        latest = np.sort(entries[:, 0])[-2:][0]
        entries = entries[entries[:, 0] >= latest - self._reach][-self._limit :]
        self._size += len(entries) - len(self._entries.pop(key, self._none))
        self._entries[key] = entries
        while self._size > self._limit:
            _, forgotten = self._entries.popitem(last=False)
            self._size -= len(forgotten)


def _daily_entries(payments: Payments, weight: int) -> np.ndarray:
    """(N, 3): each payment's day, what it adds to that day's payments, and to its frauds."""
    days = np.floor(payments.times / DAY)
    return np.column_stack([days, np.full(len(days), weight), payments.frauds])


def _grouped(keys: np.ndarray, entries: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each known key with those of its entries that have a time, the longest quiet key first."""
    usable = np.flatnonzero((keys != UNKNOWN) & ~np.isnan(entries[:, 0]))
    if not len(usable):
        return
    order = usable[np.lexsort((entries[usable, 0], keys[usable]))]
    ends = np.append(np.flatnonzero(np.diff(keys[order])) + 1, len(order))
    for group in np.argsort(entries[order[ends - 1], 0]).tolist():
        members = order[ends[group - 1] if group else 0 : ends[group]]
        yield int(keys[members[0]]), entries[members]
