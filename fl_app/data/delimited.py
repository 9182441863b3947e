"""Delimited text: CleverCSV finds its separator, and `csv` its cells."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fl_app.config.data import Layout, Reading
from fl_app.data import grids
from fl_app.data.decoding import encoding_of, lines_of, read_blocks
from fl_app.errors import UserError

_MAX_ARROW_COLUMNS = 500  # of more, a block holds too few rows to repay the work for each column

MAX_CELL = 1_000_000
NO_DELIMITER = "\x1f"
OFTEN_UNQUOTED = "\t", NO_DELIMITER
DELIMITERS = {".tsv": "\t", **dict.fromkeys([".data", ".dat", ".prn"], "\t;|, ")}  # by extension


def plain_header(block: str, dialect: dict[str, Any], file: str) -> list[str] | None:
    """The column names, if the first line of the file's first block is plainly its header."""
    if dialect["skipinitialspace"] or not _is_regular(block, dialect):
        return None
    rows = list(islice(csv.reader(io.StringIO(block), **dialect), grids.TOP))
    is_plain = len(rows) == grids.TOP and grids.starts_with_header(rows, file)
    return rows[0] if is_plain and 1 < len(rows[0]) <= _MAX_ARROW_COLUMNS else None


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


def read_delimited(path: Path, reading: Reading) -> Iterator[pd.DataFrame]:
    """Frames of `str` cells, as they stand in the file. `attrs` has the `layout`."""
    csv.field_size_limit(MAX_CELL)
    layout = _layout(path, reading)
    for frame in _frames(path, reading, layout):
        frame.attrs["layout"] = layout
        yield frame


def _frames(path: Path, reading: Reading, layout: Layout) -> Iterator[pd.DataFrame]:
    blocks, dialect = _text_and_dialect(path, reading, layout)
    block, skipped = next(blocks, ""), 0
    names = None
    if reading.header and not reading.header_row:
        names = plain_header(block, dialect, path.name)
    if names:
        # Row by row from the first odd block on, and in the last, which may end in a note.
        header, _, block = block.partition("\n")
        for following in blocks:
            frame = parse_block(block, names, dialect)
            if frame is None:
                block += following
                break
            yield frame
            skipped += block.count("\n")
            block = following
        block, reading = f"{header}\n{block}", reading.but(header_row=1)

    rows = _rows(chain([block], blocks), dialect, reading, skipped)
    for names, batch in grids.table(rows, reading, path.name, skipped):
        cells = pa.array(batch, pa.large_string())
        places = np.arange(len(cells)).reshape(-1, len(names)).T
        yield pa.table([cells.take(column) for column in places], names=names).to_pandas()


def _layout(path: Path, reading: Reading) -> Layout:
    encoding = encoding_of(path, reading)
    if reading.settled and reading.settled.layout.delimiter:
        return reading.settled.layout
    delimiter = _delimiter(_top_lines(path, encoding, reading), reading, path.suffix.lower())
    blocks = read_blocks(path, encoding, reading)
    spans = _is_unsure(reading, delimiter) and _quotes_span_lines(blocks, delimiter)
    return Layout(encoding=encoding, delimiter=delimiter, quotes_span_lines=spans)


def _top_lines(path: Path, encoding: str, reading: Reading) -> list[str]:
    """From the header on, without what stands in quotes, which says nothing of the separator."""
    start = re.sub(r'"[^"]*(?:"|\Z)', '""', next(read_blocks(path, encoding, reading), ""))
    lines = islice(lines_of([start]), (reading.header_row or 1) - 1, None)
    return list(islice(filter(str.strip, lines), grids.TOP)) or [""]


def _is_unsure(reading: Reading, delimiter: str) -> bool:
    """Whether quotes may be only text."""
    return reading.quoted is None and delimiter in OFTEN_UNQUOTED


