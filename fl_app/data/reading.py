"""Users' files as tables."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fl_app.config.data import Reading
from fl_app.data.columns import column_key
from fl_app.data.files import find_files, partition_values, unpacked
from fl_app.data.formats import read_excel, read_text, reader_for
from fl_app.data.grids import without_second_header
from fl_app.data.mail import read_mail
from fl_app.data.mail_files import is_mail
from fl_app.data.records import flattened
from fl_app.data.size_limits import SizeLimit, check_width
from fl_app.data.values import texts, whole_characters
from fl_app.errors import UserError

_latest_log: dict[object, pd.DataFrame] = {}


def read_table(path: Path, reading: Reading, parts: Sequence[Path] = ()) -> pd.DataFrame:
    """A whole file, or the `parts` (by default all) of the Hive table or the mail in a folder.

    Text formats give verbatim `str` cells, and the others keep their types. A column that its
    format declares to hold codes is categorical.
    """
    if path.name.lower().endswith((".xes", ".xes.gz")) and path.is_file():
        return _read_log(path, reading)
    return _read_anew(path, reading, parts)


def _read_log(path: Path, reading: Reading) -> pd.DataFrame:
    """XES is slow to parse. A site reads it several times in a run, mostly from a copy."""
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").digest()
    # Nothing else of `reading` bears on XES.
    key = content, reading.settled and reading.settled.layout
    frame = _latest_log.get(key)
    if frame is None:
        _latest_log.clear()
        frame = _latest_log[key] = _read_anew(path, reading, ())
    return frame.copy(deep=False)


def _read_anew(path: Path, reading: Reading, parts: Sequence[Path]) -> pd.DataFrame:
    frames = list(_frames(path, reading, parts))
    attrs, frame = frames[0].attrs, _tidy(frames)
    del frames
    pa.default_memory_pool().release_unused()  # before the columns are read into cells
    unused = [name for name in frame if name.startswith("Unnamed: ") and not frame[name].count()]
    if unused:
        frame = frame.drop(columns=unused)
    if reading.header and reader_for(path) in (read_text, read_excel):
        frame = without_second_header(frame, reading, path.name)
    frame.attrs = attrs
    return frame


def read_chunks(
    path: Path, reading: Reading, rows: int, parts: Sequence[Path] = ()
) -> Iterator[pd.DataFrame]:
    """The table in pieces of `rows` rows, each indexed from 0. The last takes up the remainder."""
    held: list[pd.DataFrame] = []
    for frame in _frames(path, reading, parts):
        held.append(frame)
        while sum(map(len, held)) >= 2 * rows:
            whole = _joined(held)
            yield _tidy([whole[:rows]])
            held = [whole[rows:]]
    if sum(map(len, held)):
        yield _tidy(held)


def tidy(frame: pd.DataFrame) -> pd.DataFrame:
    """A caller's own frame in the form that a file's would have."""
    frame = frame.rename(columns=str)
    for place, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, pd.SparseDtype):
            frame.isetitem(place, frame.iloc[:, place].sparse.to_dense())
        elif isinstance(getattr(dtype, "categories", None), pd.IntervalIndex):  # from pd.cut
            frame.isetitem(place, frame.iloc[:, place].cat.rename_categories(str))
    return _tidy([frame])


def _frames(path: Path, reading: Reading, parts: Sequence[Path]) -> Iterator[pd.DataFrame]:
    rows = 0
    for frame in _all_frames(path, reading, parts):
        rows += len(frame)
        yield frame
    if not rows:
        raise UserError(f"{path} has no rows of data")


def _all_frames(path: Path, reading: Reading, parts: Sequence[Path]) -> Iterator[pd.DataFrame]:
    is_folder = path.is_dir()
    files = (parts or find_files(str(path))) if is_folder else [path]
    if is_mail(files[0]):
        yield from read_mail(files)
        return
    for file in files:
        partition = partition_values(file) if is_folder else {}
        for frame in _file_frames(file, reading):
            yield frame.assign(**partition) if partition else frame


def _file_frames(path: Path, reading: Reading) -> Iterator[pd.DataFrame]:
    try:
        with unpacked(path) as file:
            yield from reader_for(file)(file, reading, SizeLimit(path.stat().st_size))
    except Exception as error:  # each library fails on a damaged file with errors of its own
        first_lines = " ".join(str(error).strip().splitlines()[:2])
        cause = getattr(error, "strerror", None) or first_lines or repr(error)
        raise UserError(f"cannot read {path}: {cause}") from error


def _joined(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """pandas makes text of categorical columns whose categories differ between the frames."""
    frame = pd.concat(frames, ignore_index=True)
    for place, dtype in enumerate(frames[0].dtypes):
        if isinstance(dtype, pd.CategoricalDtype):
            frame.isetitem(place, frame.iloc[:, place].astype("category"))
    return frame


def _tidy(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """One frame with distinct column names, and NA in cells that hold only spaces."""
    frame = _joined(frames)
    columns: dict[str, pd.Series] = {}
    for name, (_, column) in zip(_distinct_names(frame.columns), frame.items(), strict=True):
        if column.dtype == "str":
            columns[name] = texts(column)
        elif column.dtype == object:
            blank = [isinstance(cell, str) and not cell.strip() for cell in column]
            columns |= _narrowed(name, column.mask(blank))
        else:
            columns[name] = column
    check_width(len(columns))
    return pd.DataFrame(columns, copy=False)


def _distinct_names(labels: Sequence[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for place, label in enumerate(labels):
        name = label.strip() or f"Unnamed: {place}"
        while seen[column_key(name)]:
            seen[column_key(name)] += 1
            name = f"{name} ({seen[column_key(name)]})"
        seen[column_key(name)] += 1
        yield name


def _narrowed(name: str, column: pd.Series) -> dict[str, pd.Series]:
    """A column for each key of a dict or place of a vector; otherwise the narrowest type."""
    cells = column.dropna()
    if len(cells) and all(isinstance(cell, dict) for cell in cells):
        records = [flattened(cell, f"{name}.") for cell in cells]
        _check_spread(column, len(set().union(*records)), sum(map(len, records)))
        return dict(_tidy([pd.DataFrame(records, cells.index, dtype=object).reindex(column.index)]))
    if len(cells) and all(isinstance(cell, list | tuple | np.ndarray) for cell in cells):
        with suppress(ValueError, TypeError):  # other lists stay as they are
            vectors = np.array(list(map(_nested, cells))).reshape(len(cells), -1)
            if vectors.size and not any(isinstance(cell, str) for cell in vectors[0]):
                _check_spread(column, vectors.shape[1], vectors.size)
                parts = pd.DataFrame(vectors.astype("float64"), cells.index).reindex(column.index)
                return {f"{name}[{place}]": part for place, part in parts.items()}
    try:
        narrow = column.infer_objects()
    except UnicodeEncodeError:
        narrow = column.map(whole_characters, na_action="ignore")
    rounds_ids = narrow.dtype.kind == "f" and (narrow.abs() >= 2**53).any()
    return {name: column if rounds_ids else narrow}


def _check_spread(column: pd.Series, width: int, values: int) -> None:
    """Before a column that holds so many values becomes `width` columns."""
    try:
        check_width(width)
        SizeLimit(values).take(len(column) * width)
    except UserError as error:
        raise UserError(f'Column "{column.name}" cannot be spread out: {error}') from None


def _nested(cell: Any) -> Any:
    """Arrow gives a matrix as an array of arrays, which NumPy does not stack."""
    return list(map(_nested, cell)) if getattr(cell, "dtype", None) == "object" else cell
