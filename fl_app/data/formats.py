"""Each file format as a stream of frames with the same columns."""

import csv
import json
import logging
import re
from collections.abc import Callable, Iterator
from datetime import date
from itertools import chain, dropwhile, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fl_app.config.settings import Reading
from fl_app.data import grids
from fl_app.data.engine import cursor
from fl_app.data.values import as_text, without_blanks
from fl_app.errors import UserError

log = logging.getLogger(__name__)

MAX_CELL = 1_000_000
MAX_CELLS = 2_000_000_000
MAX_LINE = 20_000_000
SAMPLE_BYTES = 2**20
# With more code pages to choose from, the detector mistakes Western files for them.
ENCODINGS = ["utf_8", "cp1252", "cp1251"]
WIDE_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
SEPARATOR = re.compile("[,;\t|]")
NO_DELIMITER = "\x1f"

Frames = Iterator[pd.DataFrame]


def delimited(path: Path, reading: Reading) -> Frames:
    lines = _lines(path, reading.encoding or _encoding(path))
    sample = _sample(lines)
    # With one column there is no tab to find, and the commas of its texts would pass for one.
    lone = "\t" not in "".join(sample) and not all(map(SEPARATOR.search, filter(str.strip, sample)))
    if lone and path.suffix.lower() == ".tsv" and not reading.delimiter:
        reading = reading.but(delimiter="tab")
    dialect = _dialect(sample, reading)
    csv.field_size_limit(MAX_CELL)
    rows = _rows(chain(sample, lines), dialect, reading)
    for names, batch in grids.table(rows, reading.header, path.name):
        cells = pa.array(batch, pa.list_(pa.large_string())).flatten()
        places = np.arange(len(cells)).reshape(-1, len(names)).T.ravel()
        cells = without_blanks(cells.take(places))
        columns = [cells.slice(place * len(batch), len(batch)) for place in range(len(names))]
        yield pd.DataFrame(dict(enumerate(map(as_text, columns))), copy=False).set_axis(
            names, axis=1
        )


