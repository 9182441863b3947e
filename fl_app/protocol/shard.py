"""The clients that one node hosts, which is all that a query can see, and what they remember.

A round's writes are versions, not replacements. A failed sum is asked for again, and a resumed run
goes back to its checkpoint, so a version counts only once the server has gone on from its round.
"""

import sqlite3
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fl_app.data.splits import Split
from fl_app.privacy.protection import Protection, protection_of
from fl_app.protocol.messages import Plan, Refusal
from fl_app.tasks.encoders.encoder import Encoder, encoder_for
from fl_app.tasks.population import Population
from fl_app.tasks.rows import Examples

T = TypeVar("T")

CLIENTS_FOLDER = "clients"  # in a run's folder
FILE = "state.sqlite"
LOCK_SECONDS = 600  # simulated nodes share one file, and wait for each other's writes

_TABLES = """
PRAGMA synchronous = OFF;
PRAGMA journal_mode = TRUNCATE;
CREATE TABLE IF NOT EXISTS states (client INT, round INT, state BLOB, UNIQUE(client, round));
CREATE INDEX IF NOT EXISTS by_round ON states (round, client);
CREATE TABLE IF NOT EXISTS whole_rounds (round INTEGER PRIMARY KEY);
"""
_LATEST = "SELECT state FROM states WHERE client = ? AND round <= ? ORDER BY round DESC LIMIT 1"


@dataclass(frozen=True, eq=False)
class Shard:
    """A node keeps its shard between messages for as long as the plan stays the same."""

    name: str
    plan: Plan
    population: Population  # all the rows on this machine, which simulated nodes share
    clients: range
    folder: Path | None = None  # for what the clients keep from round to round; made on demand
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.plan.agreed:
            population = self.population.for_target(self.plan.agreed.target)
            object.__setattr__(self, "population", population)

    @cached_property
    def protection(self) -> Protection:
        """The run's protection, for the unit that this node's rows form."""
        return protection_of(self.plan.settings, self.population.dataset.roles)

    @cached_property
    def encoder(self) -> Encoder:
        """What turns rows into the input of the run's model."""
        return encoder_for(self.population.task, self.plan.settings.model)

    @cached_property
    def examples(self) -> Examples:
        """Every row of the population, encoded. `rows` says which of them are this node's."""
        return self.population.examples(self.plan.schema, self.encoder)

    @cached_property
    def trainers(self) -> np.ndarray:
        """The clients that can be sampled."""
        clients = np.arange(self.clients.start, self.clients.stop)
        sizes = np.diff(self.population.bounds[Split.TRAIN])
        return self.protection.trainers(clients, sizes[clients])

    def rows(self, split: Split) -> np.ndarray:
        """The consecutive numbers of this node's rows in a split."""
        return self.population.span(split, self.clients)

    def units(self, rows: np.ndarray) -> np.ndarray:
        """(N,) the number of each row's protected unit. Only those of one call compare."""
        return self.protection.units(self.population, rows)

    def cached(self, name: Hashable, make: Callable[[], T]) -> T:
        """A value that is made once. It may be lost between any two messages."""
        if name not in self._cache:
            self._cache[name] = make()
        return self._cache[name]


class ClientStore:
    """Bytes for each client, by its number in the federation."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    @classmethod
    @contextmanager
    def open(cls, folder: Path) -> Iterator["ClientStore"]:
        """The store in this folder, which is made if need be."""
        folder.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(folder / FILE, timeout=LOCK_SECONDS)) as database:
            database.executescript(_TABLES)
            yield cls(database)

    def begin(self, round: int, clients: range, kept: Collection[int]) -> None:
        """Forget what these clients wrote in an earlier attempt at this round, or after it.

        `kept` are the earlier rounds that the server may still come back to.
        """
        self.require(round - 1)
        rounds = ",".join(str(int(number)) for number in {*kept, round - 1})
        with self._database as database:
            database.execute(
                "DELETE FROM states INDEXED BY by_round "
                "WHERE round >= ? AND client BETWEEN ? AND ?",
                (round, clients.start, clients.stop - 1),
            )
            database.execute(f"DELETE FROM whole_rounds WHERE round NOT IN ({rounds})")
            database.execute("INSERT OR IGNORE INTO whole_rounds VALUES (?)", (round,))

    def require(self, round: int) -> None:
        """Refuse to go on from a round whose states are no longer all there."""
        found = self._database.execute("SELECT 1 FROM whole_rounds WHERE round = ?", (round,))
        if round and not found.fetchall():
            raise Refusal(
                f"The clients' state after round {round} is gone from the run's `clients` "
                "folder; start anew, perhaps with init=."
            )

    def load(self, clients: Iterable[int], round: int) -> list[bytes | None]:
        """Each client's state after this round; None if it had not trained by then."""
        with self._database as database:
            database.execute("BEGIN")  # one lock for all, not one for each client
            found = [database.execute(_LATEST, (client, round)).fetchall() for client in clients]
        return [rows[0][0] if rows else None for rows in found]

    def save(self, states: dict[int, bytes], round: int) -> None:
        """Add these clients' versions, and drop those of theirs that no kept round needs."""
        with self._database as database:
            database.executemany(
                "INSERT OR REPLACE INTO states VALUES (?, ?, ?)",
                ((client, round, state) for client, state in states.items()),
            )
            database.executemany(
                """DELETE FROM states WHERE client = :client AND round NOT IN (
                    SELECT max(states.round) FROM whole_rounds JOIN states
                    ON client = :client AND states.round <= whole_rounds.round
                    GROUP BY whole_rounds.round
                )""",
                ({"client": client} for client in states),
            )
