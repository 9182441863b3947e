"""Where a run's tables come from: the user's files or DataFrames, a public set or a generated one.

Nodes and workers are other processes, so the frames reach them as temporary Parquet files.
"""

import hashlib
import logging
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa

from fl_app.config.data import Layout
from fl_app.config.settings import Data, Settings
from fl_app.data import generated
from fl_app.data.decoding import UNICODE
from fl_app.data.files import file_name, find_files, group_partitions
from fl_app.data.harmonising import harmonised
from fl_app.data.reading import read_chunks, read_table, tidy
from fl_app.data.transactions import transactions
from fl_app.data.values import texts
from fl_app.errors import UserError
from fl_app.folder import cache_folder

_GENERATED = ("demo", "fedprox_synthetic", "transactions")

Frames: TypeAlias = pd.DataFrame | Mapping[Any, pd.DataFrame]

# Characters that a file's name cannot hold, or that would hide the file from the reader.
_UNSAFE = re.compile(r'[/\\:*?"<>|\x00-\x1f]|^[._~]')


@dataclass(frozen=True)
class Source:
    """Where a data set is published."""

    file: str
    url: str  # of the file itself, or of a zip that holds it
    sha256: str  # of the file


UCI = "https://archive.ics.uci.edu/static/public"
SOURCES = {
    "sms": Source(
        "SMSSpamCollection",
        f"{UCI}/228/sms+spam+collection.zip",
        "7d039a24a6083ed9ef0f806ebad56bbb976e3aeb8de05669173bfdc4996c239d",
    ),
    "bank_marketing": Source(
        "bank-additional-full.csv",
        f"{UCI}/222/bank+marketing.zip",
        "74adfc578bf77a7ff4bb1ba4a9f8709d9e3c6907342959c2c8416847e0afb4d8",
    ),
    "eshop": Source(
        "e-shop clothing 2008.csv",
        f"{UCI}/553/clickstream+data+for+online+shopping.zip",
        "fcc167bbd0badd4c9685bd8543097e318f8228e48075335db7cd781cee88115d",
    ),
    "helpdesk": Source(
        "helpdesk.csv",
        "https://raw.githubusercontent.com/verenich/ProcessSequencePrediction/"
        "9f51f9a30574a71465bb394a7ed82eee0338d10d/data/helpdesk.csv",
        "1306e06414481a1debd845ea760b5ce8331d087ddc67d7f7ec300b4bea3f41b7",
    ),
}


def fetch(name: str) -> Path:
    """The data set's file, downloaded if the data folder does not have it yet."""
    if name not in SOURCES:
        raise UserError(f"there is no data set called {name}; choose from {', '.join(SOURCES)}")
    source = SOURCES[name]
    path = _folder() / source.file
    if not path.exists():
        try:
            _download(source, path)
        except (OSError, zipfile.BadZipFile) as error:
            raise UserError(
                f"could not download dataset={name} ({type(error).__name__}); get '{source.file}' "
                f"from {source.url} and put it in {path.parent}, or name its folder in "
                "FL_APP_DATA_DIR"
            ) from error
    elif not _is_intact(path, source):
        raise UserError(
            f"{path} differs from the published file; delete it to download it again, "
            "or read it as your own file with data.path"
        )
    return path


def _folder() -> Path:
    return Path(os.environ.get("FL_APP_DATA_DIR") or cache_folder()).expanduser().absolute()


def _is_intact(file: Path, source: Source) -> bool:
    return hashlib.sha256(file.read_bytes()).hexdigest() == source.sha256


def _download(source: Source, path: Path) -> None:
    import pooch  # slow to import, and seldom needed

    pooch.get_logger().setLevel(logging.WARNING)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The file appears in one step, since several nodes may be fetching it at once.
    with TemporaryDirectory(dir=path.parent) as folder:
        download = Path(folder, PurePosixPath(source.url).name)
        pooch.HTTPDownloader(timeout=30)(source.url, download, None)
        files = [download]
        for file in files:  # the list grows, since a zip may hold further zips
            # Archives made on macOS hold a "._" file of metadata for each real one.
            if file.suffix == ".zip" and not file.name.startswith("._"):
                files += map(Path, pooch.Unzip()(str(file), "download", None))
        found = next((file for file in files if file.name == source.file), download)
        if not _is_intact(found, source):
            raise UserError(
                f"{source.url} no longer holds the expected '{source.file}'; "
                f"put a copy with the SHA-256 {source.sha256} in {path.parent}"
            )
        found.replace(path)


