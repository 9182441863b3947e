"""The DuckDB instance that parses delimited text and dates."""

import os
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def cursor() -> "DuckDBPyConnection":
    return _database(os.getpid()).cursor()


@cache
def _database(process: int) -> "DuckDBPyConnection":
    """One for each process, since starting it takes longer than reading a small file."""
    import duckdb

    # One thread keeps row order cheap and leaves nothing running when the process forks.
    database = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    return database
