"""Delimited text. chardet finds its encoding, CleverCSV its separator, and `csv` parses it."""

import csv
import re
from collections.abc import Iterable, Iterator
from functools import partial
from io import StringIO
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import pandas as pd
import pyarrow as pa

from fl_app.config.settings import Reading
from fl_app.data import grids
from fl_app.data.regular import parse_block, plain_header
from fl_app.errors import UserError
from fl_app.log import log

MAX_CELL = 1_000_000
MAX_LINE = 20_000_000
BLOCK = 2**19  # characters
SAMPLE_BYTES = 2**16
SAMPLE_LINES = 100
ENCODINGS = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
ENCODINGS += ["cp1252", "cp1251", "cp932", "gb18030", "cp949"]
MIN_CONFIDENCE = 0.07  # below it, chardet takes a few Western accents for another script
NO_DELIMITER = "\x1f"

# Python's "surrogateescape" turns a byte that is not UTF-8 into one of these characters.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_AS_WESTERN = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)
}


def read_delimited(path: Path, reading: Reading) -> Iterator[pd.DataFrame]:
    """Frames of `str` cells, as they stand in the file."""
    csv.field_size_limit(MAX_CELL)
    encoding = reading.encoding or detect_encoding(path)
    dialect = _dialect(path, encoding, reading)
    blocks = _blocks(path, encoding)
    block, skipped = next(blocks, ""), 0
    names = plain_header(block, dialect) if reading.header and not reading.header_row else None
    if names:
        # The last block may end in a note, so it takes the careful way like any irregular one.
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

    lines = chain.from_iterable(_standard_quotes(text, dialect) for text in chain([block], blocks))
    rows = _rows(lines, dialect, reading, skipped)
    for names, batch in grids.table(rows, reading, path.name, skipped):
        cells = pa.array(batch, pa.list_(pa.large_string())).flatten()
        places = np.arange(len(cells)).reshape(-1, len(names)).T
        yield pa.table([cells.take(column) for column in places], names=names).to_pandas()


def detect_encoding(path: Path) -> str | None:
    """None stands for UTF-8, Windows-1252 or a mixture of the two."""
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(SAMPLE_BYTES) + file.readline(SAMPLE_BYTES), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    guess = chardet.detect(sample, include_encodings=ENCODINGS, compat_names=False)
    encoding, kind = guess["encoding"], guess["mime_type"]
    if encoding is None and kind != "application/octet-stream":
        raise UserError(f"it is not text but {kind}; give it its own extension, or save it as CSV")
    if encoding in (None, "utf-8", "cp1252") or guess["confidence"] < MIN_CONFIDENCE:
        return None
    if not str(encoding).startswith("utf"):
        log.warning("%s: read as %s; if letters look wrong, set data.encoding", path.name, encoding)
    return encoding


def read_lines(
    path: Path, encoding: str | None, quiet: bool = False, longest: int = MAX_LINE
) -> Iterator[str]:
    """The lines without byte-order marks. `encoding` is what `detect_encoding` gave."""
    return chain.from_iterable(map(StringIO, _blocks(path, encoding, quiet, longest)))


def _blocks(
    path: Path, encoding: str | None, quiet: bool = False, longest: int = MAX_LINE
) -> Iterator[str]:
    """The text, many whole lines at a time."""
    errors = "strict" if encoding else "surrogateescape"
    line = 1
    try:
        with path.open(encoding=encoding or "utf-8", errors=errors) as file:
            while block := file.read(BLOCK) + file.readline(longest):
                if len(block) == BLOCK + longest:
                    raise UserError(f"a line is longer than the limit of {longest:,} characters")
                stray = not block.isascii() and _STRAY_BYTE.search(block)
                if stray and not quiet:
                    quiet = True
                    log.warning(
                        "%s: line %d is not UTF-8, so its bytes and others like them are read as "
                        "Windows-1252; if letters look wrong, set data.encoding",
                        path.name,
                        line + block.count("\n", 0, stray.start()),
                    )
                if stray:
                    block = block.translate(_AS_WESTERN)
                line += block.count("\n")
                yield block.removeprefix("\ufeff").replace("\n\ufeff", "\n")
    except (UnicodeError, LookupError):
        raise UserError(f"it is not {encoding} text, so set data.encoding to what it is") from None


