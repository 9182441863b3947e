"""A few rows without pandas, whose overhead is many times the cost of scoring one row."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self


class Cells(list[Any]):
    """One column of `Records`."""

    def __init__(self, name: str, cells: Iterable[Any]) -> None:
        super().__init__(cells)
        self.name = name


class Records:
    """The little of a DataFrame that reading needs: `columns`, `len`, `in` and `frame[name]`."""

    def __init__(self, columns: Mapping[str, Sequence[Any]], rows: int) -> None:
        self._columns = columns
        self._rows = rows
        self.columns = list(columns)

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, Any]]) -> Self:
        """From a dict for each row. A key that a row lacks is a blank."""
        names = dict.fromkeys(name for row in rows for name in row)
        return cls({name: [row.get(name) for row in rows] for name in names}, len(rows))

    def __len__(self) -> int:
        return self._rows

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __getitem__(self, name: str) -> Cells:
        return Cells(name, self._columns[name])
