"""A few rows without pandas, whose overhead is many times the cost of scoring one row."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from fl_app.data.columns import column_key
from fl_app.data.values import whole_characters
from fl_app.errors import UserError

MAX_DEPTH = 50
MAX_PREFIX = 1000  # characters
TOO_DEEP = (
    f"a value is nested deeper than the limit of {MAX_DEPTH} levels, or of {MAX_PREFIX:,} "
    "characters in the keys above it"
)


def same_keys(rows: Iterable[Mapping[Any, Any]]) -> Iterator[Mapping[Any, Any]]:
    """The rows with each key as it was first spelled, so that `Amount` fills `amount`."""
    first: dict[str, Any] = {}
    seen: set[Any] = set()  # the first spellings
    for row in rows:
        if seen.issuperset(row):
            yield row
            continue
        respelled = {first.setdefault(column_key(str(key)), key): row[key] for key in row}
        seen.update(respelled)
        yield respelled if len(respelled) == len(row) else row  # one that has both keeps both


def flattened(record: Mapping[str, Any], prefix: str = "", depth: int = 1) -> dict[str, Any]:
    """The record with the keys of nested ones as `a.b`."""
    if depth > MAX_DEPTH or len(prefix) > MAX_PREFIX:
        raise UserError(TOO_DEEP)
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.", depth + 1)
        elif isinstance(value, str):
            flat[f"{prefix}{key}"] = whole_characters(value)
        else:
            flat[f"{prefix}{key}"] = value
    return flat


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