def _dialect(path: Path, encoding: str | None, reading: Reading) -> dict[str, Any]:
    """The arguments for `csv.reader`."""
    lines = partial(read_lines, path, encoding, quiet=True)
    sample = list(islice(filter(str.strip, lines()), SAMPLE_LINES)) or [""]
    delimiter = {"tab": "\t", "\\t": "\t"}.get(reading.delimiter or "", reading.delimiter)
    delimiter = delimiter or _detect_delimiter(sample, path.suffix.lower())
    if len(delimiter) > 1:
        raise UserError(f'data.delimiter must be one character or "tab", not "{delimiter}"')
    dialect: dict[str, Any] = {
        "delimiter": delimiter,
        "skipinitialspace": delimiter == " "
        or (delimiter != "\t" and f"{delimiter} " in sample[0]),
    }
    quoted = reading.quoted
    if quoted is None:  # many programs write tab-separated text without quoting
        from_first_quote = dropwhile(lambda line: '"' not in line, lines())
        quoted = delimiter not in ("\t", NO_DELIMITER) or _parses(from_first_quote, dialect)
    return dialect | {"quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE}


def _detect_delimiter(sample: list[str], extension: str) -> str:
    from clevercsv import Detector  # slow to import

    choices = [",", ";", "\t", "|"] + ([" "] if extension in (".data", ".dat", ".prn") else [])
    text = "".join(sample)[:SAMPLE_BYTES].replace("\0", "")  # CleverCSV refuses a NUL
    found = Detector().detect(text, delimiters=choices, method="consistency")
    if found is None:
        raise UserError("its separator is unclear, so set data.delimiter")
    delimiter = found.delimiter or NO_DELIMITER
    if delimiter in sample[0]:
        return delimiter
    # The first line is a title above the table, or else the header of a single column of texts.
    usual = 2 * sum(delimiter in line for line in sample) > len(sample)
    if usual and (extension != ".tsv" or delimiter == "\t"):
        return delimiter
    return NO_DELIMITER


def _parses(lines: Iterable[str], dialect: dict[str, Any]) -> bool:
    """Whether every quoted cell ends as it should."""
    try:
        for _ in csv.reader(lines, strict=True, **dialect):
            pass
    except csv.Error:
        return False
    return True


def _standard_quotes(block: str, dialect: dict[str, Any]) -> Iterable[str]:
    """The lines of a block, with quotes escaped as `csv` expects."""
    if dialect["quoting"] == csv.QUOTE_NONE or '\\"' not in block:
        return StringIO(block)
    return [_doubled_quotes(line, dialect) for line in StringIO(block)]


def _doubled_quotes(line: str, dialect: dict[str, Any]) -> str:
    """The line with each \\" as "", if only that makes it valid. Other backslashes are text."""
    if _parses([line], dialect) or _parses([line, '"'], dialect):  # a cell may go on below
        return line
    doubled = line.replace('\\"', '""')
    return doubled if _parses([doubled], dialect) else line


def _rows(
    lines: Iterator[str], dialect: dict[str, Any], reading: Reading, skipped: int
) -> Iterator[list[str]]:
    """`skipped` lines of the file are missing from `lines`, after its header."""
    reader = csv.reader(lines, strict=True, **dialect)
    doubtful = reading.quoted is None and dialect["delimiter"] == "\t"
    done = 0  # lines
    try:
        for row in reader:
            # Two stray quotes would make one cell of all the rows between them.
            joined = doubtful and reader.line_num > done + 1
            if joined and any("\n" in cell and "\t" in cell for cell in row):
                raise UserError(
                    f"quotes join lines {skipped + done + 1} to {skipped + reader.line_num} into "
                    "one row, so set data.quoted=true if that is meant, or data.quoted=false if "
                    "they are only text"
                )
            done = reader.line_num
            yield row
    except csv.Error as error:
        problem = "a stray quote; mend it, or set data.quoted=false if quotes are only text"
        if "limit" in str(error):
            problem = f"an unclosed quote or a cell beyond the limit of {MAX_CELL:,} characters"
        raise UserError(f"line {skipped + done + 1} has {problem}") from None
