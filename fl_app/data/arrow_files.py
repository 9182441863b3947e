"""Parquet and Feather files, which are measured before their repeated values are spelled out."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fl_app.config.data import Reading
from fl_app.data.size_limits import CELL_BYTES, SizeLimit, check_width
from fl_app.errors import UserError

MAX_CELLS = 2_000_000_000
_CELLS_AT_ONCE = 2**22
_BYTES_AT_ONCE = 2**25
_BUFFER_BYTES = 2**12  # for each column
_FRAME_STARTS = 0xFD2FB528, 0x184D2204  # the magic numbers of Zstandard and LZ4
_LONGEST_BUFFER = 2**40


def read_parquet(path: Path, reading: Reading, limit: SizeLimit) -> Iterator[pd.DataFrame]:
    """Spark's INT96 times are read in microseconds, since nanoseconds end in the year 2262."""
    from pyarrow.parquet import ParquetFile

    with path.open("rb") as file:
        # Page by page and on one thread, or Arrow would hold the whole file beside its rows.
        table = ParquetFile(
            file, coerce_int96_timestamp_unit="us", pre_buffer=False, buffer_size=_BUFFER_BYTES
        )
        columns = max(1, table.metadata.num_columns)
        check_width(columns)
        cells = table.metadata.num_rows * columns
        if cells > MAX_CELLS:
            raise UserError(f"it has {cells:,} cells, and the limit is {MAX_CELLS:,}")
        _measure_parquet(file, table.metadata, limit)
        batches = table.iter_batches(_CELLS_AT_ONCE // columns + 1, use_threads=False)
        yield from map(_as_frame, batches)


def _measure_parquet(file: BinaryIO, metadata: Any, limit: SizeLimit) -> None:
    """The footer counts the values, but not how often each text is repeated."""
    texts = []
    for group in range(metadata.num_row_groups):
        row_group = metadata.row_group(group)
        for place in range(metadata.num_columns):
            chunk = row_group.column(place)
            width = max(0, metadata.schema.column(place).length)  # if all values have the same
            unpacked = max(chunk.total_uncompressed_size, width * chunk.num_values)
            limit.take(chunk.num_values, unpacked)
            if chunk.physical_type == "BYTE_ARRAY":
                texts.append((group, chunk))
    # No text is longer than its chunk, which settles most small files.
    at_most = sum(chunk.num_values * chunk.total_uncompressed_size for _, chunk in texts)
    if limit.taken + at_most > limit.bytes:
        for group, chunk in texts:
            for size in _repeated_text_bytes(file, metadata, group, chunk):
                limit.take(text=size)


def _repeated_text_bytes(file: BinaryIO, metadata: Any, group: int, chunk: Any) -> Iterator[int]:
    """The size of a chunk of texts, piece by piece, if its encoding stores repeats only once."""
    from pyarrow.parquet import ParquetFile

    columns = [chunk.path_in_schema]
    if "DELTA_BYTE_ARRAY" in chunk.encodings:  # Arrow cannot read it as a dictionary
        table = ParquetFile(file, metadata=metadata)
        rows = _BYTES_AT_ONCE // chunk.total_uncompressed_size + 1
    elif chunk.has_dictionary_page:
        table = ParquetFile(file, metadata=metadata, read_dictionary=columns)
        rows = _CELLS_AT_ONCE
    else:
        return
    for batch in table.iter_batches(rows, [group], columns, use_threads=False):
        yield sum(map(_text_bytes, batch.columns))


def read_feather(path: Path, reading: Reading, limit: SizeLimit) -> Iterator[pd.DataFrame]:
    """Feather version 2, which is Arrow's file format."""
    with path.open("rb") as file:
        reader = pa.ipc.open_file(file)
        check_width(len(reader.schema))
        limit.take(text=_packed_buffer_bytes(path))
        for number in range(reader.num_record_batches):
            batch = reader.get_batch(number)
            size = sum(CELL_BYTES * _cells(cells) + _text_bytes(cells) for cells in batch.columns)
            limit.take(text=max(0, size - batch.nbytes))
            yield _as_frame(batch)


def _packed_buffer_bytes(path: Path) -> int:
    """What the compressed buffers unpack to, which Arrow only tells by unpacking them.

    Each begins at a multiple of eight bytes, with that length and then its codec's magic number.
    """
    words = np.memmap(path, "<u8", "r", shape=path.stat().st_size // 8)
    first_halves = words[1:].view("<u4")[::2]
    lengths = np.concatenate([words[:-1][first_halves == start] for start in _FRAME_STARTS])
    return int(lengths[lengths < _LONGEST_BUFFER].sum())


def _cells(array: pa.Array) -> int:
    """How many values there are, with those within lists and structs."""
    return max(len(array), sum(map(_cells, _children(array))))


def _text_bytes(array: pa.Array) -> int:
    """How long the texts are, once each cell holds its own."""
    if children := _children(array):
        return sum(map(_text_bytes, children))
    is_coded = pa.types.is_dictionary(array.type)
    values = array.dictionary if is_coded else array
    if values.type in (pa.string_view(), pa.binary_view()):  # a view's first field is its length
        lengths = pa.array(np.frombuffer(values.buffers()[1], "<u4", 4 * len(values))[::4])
    elif values.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        lengths = pc.binary_length(values)
    else:
        return 0
    return pc.sum(lengths.take(array.indices) if is_coded else lengths).as_py() or 0


def _children(array: pa.Array) -> list[pa.Array]:
    if pa.types.is_struct(array.type):
        return array.flatten()
    return [array.values] if hasattr(array, "values") else []


def _as_frame(batch: pa.RecordBatch) -> pd.DataFrame:
    # With `pa.table`, a column of texts would keep all the batch's other columns in memory.
    table = pa.Table.from_batches([batch])
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    table = table.drop_columns([n for n in table.column_names if n.startswith("__index_level_")])
    # Integers with gaps would otherwise become floats, which rounds long ids.
    return table.to_pandas(
        ignore_metadata=True, integer_object_nulls=True, date_as_object=False, use_threads=False
    )
