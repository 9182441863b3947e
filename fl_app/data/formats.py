"""Each file format as a stream of batches of rows."""

import json
import logging
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import pandas as pd

from fl_app.data.engine import cursor
from fl_app.data.values import texts
from fl_app.errors import UserError
from fl_app.settings import Reading

log = logging.getLogger(__name__)

BATCH = 100_000
BLOCK = 2**22
ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "cp1251"]

Batches = Iterator[pd.DataFrame]


def _as_utf8(path: Path, reading: Reading, scratch: Path) -> Path:
    from charset_normalizer import from_bytes

    encoding = reading.encoding
    if not encoding:
        with path.open("rb") as file:
            match = from_bytes(file.read(BLOCK) + file.readline(), cp_isolation=ENCODINGS).best()
        if match is None:
            raise UserError("its encoding is unclear; set data.encoding")
        encoding = "utf_8" if match.encoding == "ascii" else match.encoding
    copy = scratch / "text"
    with path.open(encoding=encoding) as source, copy.open("w", encoding="utf_8") as target:
        target.write(source.read(1).lstrip("\ufeff"))
        target.writelines(iter(partial(source.read, BLOCK), ""))
    return copy


def delimited(path: Path, reading: Reading, scratch: Path) -> Batches:
    text = str(_as_utf8(path, reading, scratch))
    delimiter = {"delimiter": reading.delimiter} if reading.delimiter else {}
    with cursor() as database:
        rows = database.read_csv(text, header=False, all_varchar=True, **delimiter)
        yield from _below_header((b.to_pandas() for b in rows.to_arrow_reader(BATCH)), reading)


def _below_header(grids: Batches, reading: Reading) -> Batches:
    first = next(grids)
    names = texts(first.iloc[0]).fillna("") if reading.header else range(first.shape[1])
    for grid in chain([first[int(reading.header) :]], grids):
        yield grid.set_axis(list(names), axis=1)


def excel(path: Path, reading: Reading, scratch: Path) -> Batches:
    grid = pd.read_excel(
        path, reading.sheet or 0, header=None, engine="calamine", dtype=object, na_filter=False
    )
    yield from _below_header(iter([grid]), reading)


def json_lines(path: Path, reading: Reading, scratch: Path) -> Batches:
    with _as_utf8(path, reading, scratch).open(encoding="utf_8") as lines:
        yield pd.DataFrame([json.loads(line) for line in lines if line.strip()])


def parquet(path: Path, reading: Reading, scratch: Path) -> Batches:
    yield pd.read_parquet(path)


def feather(path: Path, reading: Reading, scratch: Path) -> Batches:
    yield pd.read_feather(path)


FORMATS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], delimited),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], excel),
    **dict.fromkeys([".jsonl", ".ndjson"], json_lines),
    **dict.fromkeys([".parquet", ".pq"], parquet),
    **dict.fromkeys([".feather", ".arrow"], feather),
}