def _encoding(path: Path) -> str:
    from charset_normalizer import from_bytes

    with path.open("rb") as file:
        blocks = iter(lambda: file.read(SAMPLE_BYTES) + file.readline(MAX_LINE), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    wide = b"\0" in sample
    if wide and len(sample) % 2:  # a UTF-16 line end was cut in half
        sample += b"\0"
    choices = WIDE_ENCODINGS if wide else ENCODINGS
    matches = from_bytes(sample, cp_isolation=choices, threshold=1, preemptive_behaviour=False)
    if not (names := [match.encoding for match in matches]):
        raise UserError("it is not text in a usual encoding; if it is text, set data.encoding")
    if wide:
        return names[0]
    if "utf_8" in names:  # valid UTF-8 is no accident, though "Â£" can outscore "£"
        return "utf_8"
    log.warning("%s: read as %s; if its letters look wrong, set data.encoding", path.name, names[0])
    return names[0]


def _lines(path: Path, encoding: str, whole: bool = False) -> Iterator[str]:
    """With `whole`, the caller joins the lines, so a long one may come in pieces."""
    try:
        with path.open(encoding=encoding) as file:
            while line := file.readline(MAX_LINE):
                if len(line) == MAX_LINE and not whole:
                    raise UserError(f"a line is longer than the limit of {MAX_LINE:,} characters")
                yield line.removeprefix("\ufeff")
    except (UnicodeError, LookupError):
        raise UserError(f"it is not {encoding} text, so set data.encoding to what it is") from None


def _sample(lines: Iterator[str]) -> list[str]:
    """The first lines, and many more with tabs, where stray quotes may only show far down."""
    sample, size, quotes = [], 0, 0
    for line in lines:
        sample.append(line)
        size += len(line)
        quotes += line.count('"')
        enough = size > SAMPLE_BYTES or (len(sample) >= 200 and "\t" not in line)
        if (enough and quotes % 2 == 0) or size > 2 * SAMPLE_BYTES:  # not within a quoted cell
            break
    return sample


def _dialect(lines: list[str], reading: Reading) -> dict[str, Any]:
    """The arguments for `csv.reader`. DuckDB only sniffs: it skips rows that do not fit."""
    given = {"tab": "\t", "\\t": "\t"}.get(reading.delimiter or "", reading.delimiter)
    if given and len(given) > 1:
        raise UserError(f'data.delimiter must be one character or "tab", not "{given}"')
    # Titles, and commas in cells that something else separates, would mislead the sniffer.
    lines = [line for line in lines if line.strip()] or ["empty"]
    grids.check_width(max(map(re.sub('".*?"', "", lines[0]).count, ",;\t|")) + 1)
    if reading.header and sum(map(bool, map(SEPARATOR.search, lines))) >= len(lines) / 2:
        lines = list(dropwhile(lambda line: not SEPARATOR.search(line), lines))
    text = "".join(lines)
    if any(all(mark in line for line in lines) for mark in ";\t"):
        text = text.replace(",", ".")
    with TemporaryDirectory() as folder, cursor() as database:
        sample = Path(folder, "sample")
        sample.write_text(text, encoding="utf_8")
        options = f"max_line_size={4 * MAX_LINE}" + (", delim=?" if given else "")
        delimiter, quote, escape, width = database.execute(
            "SELECT Delimiter, Quote, Escape, len(Columns) FROM sniff_csv(?, header=false, "
            f"all_varchar=true, comment='', {options})",
            [str(sample), given] if given else [str(sample)],
        ).fetchall()[0]
    if width == 1:  # either one column, or rows of unequal length below a header
        inside = reading.header and SEPARATOR.search(re.sub('".*?"', "", lines[0]))
        delimiter = inside[0] if inside else NO_DELIMITER
    delimiter = given or delimiter
    quoted = reading.quoted
    if quoted is None:
        plain = delimiter in ("\t", NO_DELIMITER) and '"' in text
        quoted = quote == '"' or not plain
    return {
        "delimiter": delimiter,
        "quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        "escapechar": escape if quoted and escape == "\\" else None,
        "skipinitialspace": delimiter != "\t" and f"{delimiter} " in lines[0],
    }


def _rows(lines: Iterator[str], dialect: dict[str, Any], reading: Reading) -> Iterator[list[str]]:
    reader = csv.reader(lines, strict=True, **dialect)
    doubtful = reading.quoted is None and dialect["delimiter"] == "\t"
    done = 0
    try:
        for row in reader:
            # Two stray quotes would make one cell of all the rows between them.
            if (
                doubtful
                and reader.line_num > done + 1
                and any("\n" in c and "\t" in c for c in row)
            ):
                raise UserError(
                    f"quotes join lines {done + 1} to {reader.line_num} into one row, so set "
                    "data.quoted=true if that is meant, or data.quoted=false if they are only text"
                )
            done = reader.line_num
            yield row
    except csv.Error as error:
        problem = "a stray quote; mend it, or set data.quoted=false if quotes are only text"
        if "limit" in str(error):
            problem = f"an unclosed quote or a cell beyond the limit of {MAX_CELL:,} characters"
        raise UserError(f"line {done + 1} has {problem}") from None


def excel(path: Path, reading: Reading) -> Frames:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
        names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        if reading.sheet:
            names = [name for name in book.sheet_names if name.lower() == reading.sheet.lower()]
        sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
        filled = [sheet for sheet in sheets if sheet.height] or sheets[:1]
        tables = [sheet for sheet in filled if min(sheet.height, sheet.width) > 1] or filled
        if len(tables) != 1:
            raise UserError(
                f"data.sheet must name one of its sheets: {', '.join(book.sheet_names)}"
            )
        rows = tables[0].iter_rows() if tables[0].height else iter([])
    for header, batch in grids.table(rows, reading.header, path.name):
        yield pd.DataFrame([list(map(_native, row)) for row in batch], columns=header)


def _native(cell: object) -> object:
    return pd.Timestamp(cell) if isinstance(cell, date) else None if cell == "" else cell


def json_lines(path: Path, reading: Reading) -> Frames:
    encoding = reading.encoding or _encoding(path)
    # A first pass finds the keys that only some records have.
    names = list(dict.fromkeys(chain.from_iterable(_records(path, encoding))))
    grids.check_width(len(names))
    records = _records(path, encoding)
    while names and (batch := list(islice(records, grids.batch_rows(len(names))))):
        yield pd.DataFrame(batch, columns=names, dtype=object)


def _records(path: Path, encoding: str) -> Iterator[dict[str, Any]]:
    array = next(_lines(path, encoding, whole=True), "").lstrip().startswith("[")
    for number, line in enumerate(lines := _lines(path, encoding, whole=array), 1):
        try:
            if array:
                yield from map(_flat, json.loads("".join([line, *lines])))
            elif line.strip():
                yield _flat(json.loads(line))
        except (ValueError, AttributeError):
            raise UserError(
                f"line {number} is not one JSON object; save an object a line, or one array of them"
            ) from None


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif isinstance(value, str):  # a text that was cut short may end in half an emoji
            flat[prefix + key] = value.encode(errors="replace").decode()
        else:
            flat[prefix + key] = value
    return flat


def parquet(path: Path, reading: Reading) -> Frames:
    from pyarrow.parquet import ParquetFile

    with path.open("rb") as file:
        table = ParquetFile(file)
        # Repeated values pack into almost nothing, so the file's size says little.
        if (cells := table.metadata.num_rows * table.metadata.num_columns) > MAX_CELLS:
            raise UserError(f"it has {cells:,} cells, and the limit is {MAX_CELLS:,}")
        yield from map(_from_arrow, table.iter_batches())


def feather(path: Path, reading: Reading) -> Frames:
    with path.open("rb") as file:
        reader = pa.ipc.open_file(file)
        yield from map(_from_arrow, map(reader.get_batch, range(reader.num_record_batches)))


def _from_arrow(batch: pa.RecordBatch) -> pd.DataFrame:
    table = pa.table(batch).flatten()
    table = table.drop_columns([n for n in table.column_names if n.startswith("__index_level_")])
    # Integers with gaps would otherwise become floats, which rounds long ids.
    return table.to_pandas(ignore_metadata=True, integer_object_nulls=True, date_as_object=False)


FORMATS: dict[str, Callable[[Path, Reading], Frames]] = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], delimited),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], excel),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], json_lines),
    **dict.fromkeys([".parquet", ".pq"], parquet),
    **dict.fromkeys([".feather", ".arrow"], feather),
}
