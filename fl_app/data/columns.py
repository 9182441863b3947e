"""Column names, however they are spelled."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

from fl_app.errors import UserError

if TYPE_CHECKING:  # pandas is slow to import
    import pandas as pd

    from fl_app.config.data import Data

# As pandas and R save them, once or repeatedly. They say where a row stood, and nothing about it.
ROW_NAMES = re.compile(r"Unnamed: 0(\.\d+| \(\d+\))?|\.\.\.1")


class NoColumn(UserError):
    """A table lacks a column that a setting names."""

    def __init__(self, setting: str, wanted: str, finding: str) -> None:
        super().__init__(f"{setting}: {finding}", f'{setting}: its file has no column "{wanted}"')
        self.setting = setting
        self.wanted = wanted
        self.finding = finding

    def __reduce__(self) -> tuple[type, tuple[str, str, str]]:
        """So that it can come back from a worker process."""
        return type(self), (self.setting, self.wanted, self.finding)


def column_key(name: str) -> str:
    """What two spellings of one column have in common."""
    return _short_key(name) if len(name) <= 100 else _short_key.__wrapped__(name)


@lru_cache(maxsize=2**15)
def _short_key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def column(frame: "pd.DataFrame", data: "Data", role: str, where: str) -> "pd.Series":
    """The column that plays a role such as `label`."""
    wanted = getattr(data, role)
    if wanted is None:
        some = ", ".join(f'"{name}"' for name in frame.columns[:12])
        raise UserError(f"Name the {role} column with data.{role}=; {where} has {some}.")
    return frame[find_column(frame.columns, wanted, f"data.{role}", where)]


def find_column(columns: Iterable[str], wanted: str, setting: str, where: str) -> str:
    """The real name of the column that `setting` asks for."""
    names = list(columns)
    if wanted in names:
        return wanted
    by_key = {column_key(name): name for name in reversed(names)}
    key = column_key(wanted)
    if key in by_key:
        return by_key[key]
    matches = difflib.get_close_matches(key, by_key, cutoff=0)
    nearest = ", ".join(f'"{by_key[match][:60]}"' for match in matches)
    hint = ""
    if key.isdigit():
        hint = " (a file without column names needs data.header=false)"
    elif f"{key}.0" in by_key or f"0.{key}" in by_key:
        hint = " (JSON needs an object for each row, as pandas writes with orient='records')"
    elif len(names) == 1 and key in column_key(names[0]):
        hint = " (it was read as one column; name the separator with data.delimiter)"
    finding = f'{where} has no column "{wanted}"; nearest are {nearest}{hint}'
    raise NoColumn(setting, wanted, finding)