def _text_and_dialect(
    path: Path, reading: Reading, layout: Layout
) -> tuple[Iterator[str], dict[str, Any]]:
    """The blocks of text with standard quotes, and the arguments of `csv.reader` for them."""
    encoding, delimiter = str(layout.encoding), str(layout.delimiter)
    blocks = read_blocks(path, encoding, reading)
    if reading.quoted is not False:
        blocks = (_doubled_quotes(block, delimiter) for block in blocks)
    header, *_ = _top_lines(path, encoding, reading)
    is_spaced = delimiter == " " or (delimiter != "\t" and f"{delimiter} " in header)
    quoting = csv.QUOTE_NONE if reading.quoted is False else csv.QUOTE_MINIMAL
    dialect = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": is_spaced}
    if _is_unsure(reading, delimiter) and not layout.quotes_span_lines:
        blocks = (
            block if _is_regular(block, dialect) else _stray_quotes_as_text(block, delimiter)
            for block in blocks
        )
    return blocks, dialect


def _rows(
    blocks: Iterable[str], dialect: dict[str, Any], reading: Reading, skipped: int
) -> Iterator[list[str]]:
    reader = csv.reader(lines_of(blocks), strict=True, **dialect)
    delimiter = dialect["delimiter"]
    is_unsure = _is_unsure(reading, delimiter)
    done = skipped  # lines
    try:
        for row in reader:
            line = skipped + reader.line_num
            # Two stray quotes would make one cell of all the rows between them.
            joined = is_unsure and line > done + 1
            if joined and any("\n" in cell and "\t" in cell for cell in row):
                raise UserError(
                    f"quotes join lines {done + 1} to {line} into one row, so set "
                    "data.quoted=true if that is meant, or data.quoted=false if they are only text"
                )
            done = line
            yield row
    except csv.Error as error:
        problem = 'a stray quote; write it as "", or set data.quoted=false if quotes are only text'
        if "limit" in str(error):
            problem = f"an unclosed quote or a cell beyond the limit of {MAX_CELL:,} characters"
        raise UserError(f"line {done + 1} has {problem}") from None


def _delimiter(sample: list[str], reading: Reading, extension: str) -> str:
    if reading.delimiter:
        given = "\t" if reading.delimiter in ("tab", "\\t") else reading.delimiter
        if len(given) > 1:
            raise UserError(f'data.delimiter must be one character or "tab", not "{given}"')
        return given
    from clevercsv.detect_pattern import pattern_score  # slow to import
    from clevercsv.dialect import SimpleDialect

    # Cells hold such marks too, above all commas, but seldom in the first line or in every line.
    marks = DELIMITERS.get(extension, "\t;|,")
    lines = {mark: sum(mark in line for line in sample) for mark in marks}
    common = [mark for mark in marks if 2 * lines[mark] > len(sample)]
    commonest = max(common, key=lines.__getitem__, default=None)
    likely = [mark for mark in marks if mark in sample[0] or mark in (*common[:1], commonest)]
    scores = {mark: pattern_score("".join(sample), SimpleDialect(mark, '"', "")) for mark in likely}
    # Without a header, commas too split all lines of 1,5;2,5 alike. Then the first such mark wins.
    enough = math.inf if reading.header else len(sample) / 2
    return max(scores, key=lambda mark: min(scores[mark], enough), default=NO_DELIMITER)


def _quotes_span_lines(blocks: Iterable[str], delimiter: str) -> bool:
    """Whether every quoted cell ends as it should, and one does so on a later line."""
    lines = lines_of(dropwhile(lambda block: '"' not in block, blocks))
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    try:
        rows = sum(1 for _ in reader)
    except csv.Error:
        return False
    return reader.line_num > rows


def _stray_quotes_as_text(block: str, delimiter: str) -> str:
    """With quotes around each cell that begins with one, but is not enclosed within its line."""
    inside = rf"[^{delimiter}\n]"
    enclosed = rf'(?:[^"\n]|"")*"(?!{inside})'

    def mended(cell: re.Match[str]) -> str:
        return cell[0] if cell["enclosed"] else '"' + cell[0].replace('"', '""') + '"'

    return re.sub(rf'"(?<!{inside}")(?:(?P<enclosed>{enclosed})|{inside}*)', mended, block)


def _doubled_quotes(block: str, delimiter: str) -> str:
    """Within a quoted cell, \\" as the "" that `csv` expects. Other backslashes are text."""
    if '\\"' not in block:
        return block
    inside = rf"[^{re.escape(delimiter)}\n]"
    cell = rf'(?<!{inside})( ?"[^"\n]*\\"(?!")(?:[^"\\\n]|\\.)*)"(?!{inside})'
    return re.sub(cell, lambda found: found[1].replace('\\"', '""') + '"', block)
