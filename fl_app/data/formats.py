"""Each file format as a stream of frames with the same columns."""

import json
import math
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import date
from io import StringIO
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

from fl_app.config.data import Reading
from fl_app.data import grids
from fl_app.data.delimited import encoding_of, read_blocks, read_delimited
from fl_app.data.records import flattened, same_keys
from fl_app.data.xes import read_xes
from fl_app.errors import UserError
from fl_app.log import log

MAX_CELLS = 2_000_000_000
_CELLS_AT_ONCE = 2**22
_COMMON_KEY_SHARE = 0.1  # of the rows
_WORKBOOK_STARTS = b"PK", b"\xd0\xcf"  # of a zip archive, and of the older container
_MERGED_ROWS = re.compile(rb'number-rows-spanned="(?!1")')

Frames = Iterator[pd.DataFrame]


def read_excel(path: Path, reading: Reading) -> Frames:
    """The sheet that `data.sheet` names, or else the one visible sheet that holds a table."""
    merges = path.suffix.lower() != ".ods"  # calamine does not read those of this format
    if not merges and _MERGED_ROWS.search(zipfile.Path(path, "content.xml").read_bytes()):
        raise UserError("its merged rows would be read as blanks; save it as .xlsx")
    with path.open("rb") as file:
        if not file.read(4).startswith(_WORKBOOK_STARTS):  # many programs call their text .xls
            raise UserError("it is no workbook; open it and save it as .xlsx, or rename it .csv")
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
        names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        if reading.sheet:
            names = [name for name in book.sheet_names if name.lower() == reading.sheet.lower()]
        sheets = [book.get_sheet_by_name(name, load_merged_cells=merges) for name in names]
        filled = [sheet for sheet in sheets if sheet.height] or sheets[:1]
        tables = [sheet for sheet in filled if min(sheet.height, sheet.width) > 1] or filled
        if len(tables) != 1:
            choices = ", ".join(book.sheet_names)
            raise UserError(f"data.sheet must name one of its sheets: {choices}")
    for names, batch in grids.table(_sheet_rows(tables[0], merges), reading, path.name):
        cells = np.array(list(map(_sheet_cell, batch)), object)
        yield pd.DataFrame(cells.reshape(-1, len(names)), columns=names, dtype=object)


def _sheet_rows(sheet: Any, merges: bool) -> list[grids.Row]:
    """The rows from the sheet's first on. A merged cell's value stands in each of its rows."""
    rows = list(sheet.iter_rows(preserve_errors=True)) if sheet.height else []
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if merges and rows else ():
        column = left - sheet.start[1]
        if 0 <= column < sheet.width:
            for row in rows[top : bottom + 1]:
                row[column] = rows[top][column]
    return rows


def _sheet_cell(cell: object) -> object:
    if isinstance(cell, date):
        return pd.Timestamp(cell)
    if isinstance(cell, CellError):
        return cell.value  # such as #DIV/0!
    return None if cell == "" else cell


def read_json(path: Path, reading: Reading) -> Frames:
    """An object on each line, or one array of objects."""
    encoding = encoding_of(path, reading)
    # A first pass finds the keys that only some records have.
    held = Counter(chain.from_iterable(same_keys(_records(read_blocks(path, encoding)))))
    names = list(held)
    if reading.common_keys_only:
        least = _COMMON_KEY_SHARE * max(held.values(), default=0)
        names = [name for name in names if held[name] >= least]
        if len(names) < len(held):
            log.warning(
                "%s keys that few rows have are left out, as a key may itself be a secret; list "
                "in data.columns all that may be used.",
                len(held) - len(names),
            )
    grids.check_width(len(names))
    records = same_keys(_records(read_blocks(path, encoding, warn=True)))
    while names and (batch := list(islice(records, grids.batch_rows(len(names))))):
        yield pd.DataFrame(batch, columns=names, dtype=object)


def _records(blocks: Iterator[str]) -> Iterator[dict[str, Any]]:
    lines = chain.from_iterable(map(StringIO, blocks))
    for number, line in enumerate(lines, 1):
        try:
            if number == 1 and line.lstrip().startswith("["):
                yield from map(flattened, json.loads("".join([line, *lines])))
            elif line.strip():
                yield flattened(json.loads(line))
        except (ValueError, AttributeError):
            raise UserError(
                f"line {number} is not one JSON object; save an object a line, or one array of them"
            ) from None


