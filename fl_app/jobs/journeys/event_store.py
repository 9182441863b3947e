"""The events of recent cases in SQLite."""

import json
import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fl_app.data.values import text_of

FROM_A_FILE = 0  # in place of the hash of an event's cells, which a file may spell otherwise

TABLES = """
    CREATE TABLE IF NOT EXISTS events (
        number INTEGER PRIMARY KEY,  -- in the order of their arrival
        case_hash INTEGER, zeros INTEGER, client TEXT, key INTEGER, cells INTEGER, inputs TEXT
    );
    CREATE INDEX IF NOT EXISTS events_of_case ON events (case_hash);
"""


@dataclass
class Event:
    """What is kept of an event. It holds the id of its case and of its client only as hashes."""

    number: int | None  # None until it is stored
    case_hash: int  # of the id without leading zeros
    zeros: int  # how many of them the id has
    client: str | None
    key: int  # a hash of its activity, order and transition
    cells: int  # its `row_hashes`
    inputs: dict[str, Any]  # the cells that the model reads


class EventStore:
    """Reads and writes `TABLES`. The caller commits."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._run = database.execute

    def of_case(self, case_hash: int) -> list[Event]:
        """In the order of their arrival."""
        rows = self._run("SELECT * FROM events WHERE case_hash = ? ORDER BY number", [case_hash])
        return [Event(*row[:-1], json.loads(row[-1])) for row in rows]  # type: ignore[call-arg]

    def put(self, event: Event) -> int:
        """Add an event or replace it, and give its number."""
        *fields, inputs = vars(event).values()
        row = *fields, json.dumps(inputs, default=_plain)
        event.number = self._run("REPLACE INTO events VALUES (?, ?, ?, ?, ?, ?, ?)", row).lastrowid
        return event.number or 0

    def delete(self, events: Iterable[Event]) -> None:
        """Forget these stored events."""
        for event in events:
            self._run("DELETE FROM events WHERE number = ?", [event.number])

    def forget_silent(self, since: int) -> bool:
        """Forget the cases that have had no event after this number, and say if there were any."""
        silent = "SELECT case_hash FROM events GROUP BY case_hash HAVING max(number) <= ?"
        return self._run(f"DELETE FROM events WHERE case_hash IN ({silent})", [since]).rowcount > 0


def _plain(cell: Any) -> Any:
    """A number stays one, so that no decimal mark applies to it."""
    return cell.item() if isinstance(cell, np.integer | np.floating) else text_of(cell)
