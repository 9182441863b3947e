"""Public data sets that are known by name and downloaded once. data/README.md gives the credit."""

import hashlib
import logging
import os
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from fl_app.errors import UserError
from fl_app.folder import cache_folder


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
