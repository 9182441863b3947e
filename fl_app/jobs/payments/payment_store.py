"""Recent payments in SQLite, and the features that they give a new one.

A request has few payments, so this looks each one up by itself. windows.py computes the same
numbers for whole files.
"""

import math
import sqlite3
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np

from fl_app.config.data import Data
from fl_app.config.fields import seconds
from fl_app.jobs.payments.features import (
    HAS_GAP,
    IS_SHORT,
    LONGEST_SILENCE,
    counterparty_names,
    entity_names,
    reaches,
)
from fl_app.jobs.payments.windows import AMOUNT_UNIT, DAY, LARGEST_AMOUNT, DailyCounts, Payments

SPARE_DAYS = 7  # kept beyond the windows, for payments that come late or again
FROM_A_FILE = 0  # in place of the hash of a payment's cells, which a file may spell otherwise
_BLANK = -(2**63)  # in place of an amount

TABLES = """
    CREATE TABLE IF NOT EXISTS payments (
        entity INTEGER, time REAL, counterparty INTEGER, amount INTEGER,
        copy INTEGER,  -- numbers the payments that agree in these four
        cells INTEGER, faulty INTEGER, fraud INTEGER,
        labelled INTEGER DEFAULT 0,  -- whether its label came by itself, which then stands
        PRIMARY KEY (entity, time, counterparty, amount, copy)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS daily_counts (
        counterparty INTEGER, day INTEGER, payments INTEGER, frauds INTEGER,
        PRIMARY KEY (counterparty, day)
    ) WITHOUT ROWID;
    CREATE TRIGGER IF NOT EXISTS count_payment AFTER INSERT ON payments WHEN new.counterparty BEGIN
        INSERT INTO daily_counts
        SELECT new.counterparty, CAST(new.time / 86400 AS INTEGER), 1, new.fraud WHERE new.time >= 0
        ON CONFLICT DO UPDATE SET payments = payments + 1, frauds = frauds + new.fraud;
    END;
    CREATE TRIGGER IF NOT EXISTS count_label AFTER UPDATE OF fraud ON payments BEGIN
        UPDATE daily_counts SET frauds = frauds + new.fraud - old.fraud
        WHERE counterparty = new.counterparty AND day = CAST(new.time / 86400 AS INTEGER)
        AND new.time >= 0;
    END;
    -- The days on which the column of an entity or a counterparty had payments.
    CREATE TABLE IF NOT EXISTS calendar (name TEXT, day REAL, PRIMARY KEY (name, day));
    CREATE TABLE IF NOT EXISTS forgotten (before REAL PRIMARY KEY);
    -- The entities that had a payment without a time, and the latest day known when it came.
    CREATE TABLE IF NOT EXISTS undated (entity INTEGER PRIMARY KEY, day REAL);
    CREATE TABLE IF NOT EXISTS clients (client INTEGER PRIMARY KEY);
"""
_SAME = "entity = ? AND time = ? AND counterparty = ? AND amount = ?"
_INSERT = "INSERT INTO payments VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0) ON CONFLICT DO "


class Key(NamedTuple):
    """What a payment is looked up by. Identifiers are hashes with their client's added, or 0."""

    entity: int
    time: float
    counterparty: int
    amount: int  # in `AMOUNT_UNIT`s


