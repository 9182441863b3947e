"""Workbooks of Excel and LibreOffice."""

import pickle
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from fl_app.config.data import Reading
from fl_app.data import grids
from fl_app.data.size_limits import SizeLimit, text_bytes
from fl_app.errors import UserError

_PROGRAM = Path(__file__).with_name("sheet_process.py")
_WORKBOOK_STARTS = b"PK", b"\xd0\xcf"  # of a zip archive, and of the older container
_MERGED_ROWS = re.compile(rb'number-rows-spanned="(?!1")')


def read_excel(path: Path, reading: Reading, limit: SizeLimit) -> Iterator[pd.DataFrame]:
    """The sheet that `data.sheet` names, or else the one visible sheet that holds a table."""
    is_ods = path.suffix.lower() == ".ods"
    if is_ods and _MERGED_ROWS.search(zipfile.Path(path, "content.xml").read_bytes()):
        raise UserError("its merged rows would be read as blanks; save it as .xlsx")
    with path.open("rb") as file:
        if not file.read(4).startswith(_WORKBOOK_STARTS):  # many programs call their text .xls
            raise UserError("it is no workbook; open it and save it as .xlsx, or rename it .csv")
    for names, batch in grids.table(_sheet_rows(path, reading, limit), reading, path.name):
        cells = np.array(list(map(_sheet_cell, batch)), object)
        yield pd.DataFrame(cells.reshape(-1, len(names)), columns=names, dtype=object)


def _sheet_rows(path: Path, reading: Reading, limit: SizeLimit) -> Iterator[grids.Row]:
    command = [sys.executable, "-P", _PROGRAM, path, reading.sheet or "", limit.bytes]
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout
        with suppress(EOFError, pickle.UnpicklingError):  # its exit code says if that was all
            while True:
                rows = pickle.load(process.stdout)
                if isinstance(rows, str):
                    raise UserError(rows)
                limit.take(sum(map(len, rows)), text_bytes(chain.from_iterable(rows)))
                yield from rows
    if process.returncode:
        raise limit.refusal("delete any stray cell far from the table, or save the sheet as CSV")


def _sheet_cell(cell: object) -> object:
    if isinstance(cell, date):
        return pd.Timestamp(cell)
    return None if cell == "" else cell
