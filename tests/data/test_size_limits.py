"""Small files that describe huge tables. All are generated."""

import gzip
import json
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from fl_app.config.data import Reading
from fl_app.data.reading import read_table, tidy
from fl_app.errors import UserError

LONG = "x" * 500_000


def repeated(text, rows):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [text])


def sheet(path, cell="XFD1048576", value=1):
    book = openpyxl.Workbook()
    for row in [["a", "b"], *([n, n % 2] for n in range(100))]:
        book.active.append(row)
    book.active[cell] = value
    book.active[cell].number_format = "0.00"
    book.save(path)


def repeated_rows(path):
    cell = '<table:table-cell table:number-columns-repeated="90" office:value-type="float" '
    row = f'<table:table-row table:number-rows-repeated="1000000">{cell}office:value="1"/>'
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        table = f'<table:table table:name="s">{row}</table:table-row></table:table>'
        book.writestr("content.xml", table)


def log(path, traces):
    path.write_bytes(gzip.compress(f"<log>{''.join(traces)}</log>".encode()))


def parquet(path, cells, **options):
    pq.write_table(pa.table({"t": cells}), path, compression="zstd", store_schema=False, **options)


def attribute(key, value="v"):
    return f'<string key="{key}" value="{value}"/>'


FILES = {
    "far cell.xlsx": sheet,
    "repeated rows.ods": repeated_rows,
    "own keys.xes.gz": lambda path: log(
        path, (f"<trace><event>{attribute(n)}</event></trace>" for n in range(19_000))
    ),
    "long case.xes.gz": lambda path: log(
        path, [f"<trace>{attribute('a', LONG)}{'<event/>' * 10_000}</trace>"]
    ),
    "repeated text.parquet": lambda path: parquet(path, repeated(LONG, 20_000)),
    "one long list.parquet": lambda path: parquet(
        path, pa.ListArray.from_arrays([0, 20_000], repeated(LONG, 20_000))
    ),
    "blanks.parquet": lambda path: parquet(
        path, pa.nulls(4 * 10**7), row_group_size=10**8, max_rows_per_page=10**8
    ),
    "repeated text.feather": lambda path: feather.write_feather(
        pa.table({"t": repeated(LONG, 20_000)}), path
    ),
    "zeros.feather": lambda path: feather.write_feather(
        pa.table({"t": np.zeros(4 * 10**7)}), path, "zstd", chunksize=10**8
    ),
    "own keys.jsonl": lambda path: path.write_text(
        "".join(f'{{"{n}":1}}\n' for n in range(19_000))
    ),
    "one vector.jsonl": lambda path: path.write_text(
        json.dumps({"v": [1] * 10_000}) + '\n{"v":null}' * 20_000
    ),
    "deep.jsonl": lambda path: path.write_text('{"a":' * 60 + "1" + "}" * 60),
    "deep lists.jsonl": lambda path: path.write_text('{"a":' + "[" * 10**5 + "]" * 10**5 + "}"),
    "long key.jsonl": lambda path: path.write_text(json.dumps({LONG: dict.fromkeys(range(9000))})),
}
READ_ALL = """
import resource, sys
from pathlib import Path
from fl_app.config.data import Reading
from fl_app.data.reading import read_table
from fl_app.errors import UserError

for path in sys.argv[1:]:
    try:
        print(path, read_table(Path(path), Reading()).shape)
    except UserError as error:
        print(path, error)
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
print(status["VmHWM"].split()[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the memory of a sheet is limited on Linux")
def test_small_files_with_huge_tables_are_refused_in_little_memory(tmp_path):
    for name, write in FILES.items():
        write(tmp_path / name)
        assert (tmp_path / name).stat().st_size < 10**6
    command = [sys.executable, "-c", READ_ALL, *(tmp_path / name for name in FILES)]
    *messages, kilobytes = subprocess.check_output(command, text=True).splitlines()
    assert len(messages) == len(FILES)
    assert [message for message in messages if "the limit of" not in message] == []
    assert int(kilobytes) < 400_000


def test_short_rows_count_as_wide_as_the_header(tmp_path, monkeypatch):
    monkeypatch.setattr("fl_app.data.size_limits.SMALL_TABLE_BYTES", 10**5)
    header = ",".join(f"c{n}" for n in range(600))
    (tmp_path / "a.csv").write_text(header + "\n1,2" * 20_000)
    with pytest.raises(UserError, match="the limit of"):
        read_table(tmp_path / "a.csv", Reading(delimiter=","))


def test_texts_that_share_their_start_are_measured(tmp_path, monkeypatch):
    monkeypatch.setattr("fl_app.data.size_limits.SMALL_TABLE_BYTES", 10**6)
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    parquet(tmp_path / "a.parquet", [LONG] * 20, **options)
    with pytest.raises(UserError, match="the limit of"):
        read_table(tmp_path / "a.parquet", Reading())


def test_a_far_cell_that_is_only_formatted_costs_nothing(tmp_path):
    sheet(tmp_path / "a.xlsx", value=None)
    assert read_table(tmp_path / "a.xlsx", Reading()).shape == (100, 2)


def test_one_long_text_among_many_short_ones_is_read(tmp_path):
    parquet(tmp_path / "a.parquet", [LONG] + ["short"] * 20_000)
    assert len(read_table(tmp_path / "a.parquet", Reading())) == 20_001


def test_dicts_with_keys_of_their_own_are_not_spread_out():
    with pytest.raises(UserError, match=r'"extra".*the limit of'):
        tidy(pd.DataFrame({"extra": [{n: 1} for n in range(19_000)]}))
