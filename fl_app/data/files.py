"""Finding the data files that a path names, and unpacking them."""

import bz2
import glob
import gzip
import lzma
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from fl_app.data.formats import FORMATS, is_parquet, read_excel
from fl_app.data.mail_files import is_mail, mail_below, mail_root
from fl_app.errors import UserError

MAX_BYTES = 16 * 2**30
MAX_RATIO = 200  # of unpacked to packed size, for files that unpack to more than SMALL_BYTES
SMALL_BYTES = 2**25
UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, "zstd"),
}


def find_files(path: str) -> list[Path]:
    """One file, or those of a glob or a folder: its tables and Hive partitions, or its mail."""
    place = Path(path).expanduser()
    try:
        if place.is_file():
            return [place]
        if place.is_dir():
            found = [*place.iterdir(), *filter(partition_values, place.glob("*=*/**/*"))]
        else:
            found = list(map(Path, glob.iglob(str(place), recursive=True)))  # noqa: PTH207
        files = sorted(file for file in found if file.is_file() and _is_data(file, place.suffix))
        if all(file.suffix.lower() in (".txt", place.suffix, "") for file in files):
            mail = mail_below(place) if place.is_dir() else sorted(filter(is_mail, found))
            if mail:
                return mail
        _refuse_messages(files or sorted(place.glob("*/*")), path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if not files:
        hint = f"; for those in its subfolders, give {place / '**' / '*'}" if place.is_dir() else ""
        raise UserError(f"there is no data file at {path}{hint}")
    return files


def group_partitions(files: list[Path]) -> dict[Path, list[Path]]:
    """The files of each table: all mail, those below a Hive table's folder, or one by itself."""
    if len(files) > 1 and is_mail(files[0]):
        return {mail_root(files): files}
    roots: dict[Path, list[Path]] = {}
    for file in files:
        roots.setdefault(file.parents[len(partition_values(file))], []).append(file)
    tables: dict[Path, list[Path]] = {}
    for root, members in roots.items():
        if len({file.parent for file in members}) > 1:
            tables[root] = members
        else:
            tables |= {file: [file] for file in members}
    return tables


def partition_values(file: Path) -> dict[str, str | None]:
    """The columns that the `name=value` folders around a file stand for."""
    folders = takewhile(lambda folder: "=" in folder, reversed(file.parent.parts))
    pairs = [map(unquote, folder.split("=", 1)) for folder in folders]
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


def file_name(path: Path) -> str:
    """The name without its extensions: "bank a" for "bank a.csv.gz"."""
    inner = _unpacked_name(path)
    return inner.stem if inner.suffix.lower() in FORMATS else inner.name


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """The file itself or, if it is packed, a temporary copy of its content."""
    _check_size(path.stat().st_size, path)
    with ExitStack() as stack:
        file, packing = path, path.suffix.lower()
        if packing == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(path))
            members = [m for m in archive.namelist() if m[-1] != "/" and _is_data(Path(m))]
            if len(members) != 1:
                raise UserError(f"it holds {len(members)} data files instead of one, so unpack it")
            file = Path(stack.enter_context(TemporaryDirectory()), Path(members[0]).name)
            _copy(archive.open(members[0]), file, path)
        elif packing in UNPACKERS:
            file = Path(stack.enter_context(TemporaryDirectory()), path.stem)
            _copy(UNPACKERS[packing](path), file, path)
        if FORMATS.get(file.suffix.lower()) is read_excel and zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as book:
                _check_size(sum(member.file_size for member in book.infolist()), file)
        yield file


def _copy(source: Any, target: Path, packed: Path) -> None:
    with source, target.open("wb") as file:
        while block := source.read(2**22):
            _check_size(file.tell() + len(block), packed)
            file.write(block)


def _check_size(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise UserError(f"its content is larger than the limit of {MAX_BYTES // 2**20:,} MiB")
    if size > max(SMALL_BYTES, MAX_RATIO * path.stat().st_size):
        raise UserError(f"it unpacks to more than {MAX_RATIO} times its size; save it uncompressed")


def _is_data(file: Path, asked_for: str = "") -> bool:
    """Not a hidden, lock or marker file, a read-me note or a file of another format."""
    return (
        not file.name.startswith((".", "~$", "_SUCCESS", "_metadata", "_common_metadata"))
        and file_name(file).lower() not in ("readme", "license", "licence")
        and _unpacked_name(file).suffix.lower() in (*FORMATS, "", asked_for.lower())
    )


def _unpacked_name(path: Path) -> Path:
    return Path(path.stem if path.suffix.lower() in (*UNPACKERS, ".zip") else path.name)


def _refuse_messages(files: list[Path], path: str) -> None:
    """Corpora of mail and reviews often have a text file for each message."""
    texts = [file for file in files if file.suffix.lower() in (".txt", "")]
    sample = [file for file in texts[:20] if file.is_file() and not is_parquet(file)]
    if len(sample) > 2 and 2 * sum(map(_has_columns, sample)) < len(sample):
        raise UserError(
            f"{path} seems to hold a file for each message, which is read only if it has the "
            "headers of mail; put the messages in one table, with a text and a label column"
        )


def _has_columns(file: Path) -> bool:
    """Whether some separator occurs in nearly all of the first lines."""
    with file.open("rb") as opened:
        lines = [line for line in opened.readlines(2**14) if line.strip()]
    counts = [sum(mark in line for line in lines) for mark in b",;\t|"]
    equal_words = len({len(line.split()) for line in lines}) == 1
    return len(lines) > 1 and (max(counts) >= 0.8 * len(lines) or equal_words)