class PaymentStore:
    """Reads and writes `TABLES` for a model's roles. The caller commits."""

    def __init__(self, database: sqlite3.Connection, roles: Data) -> None:
        self.roles = roles
        self._database = database
        self._run = database.execute
        self._reaches = reaches(roles)
        self._windows = list(map(seconds, roles.windows))
        self._counterparty_days = [int(seconds(w) // DAY) for w in roles.counterparty_windows]
        self._has_new_day = True
        self._reached: list[tuple[str, float]] = []  # the last first days that were found to exist
        self._delay = seconds(roles.label_delay)
        self._names = [*entity_names(roles), *counterparty_names(roles), HAS_GAP, IS_SHORT]

    def clients(self) -> np.ndarray:
        """Up to two of the clients that it has payments of, as uint64 hashes."""
        found = [client for (client,) in self._run("SELECT client FROM clients LIMIT 2")]
        return np.array(found, np.int64).view(np.uint64)

    def features(self, payments: Payments) -> dict[str, np.ndarray]:
        """The columns of `PaymentScorer.history_among`, from the stored payments alone."""
        keys = keys_of(payments)
        spending = self._spending(keys) if self.roles.entity else {}
        rows = []
        for key, amount in zip(keys, payments.amounts.tolist(), strict=True):
            own = None if math.isnan(key.time) else spending.get(key.entity)
            row = []
            if self.roles.entity:
                blanks = [math.nan] * (2 * len(self._windows) + 2)
                row += own.features(key.time, amount, self._windows) if own else blanks
            if self.roles.counterparty:
                row += self._counterparty_features(key)
            has_gap = own is not None and own.has_gap(key.time, self._windows[-1])
            rows.append([*row, has_gap, self._is_short(key.time)])
        columns = np.array(rows, np.float32).reshape(len(keys), len(self._names)).T
        return {name: values for name, values in zip(self._names, columns, strict=True) if name}

    def add(self, payments: Payments, faulty: np.ndarray, cells: Sequence[int]) -> None:
        """Take in scored payments, given their `row_hashes`. One that it has counts once."""
        keys = keys_of(payments)
        taken: set[tuple[Key, int]] = set()
        details = zip(keys, cells, faulty.tolist(), payments.frauds.tolist(), strict=True)
        for key, own_cells, is_faulty, fraud in details:
            if math.isnan(key.time):
                continue
            copy = 0
            if not self._run(_INSERT + "NOTHING", (*key, 0, own_cells, is_faulty, fraud)).rowcount:
                twins = self._twins(key)
                same = [n for n, held, _ in twins if held == own_cells]
                same += [n for n, held, _ in twins if held == FROM_A_FILE]
                copy = next((n for n in same if (key, n) not in taken), len(twins))
                update = "UPDATE SET cells = ?6, fraud = iif(labelled, fraud, max(fraud, ?8))"
                self._run(_INSERT + update, (*key, copy, own_cells, is_faulty, fraud))
            taken.add((key, copy))
        self._note(payments, keys)

    def load(self, payments: Payments, faulty: np.ndarray) -> None:
        """Take in the payments of a file. Those that it has count once, and keep a late label."""
        keys = keys_of(payments)
        copies: Counter[Key] = Counter()

        def rows() -> Iterator[tuple[float, ...]]:
            details = zip(keys, faulty.tolist(), payments.frauds.tolist(), strict=True)
            for key, is_faulty, fraud in details:
                if not math.isnan(key.time):
                    yield *key, copies[key], FROM_A_FILE, is_faulty, fraud
                    copies[key] += 1

        update = "UPDATE SET fraud = 1 WHERE excluded.fraud AND NOT labelled"
        self._database.executemany(_INSERT + update, sorted(rows()))
        self._note(payments, keys)

    def label(self, payments: Payments, faulty: np.ndarray, cells: Sequence[int]) -> None:
        """Set or correct the labels of payments with a time. One that it lacks is added."""
        keys = keys_of(payments)
        details = zip(keys, cells, faulty.tolist(), payments.frauds.tolist(), strict=True)
        for key, own_cells, is_faulty, fraud in details:
            twins = self._twins(key)
            if not twins:
                self._run(_INSERT + "NOTHING", (*key, 0, FROM_A_FILE, is_faulty, fraud))
            # Of payments that look alike, it is the one with the same cells, or else any.
            same = [twin for twin in twins if twin[1] == own_cells] or twins
            copy = next((n for n, _, held in same if held != fraud), same[0][0] if same else 0)
            update = f"UPDATE payments SET fraud = ?, labelled = 1 WHERE {_SAME} AND copy = ?"
            self._run(update, (fraud, *key, copy))
        self._note(payments, keys)

    def forget_old(self) -> None:
        """Keep as many of the latest days with payments as the windows need, and a few more.

        A wrong date thus takes the place of one spare day, and one in the future of none.
        """
        if not self._has_new_day:
            return
        self._has_new_day = False
        self._reached = []
        kept = math.ceil(max(self._reaches.values()) / DAY) + SPARE_DAYS
        latest = (
            "SELECT DISTINCT day FROM calendar WHERE day <= ? ORDER BY day DESC LIMIT 1 OFFSET ?"
        )
        first = self._run(latest, (time.time() // DAY, kept)).fetchone()
        if first and self._run("INSERT OR IGNORE INTO forgotten VALUES (?)", first).rowcount:
            self._run("DELETE FROM payments WHERE time < ?", [first[0] * DAY])
            self._run("DELETE FROM daily_counts WHERE day < ?", first)
            self._run("DELETE FROM undated WHERE coalesce(day, 0) < ?", first)

    def _twins(self, key: Key) -> list[tuple[int, int, int]]:
        return self._run(f"SELECT copy, cells, fraud FROM payments WHERE {_SAME}", key).fetchall()

    def _note(self, payments: Payments, keys: list[Key]) -> None:
        """Keep the payments' clients and days, and the entities of those without a time."""
        run_all = self._database.executemany
        clients = {(client,) for client in payments.owners.view(np.int64).tolist()}
        run_all("INSERT OR IGNORE INTO clients VALUES (?)", clients)
        days = {key.time // DAY for key in keys if not math.isnan(key.time)}
        entries = [(name, day) for name in self._reaches for day in days]
        added = run_all("INSERT OR IGNORE INTO calendar VALUES (?, ?)", entries).rowcount
        self._has_new_day |= added > 0
        for key in keys:
            if math.isnan(key.time):
                self._run("REPLACE INTO undated SELECT ?, max(day) FROM calendar", [key.entity])

    def _spending(self, keys: list[Key]) -> dict[int, "_Spending"]:
        """For each known entity, its payments that lie within a window of one of these."""
        times: dict[int, list[float]] = {}
        for key in keys:
            if key.entity and not math.isnan(key.time):
                times.setdefault(key.entity, []).append(key.time)
        query = (
            "SELECT time, amount, faulty FROM payments WHERE entity = ? AND time BETWEEN ? AND ?"
        )
        found = {}
        for entity, own in times.items():
            rows = self._run(query, (entity, min(own) - self._windows[-1], max(own))).fetchall()
            undated = self._run("SELECT 1 FROM undated WHERE entity = ?", [entity]).fetchone()
            found[entity] = _Spending(rows, has_undated=bool(undated))
        return found

    def _counterparty_features(self, key: Key) -> list[float]:
        if not key.counterparty or math.isnan(key.time):
            return [math.nan] * 3 * len(self._counterparty_days)
        end = min(math.floor((key.time - self._delay) / DAY), DailyCounts.DAYS)
        query = """SELECT day, payments, frauds FROM daily_counts
            WHERE counterparty = ? AND day >= ? AND day < ?"""
        span = float(end - self._counterparty_days[-1]), float(end)
        rows = self._run(query, (key.counterparty, *span)).fetchall()
        days, payments, frauds = zip(*rows, strict=True) if rows else ((), (), ())
        features: list[float] = []
        for window in self._counterparty_days:
            start = bisect_left(days, end - window)
            count, bad = sum(payments[start:]), sum(frauds[start:])
            features += [count, bad, bad / max(count, 1)]
        return features

    def _is_short(self, moment: float) -> bool:
        """As `features.is_short`. What has been forgotten is no history either."""
        if math.isnan(moment):
            return False
        firsts = [(name, (moment - reach) // DAY) for name, reach in self._reaches.items()]
        if firsts == self._reached:
            return False
        query = """SELECT 1 FROM calendar WHERE name = ?1 AND day BETWEEN ?2 - ?3 AND ?2
            AND NOT EXISTS (SELECT 1 FROM forgotten WHERE before > ?2) LIMIT 1"""
        if not all(self._run(query, (*first, LONGEST_SILENCE)).fetchone() for first in firsts):
            return True
        if not self._database.in_transaction:  # whose payments may be rolled back
            self._reached = firsts
        return False


class _Spending:
    """One entity's payments, oldest first, as running sums."""

    def __init__(self, rows: list[tuple[float, int, int]], has_undated: bool) -> None:
        self._times: tuple[float, ...]
        self._times, amounts, faulty = zip(*rows, strict=True) if rows else ((), (), ())
        self._spent = list(accumulate([0 if a == _BLANK else a for a in amounts], initial=0))
        self._priced = list(accumulate(map(_BLANK.__ne__, amounts), initial=0))
        self._faults = list(compress(self._times, faulty))
        self._has_undated = has_undated

    def features(self, moment: float, amount: float, windows: Sequence[float]) -> list[float]:
        """As `entity_features`, for one payment."""
        end = bisect_left(self._times, moment)
        features: list[float] = []
        for window in windows:
            start = bisect_left(self._times, moment - window)
            spent = (self._spent[end] - self._spent[start]) * AMOUNT_UNIT
            mean = spent / (self._priced[end] - self._priced[start] or math.nan)
            features += [end - start, mean]
        pause = moment - self._times[end - 1] if end > start else windows[-1]
        return [*features, _clipped(amount) / (mean or math.nan), pause / 3600]

    def has_gap(self, moment: float, window: float) -> bool:
        """Whether a payment that could not be read may lie within the window before."""
        return self._has_undated or any(0 < moment - fault <= window for fault in self._faults)


def keys_of(payments: Payments) -> list[Key]:
    """Each payment's key. Its time is NaN if it has none."""
    entities = payments.own(payments.entities).view(np.int64).tolist()
    counterparties = payments.own(payments.counterparties).view(np.int64).tolist()
    amounts = [
        _BLANK if math.isnan(amount) else round(_clipped(amount) / AMOUNT_UNIT)
        for amount in payments.amounts.tolist()
    ]
    return list(map(Key, entities, payments.times.tolist(), counterparties, amounts))


def _clipped(amount: float) -> float:
    return min(max(amount, -LARGEST_AMOUNT), LARGEST_AMOUNT)