def read_parquet(path: Path, reading: Reading) -> Frames:
    """Spark's INT96 times are read in microseconds, since nanoseconds end in the year 2262."""
    from pyarrow.parquet import ParquetFile

    with path.open("rb") as file:
        table = ParquetFile(file, coerce_int96_timestamp_unit="us")
        # Repeated values pack into almost nothing, so the file's size says little.
        columns = max(1, table.metadata.num_columns)
        cells = table.metadata.num_rows * columns
        if cells > MAX_CELLS:
            raise UserError(f"it has {cells:,} cells, and the limit is {MAX_CELLS:,}")
        yield from map(_from_arrow, table.iter_batches(_CELLS_AT_ONCE // columns + 1))


def read_feather(path: Path, reading: Reading) -> Frames:
    """Feather version 2, which is Arrow's file format."""
    with path.open("rb") as file:
        reader = pa.ipc.open_file(file)
        for number in range(reader.num_record_batches):
            yield _from_arrow(reader.get_batch(number))


def _from_arrow(batch: pa.RecordBatch) -> pd.DataFrame:
    table = pa.table(batch)
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    table = table.drop_columns([n for n in table.column_names if n.startswith("__index_level_")])
    # Integers with gaps would otherwise become floats, which rounds long ids.
    return table.to_pandas(ignore_metadata=True, integer_object_nulls=True, date_as_object=False)


def read_stata(path: Path, reading: Reading) -> Frames:
    """Value labels are used. A column with only some, as for a missing 99, keeps its numbers."""
    frame = pd.read_stata(path)
    labelled = frame.select_dtypes("category")
    partly = [name for name in labelled if frame[name].cat.categories.dtype != "str"]
    yield frame.astype(dict.fromkeys(partly, object))


def read_sas(path: Path, reading: Reading) -> Frames:
    """A SAS data set."""
    frame = pd.read_sas(path, format="sas7bdat", encoding=reading.encoding or "infer")
    if not all(name.strip("\0 ") for name in frame):  # pandas garbles those that ReadStat writes
        raise UserError("its columns cannot be made out; save it as CSV or Parquet")
    yield frame


def read_xport(path: Path, reading: Reading) -> Frames:
    """A SAS transport file."""
    encoding = reading.encoding or "latin-1"
    with pd.read_sas(path, format="xport", encoding=encoding, iterator=True) as reader:
        # pandas takes empty texts in the last rows for the file's padding, and would lose rows.
        size = len(path.read_bytes().rstrip(b" ")) - reader.record_start
        reader.nobs = math.ceil(size / reader.record_length)
        yield reader.read().replace(16.0**-65, 0.0)  # what pandas makes of a zero


FORMATS: dict[str, Callable[[Path, Reading], Frames]] = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], read_delimited),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], read_excel),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
    **dict.fromkeys([".feather", ".arrow"], read_feather),
    ".sas7bdat": read_sas,
    ".xpt": read_xport,
    ".dta": read_stata,
    ".xes": read_xes,
}
# Formats that are not read, with their extensions.
OTHER_FORMATS = {
    "ARFF": ".arff",
    "SPSS": ".sav .zsav .por",
    "R data": ".rds .rda .rdata",
    "MATLAB": ".mat",
    "NumPy": ".npy .npz",
    "Python pickle": ".pkl .pickle .joblib",
    "HDF5": ".h5 .hdf .hdf5",
    "Avro": ".avro",
    "ORC": ".orc",
    "LIBSVM": ".libsvm .svm",
    "database": ".db .sqlite .sqlite3 .duckdb .mdb .accdb .dbf",
    "SQL": ".sql",
    "XML": ".xml",
    "MXML": ".mxml",
    "OCEL": ".jsonocel .xmlocel",
    "HTML": ".html .htm",
    "YAML": ".yaml .yml",
    "PDF": ".pdf",
    "Word": ".doc .docx .odt .rtf",
    "Apple Numbers": ".numbers",
    "mail": ".eml .msg .mbox .pst",
    "tar, 7z or RAR archive": ".tar .tgz .7z .rar",
}


def is_parquet(path: Path) -> bool:
    """By its extension or, since Hive and Athena give their files none, by its first bytes."""
    if path.suffix or not path.is_file():
        return FORMATS.get(path.suffix.lower()) is read_parquet
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def reader_for(name: Path) -> Callable[[Path, Reading], Frames]:
    """The function that reads a file of this name. An unknown extension means delimited text."""
    extension = name.suffix.lower()
    for kind, extensions in OTHER_FORMATS.items():
        if extension in extensions.split():
            raise UserError(f"{kind} files are not read; save the table as CSV or Parquet")
    return read_parquet if is_parquet(name) else FORMATS.get(extension, read_delimited)
