"""A table's columns as typed cells, and the codes by which cells are counted."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.data.cells import CELL as CELL
from fl_app.data.cells import Kind as Kind
from fl_app.data.columns import column, column_key, find_column
from fl_app.data.contracts import contracts_of
from fl_app.data.conventions import current_evidence
from fl_app.data.labels import natural
from fl_app.data.typed import read_column
from fl_app.data.values import SECONDS_A_DAY, text_of, unix_units
from fl_app.randomness import mix
from fl_app.tasks.rows import Rows
from fl_app.threads import map_in_threads

FINE_BITS = 23  # of a cell's code, below those of its coarse bucket

_CELLS_AT_ONCE = 2**16
_EXACT_IN_FLOAT32 = 2**24
_LARGEST = np.float32(3e38)
_SIGN_BIT = np.int32(-(2**31))


def read_cells(
    frame: pd.DataFrame, wanted: list[str], data: Data, setting: str, where: str
) -> tuple[tuple[str, ...], dict[str, np.ndarray]]:
    """The wanted columns' names, with `x2` before `x10`, and their cells by `column_key`.

    The cells are in the keys' order as text, on which the stored hashes of rows depend.
    """
    real = {column_key(name): name for name in frame.columns}
    found = {
        real.get(column_key(name)) or find_column(frame.columns, name, setting, where)
        for name in wanted
    }
    names = sorted(found, key=column_key)
    contracts = contracts_of(data, map(column_key, names))
    cells = {
        contract.key: read_column(frame[name], contract)
        for name, contract in zip(names, contracts, strict=True)
    }
    return _in_natural_order(tuple(names)), cells


@lru_cache(maxsize=8)
def _in_natural_order(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted(names, key=lambda name: natural(column_key(name))))


def role_cells(frame: pd.DataFrame, data: Data, role: str, where: str) -> np.ndarray:
    """(N,) cells of the column that plays a role such as `amount`."""
    cells = column(frame, data, role, where)
    (contract,) = contracts_of(data, [column_key(cells.name)])
    return read_column(cells, contract)


def days_of(cells: np.ndarray) -> np.ndarray:
    """(N,) days since 1970; NaN for a cell that is no date or Unix time."""
    numbers = np.where(cells["kind"] == Kind.NUMBER, cells["value"], np.nan)
    unix_days = numbers / (unix_units(numbers) * SECONDS_A_DAY)
    return np.where(cells["kind"] == Kind.DATE, cells["value"], unix_days)


def moments(column: pd.Series, data: Data) -> np.ndarray:
    """A column of numbers or dates as (N,) floats that sort as time does.

    A blank is NaN. So is any other cell, of which the current `Evidence` is told.
    """
    (contract,) = contracts_of(data, [column_key(column.name)])
    cells = read_column(column, contract.but(kind=None) if contract.has_codes else contract)
    kinds = cells["kind"]
    if contract.needs_clock:
        return days_of(cells)
    usable = (kinds == Kind.DATE) if (kinds == Kind.DATE).any() else (kinds == Kind.NUMBER)
    unusable = ~usable & (kinds != Kind.BLANK)
    if unusable.any():
        example = text_of(list(column)[unusable.argmax()]) or ""
        current_evidence().unordered.setdefault(column.name, example)
    return np.where(usable, cells["value"], np.nan)


def stacked(columns: Sequence[np.ndarray]) -> np.ndarray:
    """(columns, N) cells. `np.stack` is slow for a few cells, as it compares the dtypes."""
    content = bytearray().join([column.tobytes() for column in columns])
    return np.frombuffer(content, CELL).reshape(len(columns), -1)


def blocks(columns: int, rows: int) -> list[slice]:
    """The columns in lots of a handy size: all at once for one row, one at a time for many."""
    size = max(1, _CELLS_AT_ONCE // max(1, rows))
    return [slice(first, first + size) for first in range(0, columns, size)]


def map_cells(function: Callable[[np.ndarray], np.ndarray], rows: Rows, key: str) -> np.ndarray:
    """`function(rows[key])`, for a function that treats each cell by itself."""
    cells, picked = rows.inputs[key], rows.picked
    # Picking cells takes longer than most functions do, and picking their results does not.
    if picked is None or 2 * len(picked) < len(cells):
        cells, picked = rows[key], None
    results = _in_pieces(lambda some: function(cells[some]), len(cells))
    return results if picked is None else results.take(picked)


def _in_pieces(function: Callable[[slice], np.ndarray], rows: int) -> np.ndarray:
    """The results for all rows, from pieces that stay in the processor's cache."""
    if rows <= _CELLS_AT_ONCE:
        return function(slice(rows))
    pieces = [slice(first, first + _CELLS_AT_ONCE) for first in range(0, rows, _CELLS_AT_ONCE)]
    return np.concatenate(map_in_threads(function, pieces, rows))


