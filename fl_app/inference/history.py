"""The earlier rows that a model needs. Files, `live()` and the endpoint all come here."""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import pandas as pd

from fl_app.data.files import find_files
from fl_app.data.reading import read_chunks
from fl_app.data.repeats import digest
from fl_app.errors import UserError
from fl_app.inference.scorer import Batch, Scorer, Table
from fl_app.inference.totals import Totals

_ROWS_AT_ONCE = 50_000
_LAYOUT = 1  # of the database
_LOCK_SECONDS = 30  # that it waits for another process, which may be loading a file

# From a table, its name and the totals that it adds to, to the rows that are scored.
Read = Callable[[Table, str, Totals | None], Batch]


class History(ABC):
    """Reads rows in the light of earlier ones. Every table has gone through `Scorer.mapped`.

    A job must write `read` and `remember`. It may read a whole file faster in its own `reader`.
    Callers take turns, so it needs no lock.
    """

    reorders = False  # whether `brought_together` changes the order of a file's rows

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer

    @abstractmethod
    def read(self, frame: Table, where: str, totals: Totals | None = None) -> Batch:
        """The table's rows with their history. This remembers nothing."""

    @abstractmethod
    def remember(self, frame: Table, where: str) -> None:
        """Take in rows that have been scored."""

    def load(self, frame: Table, where: str) -> None:
        """Take in earlier rows, which were not scored and so have not been checked."""
        self.remember(frame, where)

    def load_file(self, file: Path) -> None:
        """`load` a file, a part at a time."""
        for frame in read_chunks(file, self.scorer.reading, _ROWS_AT_ONCE):
            self.load(self.scorer.mapped(frame, file.name), file.name)

    def label(self, frame: Table, where: str) -> None:
        """Take in late labels: rows that were remembered before, now with their label."""
        raise UserError("This model makes no use of later labels.")

    def reader(self, frames: Iterable[Table], earlier: Iterable[Table] | None, where: str) -> Read:
        """What reads the parts of one table, which are `frames`, one after another.

        `frames` and `earlier` may each be gone through several times.
        """
        for part in earlier or ():
            self.load(part, "history")

        def read(frame: Table, where: str, totals: Totals | None) -> Batch:
            batch = self.read(frame, where, totals)
            self.remember(frame, where)
            return batch

        return read

    def brought_together(
        self, frames: Iterator[pd.DataFrame], keep: Sequence[str], where: str
    ) -> Iterator[pd.DataFrame]:
        """A file's parts as they must be read. If it `reorders`, the index is a row's place."""
        return frames


class StoredHistory(History):
    """A history in SQLite, which outlasts a restart and a model once it is kept in a file."""

    tables: ClassVar[str]  # the statements that make its tables, if they do not exist

    @cached_property
    def database(self) -> sqlite3.Connection:
        """In memory, until `keep_in` names a file. `with database:` makes a transaction."""
        return self._connect(":memory:")

    def keep_in(self, file: Path) -> None:
        """Use this database, before any other call."""
        try:
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            file.touch(0o600)  # SQLite gives its side files the same mode
            self.database = self._connect(file)
        except (OSError, sqlite3.Error) as error:
            raise UserError(
                f"Cannot keep the history in {file} ({error}); name another file with memory=."
            ) from None

    def load_file(self, file: Path) -> None:
        """A file that has been loaded for a model with the same roles is passed over."""
        stats = [(str(part.resolve()), part.stat()) for part in find_files(str(file))]
        versions = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
        roles = self.scorer.roles.model_dump_json(exclude={"contracts"})
        stamp = digest((versions, roles))
        if self.database.execute("SELECT 1 FROM loaded WHERE stamp = ?", [stamp]).fetchone():
            return
        super().load_file(file)
        with self.database:
            self.database.execute("INSERT OR IGNORE INTO loaded VALUES (?)", [stamp])

    def _connect(self, file: Path | str) -> sqlite3.Connection:
        database = sqlite3.connect(
            file, _LOCK_SECONDS, isolation_level="IMMEDIATE", check_same_thread=False
        )
        (layout,) = database.execute("PRAGMA user_version").fetchone()
        if layout > _LAYOUT:
            raise sqlite3.DatabaseError("a later version has written it")
        # A commit then outlasts a killed process, and need not wait for the disk.
        database.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = NORMAL;
            PRAGMA secure_delete = ON;
            PRAGMA user_version = {_LAYOUT};
            CREATE TABLE IF NOT EXISTS loaded (stamp INTEGER PRIMARY KEY);
            {self.tables}
        """)
        return database


def history_for(scorer: Scorer, required: bool) -> History | None:
    """The model's empty history. One that is `required` is refused if the model has none."""
    history = scorer.history()
    if required and history is None:
        raise UserError("This model scores each row by itself, so leave out history.")
    return history
