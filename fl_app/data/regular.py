"""Blocks of delimited text with nothing odd in them, which Arrow parses several times faster."""

import csv
import io
from itertools import islice
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fl_app.data import grids

_MOST_COLUMNS = 500  # of more, a block holds too few rows to repay the work for each column


def plain_header(block: str, dialect: dict[str, Any], file: str) -> list[str] | None:
    """The column names, if the first line of the file's first block is plainly its header."""
    if dialect["skipinitialspace"] or not _is_regular(block, dialect):
        return None
    rows = list(islice(csv.reader(io.StringIO(block), **dialect), grids.TOP))
    is_plain = len(rows) == grids.TOP and grids.starts_with_header(rows, file)
    return rows[0] if is_plain and 1 < len(rows[0]) <= _MOST_COLUMNS else None


def parse_block(block: str, names: list[str], dialect: dict[str, Any]) -> pd.DataFrame | None:
    """The rows, or None if one may be short, long, empty, a repeated header or oddly quoted."""
    if not _is_regular(block, dialect):
        return None
    quote = dialect["quoting"] != csv.QUOTE_NONE and '"'
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(block.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=dialect["delimiter"], quote_char=quote),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    doubtful = pa.array(["", names[0].strip()], pa.large_string())
    if pc.any(pc.is_in(pc.utf8_trim_whitespace(table[0]), doubtful)).as_py():
        return None
    return table.to_pandas()


def _is_regular(block: str, dialect: dict[str, Any]) -> bool:
    """Whether quotes only enclose whole cells, each within its line. Arrow would accept more."""
    if len(block) >= csv.field_size_limit() or not dialect["delimiter"].isascii():
        return False
    if dialect["quoting"] == csv.QUOTE_NONE or '"' not in block:
        return True
    ends = rf"\x{{{ord(dialect['delimiter']):x}}}\n"
    cell = rf'"(?:[^"\n]|"")*"|[^"{ends}]*'
    return pc.match_substring_regex(block, rf"^(?:(?:{cell})[{ends}])*$").as_py()