def hash_rows(columns: dict[str, np.ndarray], rows: int) -> np.ndarray:
    """(rows,) uint64. In single precision, so that a file saved with fewer digits hashes alike."""

    def hash_piece(some: slice) -> np.ndarray:
        return _hash_rows([cells[some] for cells in columns.values()], len(range(rows)[some]))

    return _in_pieces(hash_piece, rows)


def _hash_rows(columns: list[np.ndarray], rows: int) -> np.ndarray:
    keys = np.zeros(rows, np.uint64)
    whole_parts = np.zeros(rows)
    has_small_number = np.zeros(rows, bool)
    for cells in columns:
        keys = mix(keys ^ codes(cells))
        if has_small_number.all():
            continue
        is_number = cells["kind"] == Kind.NUMBER
        large = is_number & (abs(cells["value"]) > _EXACT_IN_FLOAT32)
        whole_parts[large] += np.floor(cells["value"][large])
        has_small_number |= is_number & ~large
    # Single precision alone would take rows that hold only large numbers for repeats.
    return keys ^ np.where(has_small_number, 0.0, whole_parts).view(np.uint64)


def codes(cells: np.ndarray) -> np.ndarray:
    """34 bits a cell: its kind, then its hash or its float32 bits, arranged to sort by value."""
    kind = cells["kind"].copy()  # NumPy is much faster on contiguous arrays
    value = cells["value"] + 0.0  # the sum turns -0.0 into 0.0
    with np.errstate(over="ignore"):
        single = value.astype(np.float32)
    bits = single.clip(-_LARGEST, _LARGEST).view(np.int32)
    bits ^= (bits >> 31) | _SIGN_BIT
    ordered = bits.view(np.uint32)
    np.copyto(ordered, value, casting="unsafe", where=kind == Kind.TEXT.value)
    found = kind.astype(np.uint64)
    found <<= np.uint64(32)
    found |= ordered
    return found


def values_of(number_codes: np.ndarray) -> np.ndarray:
    """The numbers that `codes` gave these codes."""
    ordered = number_codes.astype(np.uint32).view(np.int32)
    bits = ordered ^ (~(ordered >> 31) | _SIGN_BIT)
    return np.nan_to_num(bits.view(np.float32)).astype(np.float64)


def from_origin(cells: np.ndarray, origin: float | np.ndarray) -> np.ndarray:
    """A copy of the cells with `origin` taken off their numbers."""
    moved = cells.copy()
    moved["value"] -= origin * (cells["kind"] == Kind.NUMBER.value)
    return moved


def places(known: Sequence[int] | np.ndarray, values: np.ndarray) -> np.ndarray:
    """Where each value stands in the ascending sequence `known`, or -1."""
    known = np.asarray(known, values.dtype)
    if not len(known):
        return np.full(values.shape, -1)
    place = np.minimum(known.searchsorted(values), len(known) - 1)
    return np.where(known[place] == values, place, -1)