def is_generated(settings: Settings) -> bool:
    """Whether the rows are made up here, and come from no file."""
    return not settings.data.path and settings.dataset in _GENERATED


def describe(settings: Settings) -> str:
    """The data's name as users are shown it."""
    if settings.data.path:
        return Path(settings.data.path).name
    return f"{settings.dataset} (generated data)" if is_generated(settings) else settings.dataset


def identity(settings: Settings) -> object:
    """Differs whenever `tables` would give something else."""
    if is_generated(settings):
        cut = bool(settings.num_clients or settings.partition.name)
        return (
            settings.data,
            settings.dataset,
            cut,
            settings.dataset != "fedprox_synthetic" or settings.seed,
        )
    stamps = [(file, file.stat().st_mtime_ns, file.stat().st_size) for file in _files(settings)]
    return settings.data, stamps


def tables(settings: Settings, head: int | None = None) -> Iterator[tuple[str, pd.DataFrame, Data]]:
    """Each table with its name and the roles of its columns; with `head`, only its first chunk.

    A file's table has its `layout` in `attrs`.
    """
    data = settings.data.but(private=settings.dp.on)
    if not is_generated(settings):
        files = group_partitions(_files(settings))
        distinct = len({file_name(file) for file in files}) == len(files)
        shared = os.path.commonpath(list(files))
        for file, parts in files.items():
            name = file_name(file) if distinct else file.relative_to(shared).as_posix()
            if head:
                frame = next(read_chunks(file, data, head, parts))
            else:
                frame = read_table(file, data, parts)
            layout = frame.attrs.pop("layout", Layout())
            frame = harmonised(frame, data, name)
            frame.attrs["layout"] = layout
            is_guessed = not data.encoding and layout.encoding not in UNICODE
            yield name, frame, data.but(code_page=layout.encoding if is_guessed else None)
            del frame  # before the next is read
        return
    if settings.dataset == "demo":
        frame, roles = generated.demo(settings.task.name, data.size)
    elif settings.dataset == "transactions":
        frame, roles = transactions(data.size), {"client": "bank"}
    else:
        frame, roles = generated.fedprox_synthetic(settings.seed)
    if "client" in roles and (settings.num_clients or settings.partition.name):
        frame = frame.drop(columns=roles.pop("client"))
    roles = {role: name for role, name in roles.items() if not getattr(data, role)}
    yield describe(settings), frame, data.but(**roles)


def _files(settings: Settings) -> list[Path]:
    return find_files(settings.data.path) if settings.data.path else [fetch(settings.dataset)]


@contextmanager
def as_files(data: Frames) -> Iterator[Path]:
    """A `data.path` for one frame, or for a frame for each client, that lasts for the block."""
    with TemporaryDirectory(prefix="fl-app-") as temporary:
        if isinstance(data, Mapping):
            path = Path(temporary, "DataFrames")
            path.mkdir()
            _write_clients(data, path)
        else:
            path = Path(temporary, "DataFrame")
            path.mkdir()
            _write(data, path / "DataFrame.parquet", "data")
        yield path


def _write_clients(frames: Mapping[Any, pd.DataFrame], folder: Path) -> None:
    if not frames:
        raise UserError("data is an empty dict; give a DataFrame for each client.")
    for client, frame in frames.items():
        file = folder / f"{_UNSAFE.sub('-', str(client)) or '-'}.parquet"
        if file.exists():
            raise UserError(f'Two clients in data are called "{file.stem}"; rename one.')
        _write(frame, file, f'data["{client}"]')


def _write(frame: pd.DataFrame, file: Path, where: str) -> None:
    if not isinstance(frame, pd.DataFrame):
        raise UserError(
            f"{where} is a {type(frame).__name__}; give a pandas DataFrame, or a dict with one "
            "for each client."
        )
    frame = tidy(frame)
    for name in frame.columns[frame.dtypes == "object"]:
        try:
            pa.array(frame[name], from_pandas=True)
        except pa.ArrowException:  # a column of Parquet cannot mix numbers and text
            frame = frame.assign(**{name: texts(frame[name])})
    frame.to_parquet(file, index=False)
