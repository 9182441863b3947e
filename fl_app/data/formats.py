"""Each file format as a stream of frames with the same columns."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import StringIO
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd

from fl_app.config.data import Layout, Reading
from fl_app.data import grids
from fl_app.data.arrow_files import read_feather, read_parquet
from fl_app.data.decoding import encoding_of, read_blocks
from fl_app.data.delimited import read_delimited
from fl_app.data.records import TOO_DEEP, flattened, same_keys
from fl_app.data.sheets import read_excel
from fl_app.data.size_limits import SizeLimit, check_width, text_bytes
from fl_app.data.xes import read_xes
from fl_app.errors import UserError
from fl_app.log import log

_COMMON_KEY_SHARE = 0.1  # of the rows
_TEXT_AT_ONCE = 2**26  # characters

Frames = Iterator[pd.DataFrame]
Reader = Callable[[Path, Reading, SizeLimit], Frames]


def read_text(path: Path, reading: Reading, limit: SizeLimit) -> Frames:
    """Delimited text, whose short rows are filled up to the width of the header."""
    for frame in read_delimited(path, reading):
        limit.take(frame.size)
        yield frame


def read_json(path: Path, reading: Reading, limit: SizeLimit) -> Frames:
    """An object on each line, or one array of objects."""
    encoding = encoding_of(path, reading)
    # A first pass finds the keys that only some records have.
    held: Counter[str] = Counter()
    rows = 0
    for record in same_keys(_records(read_blocks(path, encoding, reading))):
        held.update(record.keys())
        rows += 1
    names = list(held)
    if reading.common_keys_only and not reading.settled:
        least = _COMMON_KEY_SHARE * max(held.values(), default=0)
        names = [name for name in names if held[name] >= least]
        if len(names) < len(held):
            log.warning(
                "%s keys that few rows have are left out, as a key may itself be a secret; list "
                "in data.columns all that may be used.",
                len(held) - len(names),
            )
    check_width(len(names))
    limit.take(rows * len(names))
    records = same_keys(_records(read_blocks(path, encoding, reading)))
    while names and (batch := list(islice(records, grids.batch_rows(len(names))))):
        frame = pd.DataFrame(batch, columns=names, dtype=object)
        frame.attrs["layout"] = Layout(encoding=encoding)
        yield frame


def _records(blocks: Iterator[str]) -> Iterator[dict[str, Any]]:
    lines = chain.from_iterable(map(StringIO, blocks))
    for number, line in enumerate(lines, 1):
        try:
            if number == 1 and line.lstrip().startswith("["):
                yield from map(flattened, json.loads("".join([line, *lines])))
            elif line.strip():
                yield flattened(json.loads(line))
        except RecursionError:
            raise UserError(TOO_DEEP) from None
        except (ValueError, AttributeError):
            raise UserError(
                f"line {number} is not one JSON object; save an object a line, or one array of them"
            ) from None


def read_stata(path: Path, reading: Reading, limit: SizeLimit) -> Frames:
    """Value labels are used. A column with only some, as for a missing 99, keeps its numbers."""
    _measure_long_texts(path, limit)
    frame = pd.read_stata(path)
    labelled = frame.select_dtypes("category")
    partly = [name for name in labelled if frame[name].cat.categories.dtype != "str"]
    yield frame.astype(dict.fromkeys(partly, object))


def _measure_long_texts(path: Path, limit: SizeLimit) -> None:
    """Stata stores a long text once, however many cells hold it. The rest is stored in full."""
    options = {"convert_dates": False, "convert_categoricals": False, "iterator": True}
    with pd.read_stata(path, **options) as reader, suppress(StopIteration):
        frame = reader.read(1)
        longest = max(map(len, getattr(reader, "GSO", {}).values()), default=0)
        while longest:
            limit.take(text=text_bytes(frame.select_dtypes("str").to_numpy().ravel()))
            frame = reader.read(1 + _TEXT_AT_ONCE // (longest * frame.shape[1]))


def read_sas(path: Path, reading: Reading, limit: SizeLimit) -> Frames:
    """A SAS data set."""
    encoding = reading.encoding or "infer"
    with pd.read_sas(path, format="sas7bdat", encoding=encoding, iterator=True) as reader:
        limit.take(text=reader.row_count * reader.row_length)
        frame = reader.read()
    if not all(name.strip("\0 ") for name in frame):  # pandas garbles those that ReadStat writes
        raise UserError("its columns cannot be made out; save it as CSV or Parquet")
    yield frame


def read_xport(path: Path, reading: Reading, limit: SizeLimit) -> Frames:
    """A SAS transport file."""
    encoding = reading.encoding or "latin-1"
    with pd.read_sas(path, format="xport", encoding=encoding, iterator=True) as reader:
        # pandas takes empty texts in the last rows for the file's padding, and would lose rows.
        size = len(path.read_bytes().rstrip(b" ")) - reader.record_start
        reader.nobs = math.ceil(size / reader.record_length)
        yield reader.read().replace(16.0**-65, 0.0)  # what pandas makes of a zero


FORMATS: dict[str, Reader] = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], read_text),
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
    "Outlook": ".msg .pst .ost",
    "tar, 7z or RAR archive": ".tar .tgz .7z .rar",
}


def is_parquet(path: Path) -> bool:
    """By its extension or, since Hive and Athena give their files none, by its first bytes."""
    if path.suffix or not path.is_file():
        return FORMATS.get(path.suffix.lower()) is read_parquet
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def reader_for(name: Path) -> Reader:
    """The function that reads a file of this name. An unknown extension means delimited text."""
    extension = name.suffix.lower()
    for kind, extensions in OTHER_FORMATS.items():
        if extension in extensions.split():
            raise UserError(f"{kind} files are not read; save the table as CSV or Parquet")
    return read_parquet if is_parquet(name) else FORMATS.get(extension, read_text)
