"""Users' files as tables."""

import bz2
import glob
import gzip
import lzma
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fl_app.config.settings import Reading
from fl_app.data.columns import column_key
from fl_app.data.formats import FORMATS, delimited, excel
from fl_app.data.grids import check_width
from fl_app.data.values import texts
from fl_app.errors import UserError

MAX_BYTES = 16 * 2**30
MAX_RATIO = 200  # of unpacked to packed size, for files that unpack to more than SMALL_BYTES
SMALL_BYTES = 2**28
UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, "zstd"),
}


def find_files(path: str) -> list[Path]:
    """One file, or the data files of a folder or a glob."""
    place = Path(path).expanduser()
    try:
        if place.is_file():
            return [place]
        found = place.iterdir() if place.is_dir() else glob.iglob(str(place), recursive=True)  # noqa: PTH207
        files = sorted(f for f in map(Path, found) if f.is_file() and _is_data(f, place.suffix))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if not files:
        hint = f"; for those in its subfolders, give {place / '**' / '*'}" if place.is_dir() else ""
        raise UserError(f"there is no data file at {path}{hint}")
    return files


def _is_data(file: Path, asked_for: str = "") -> bool:
    """Not a hidden, lock or marker file, a read-me note or a file of another format."""
    return (
        not file.name.startswith((".", "~$", "_SUCCESS"))
        and file_name(file).lower() not in ("readme", "license", "licence")
        and _unpacked_name(file).suffix.lower() in (*FORMATS, "", asked_for.lower())
    )


def file_name(path: Path) -> str:
    """The name without its extensions: "bank a" for "bank a.csv.gz"."""
    inner = _unpacked_name(path)
    return inner.stem if inner.suffix.lower() in FORMATS else inner.name


def _unpacked_name(path: Path) -> Path:
    return Path(path.stem if path.suffix.lower() in (*UNPACKERS, ".zip") else path.name)


def read_table(path: Path, reading: Reading) -> pd.DataFrame:
    """The whole file. Text formats give verbatim `str` cells, and the others keep their types."""
    frame = _tidy(list(_frames(path, reading)))
    unused = [name for name in frame if name.startswith("Unnamed: ") and not frame[name].count()]
    return frame.drop(columns=unused) if unused else frame


def read_chunks(path: Path, reading: Reading, rows: int) -> Iterator[pd.DataFrame]:
    """The file in pieces of `rows` rows, each indexed from 0.

    The last takes up the remainder: a few rows alone might not show their decimal mark.
    """
    held: list[pd.DataFrame] = []
    for frame in _frames(path, reading):
        held.append(frame)
        while sum(map(len, held)) >= 2 * rows:
            whole = pd.concat(held)
            yield _tidy([whole[:rows]])
            held = [whole[rows:]]
    if sum(map(len, held)):
        yield _tidy(held)


def tidy(frame: pd.DataFrame) -> pd.DataFrame:
    """A caller's own frame in the form that a file's would have."""
    return _tidy([_blanked(frame.rename(columns=str))])


def _frames(path: Path, reading: Reading) -> Iterator[pd.DataFrame]:
    rows = 0
    try:
        with ExitStack() as stack:
            file = _unpack(path, stack)
            read = FORMATS.get(file.suffix.lower(), delimited)
            if read is excel and zipfile.is_zipfile(file):
                members = stack.enter_context(zipfile.ZipFile(file)).infolist()
                _check_size(sum(member.file_size for member in members), file)
            for frame in read(file, reading):
                if read is not delimited:
                    frame = _blanked(frame)
                rows += len(frame)
                yield frame
    except Exception as error:  # each library fails on a damaged file with errors of its own
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0] or repr(error)
        raise UserError(f"cannot read {path}: {cause}") from error
    if not rows:
        raise UserError(f"{path} has no rows of data")


def _unpack(path: Path, stack: ExitStack) -> Path:
    _check_size(path.stat().st_size, path)
    name, packing = _unpacked_name(path), path.suffix.lower()
    if packing == ".zip":
        archive = stack.enter_context(zipfile.ZipFile(path))
        members = [m for m in archive.namelist() if m[-1] != "/" and _is_data(Path(m))]
        if len(members) != 1:
            raise UserError(f"it holds {len(members)} data files instead of one, so unpack it")
        name, source = Path(members[0]), stack.enter_context(archive.open(members[0]))
    elif packing in UNPACKERS:
        source = stack.enter_context(UNPACKERS[packing](path))
    else:
        return path
    unpacked = Path(stack.enter_context(TemporaryDirectory()), name.name)
    with unpacked.open("wb") as target:
        while block := source.read(2**22):
            _check_size(target.tell() + len(block), path)
            target.write(block)
    return unpacked


def _check_size(size: int, path: Path) -> None:
    limit = min(MAX_BYTES, max(SMALL_BYTES, MAX_RATIO * path.stat().st_size))
    if size > limit:
        raise UserError(f"its content is larger than the limit of {limit // 2**20:,} MiB")


def _blanked(frame: pd.DataFrame) -> pd.DataFrame:
    for place, (_, column) in enumerate(frame.items()):
        if column.dtype == "str":
            frame.isetitem(place, texts(column))
        elif column.dtype == object:
            blank = [isinstance(cell, str) and not cell.strip() for cell in column]
            frame.isetitem(place, column.mask(blank))
    return frame


def _tidy(frames: list[pd.DataFrame]) -> pd.DataFrame:
    frame = pd.concat(frames, ignore_index=True)
    columns: dict[str, pd.Series] = {}
    seen: Counter[str] = Counter()
    for place, (label, column) in enumerate(frame.items()):
        name = label.strip() or f"Unnamed: {place}"
        while (count := seen[column_key(name)]) > 0:
            seen[column_key(name)] += 1
            name = f"{name} ({count + 1})"
        seen[column_key(name)] += 1
        columns |= _narrowed(name, column) if column.dtype == object else {name: column}
    check_width(len(columns))
    return pd.DataFrame(columns, copy=False)


def _narrowed(name: str, column: pd.Series) -> dict[str, pd.Series]:
    """A column for each place of a vector of numbers; otherwise the narrowest type that fits."""
    cells = column.dropna()
    if len(cells) and all(isinstance(cell, list | np.ndarray) for cell in cells):
        with suppress(ValueError, TypeError):  # other lists stay as they are
            vectors = np.array(list(map(_nested, cells))).reshape(len(cells), -1)
            if vectors.size and not any(isinstance(cell, str) for cell in vectors[0]):
                check_width(vectors.shape[1])
                parts = pd.DataFrame(vectors.astype("float64"), cells.index).reindex(column.index)
                return {f"{name}[{place}]": part for place, part in parts.items()}
    whole = pd.api.types.infer_dtype(cells) == "integer"  # as floats, long ids would be rounded
    return {name: column if whole and column.hasnans else column.infer_objects()}


def _nested(cell: Any) -> Any:
    """Arrow gives a matrix as an array of arrays, which NumPy does not stack."""
    return list(map(_nested, cell)) if getattr(cell, "dtype", None) == "object" else cell
