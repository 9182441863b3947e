"""A column as typed cells. Each cell's kind is its own, so sites never disagree on a type."""

from enum import IntEnum

import numpy as np
import pandas as pd

from fl_app.config.settings import Data
from fl_app.data.columns import column_key, find_column
from fl_app.data.labels import TRUTH
from fl_app.data.values import typed, typed_among_text
from fl_app.errors import UserError
from fl_app.randomness import hash_texts, mix


class Kind(IntEnum):
    BLANK = 0
    NUMBER = 1
    DATE = 2
    TEXT = 3


# The value is the number, the days since 1970, or a 32-bit hash of the text.
CELL = np.dtype([("kind", np.uint8), ("value", np.float64)])
_PLAIN_NUMBER = r"[-+]?((0|[1-9][0-9]{0,14})(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]{1,2})?"


def read_cells(
    frame: pd.DataFrame, wanted: list[str], data: Data, setting: str, where: str
) -> tuple[tuple[str, ...], dict[str, np.ndarray]]:
    """The wanted columns' names and their cells by `column_key`, in an order all sites share."""
    real = {column_key(name): name for name in frame.columns}
    found = {
        real.get(column_key(name)) or find_column(frame.columns, name, setting, where)
        for name in wanted
    }
    names = sorted(found, key=column_key)
    table = dict(typed(frame[names], data).items())  # a frame's own `pop` visits every column
    cells = {column_key(name): _cells(table.pop(name), data) for name in names}
    for key in cells.keys() & map(column_key, data.categories):
        _make_categories(cells[key])
    return tuple(names), cells


def hash_rows(columns: dict[str, np.ndarray], rows: int) -> np.ndarray:
    keys = np.zeros(rows, np.uint64)
    for cells in columns.values():
        # Single precision, so that a file saved again with fewer digits hashes alike.
        keys = mix(keys ^ codes(cells))
    return keys


def codes(cells: np.ndarray) -> np.ndarray:
    """34 bits a cell: its kind, then its hash or its float32 bits, arranged to sort by value."""
    kind, value = cells["kind"], cells["value"]
    bits = (value.clip(-3e38, 3e38) + 0.0).astype(np.float32).view(np.int32)
    ordered = (bits ^ ((bits >> 31) | np.int32(-(2**31)))).view(np.uint32)
    if (text := kind == Kind.TEXT).any():
        ordered[text] = value[text]
    return kind.astype(np.uint64) << np.uint64(32) | ordered


def values_of(number_codes: np.ndarray) -> np.ndarray:
    """The numbers that `codes` gave these codes."""
    ordered = number_codes.astype(np.uint32).view(np.int32)
    bits = ordered ^ (~(ordered >> 31) | np.int32(-(2**31)))
    return np.nan_to_num(bits.view(np.float32)).astype(np.float64)


def moments(column: pd.Series, data: Data, where: str) -> np.ndarray:
    """A column of numbers or dates as floats that sort as time does, with NaN for blanks."""
    values = typed(column.to_frame(), data).iloc[:, 0]
    if values.dtype.kind in "fM":
        return _as_numbers(values)
    # Counters such as 001 are kept as text elsewhere, in case they are ids.
    numbers = pd.to_numeric(values, errors="coerce")
    if len(unread := values[numbers.isna() & values.notna()]):
        raise UserError(
            f'Column "{column.name}" of {where} must hold only numbers or only dates to order '
            f'rows by, but has values such as "{unread.iloc[0][:40]}".'
        )
    return _as_numbers(numbers)


def _as_numbers(column: pd.Series) -> np.ndarray:
    if column.dtype.kind == "M":
        column = (column - pd.Timestamp(0).as_unit("s")) / pd.Timedelta(days=1)
    return column.to_numpy(np.float64, na_value=np.nan)


def _cells(column: pd.Series, data: Data) -> np.ndarray:
    if column.dtype.kind in "fM":
        return _filled(_as_numbers(column), Kind.DATE if column.dtype.kind == "M" else Kind.NUMBER)
    index, distinct = pd.factorize(column)
    distinct = pd.Series(distinct, dtype="str", name=column.name)
    words = distinct.str.normalize("NFKC").str.lower().str.strip()
    words = words.str.replace(r"\s+", " ", regex=True).str.removesuffix(".")
    words = words.replace({word: str(int(truth)) for word, truth in TRUTH.items()})
    is_number = words.str.fullmatch(_PLAIN_NUMBER).to_numpy(bool)
    cells = _filled(np.append(words.where(is_number).astype(float), np.nan), Kind.NUMBER)
    text = np.flatnonzero(~is_number & (words != "").to_numpy(bool))
    cells["kind"][text] = Kind.TEXT
    cells["value"][text] = hash_texts(words.iloc[text].tolist()) >> np.uint64(32)
    if len(found := typed_among_text(distinct, data)):
        cells[found.index] = _cells(found, data)
    return cells[index]


def _make_categories(cells: np.ndarray) -> None:
    numbers = cells["kind"] == Kind.NUMBER
    cells["kind"][numbers] = Kind.TEXT
    cells["value"][numbers] = mix((cells["value"][numbers] + 0.0).view(np.uint64)) >> np.uint64(32)


def _filled(values: np.ndarray, kind: Kind) -> np.ndarray:
    cells = np.empty(len(values), CELL)
    known = np.isfinite(values)
    cells["kind"] = known * np.uint8(kind)
    cells["value"] = np.where(known, values, 0)
    return cells
