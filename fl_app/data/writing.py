"""Tables as CSV that is safe to open in a spreadsheet."""

import io
from pathlib import Path
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fl_app.data.values import arrow_texts
from fl_app.folder import write_atomically

_LONG = 1e10
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^[+-]?[\d.,]*([eE][+-]?\d+)?$"


def write_csv(frame: pd.DataFrame, file: BinaryIO, header: bool = True) -> None:
    """UTF-8, without the index. Text that would run as a formula gets an apostrophe before it."""
    names = _inert(pa.array(map(str, frame.columns), pa.string())).to_pylist()
    columns = [_cells(column) for _, column in frame.items()]
    options = pyarrow.csv.WriteOptions(include_header=header)
    pyarrow.csv.write_csv(pa.Table.from_arrays(columns, names), file, options)


def write_table(path: Path, frame: pd.DataFrame) -> None:
    """As `write_csv`, to a file that appears whole or not at all."""
    content = io.BytesIO()
    write_csv(frame, content)
    write_atomically(path, content.getvalue())


def _cells(column: pd.Series) -> pa.Array:
    """A spreadsheet's ids are floats, of which Arrow would write long ones as 1.2e+10."""
    has_long_numbers = column.dtype == "float64" and (column.abs() >= _LONG).any()
    if column.dtype.kind == "O" or has_long_numbers:
        return _inert(arrow_texts(column).cast(pa.string()))
    return pa.array(column)


def _inert(cells: pa.Array) -> pa.Array:
    formula = pc.match_substring_regex(cells, _FORMULA)
    risky = pc.and_not(formula, pc.match_substring_regex(cells, _NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", cells, ""), cells)
