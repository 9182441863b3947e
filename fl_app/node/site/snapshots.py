"""Copies of a site's files, so that a run keeps the rows that it began with."""

import glob
import hashlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

from fl_app.data.files import find_files
from fl_app.errors import UserError
from fl_app.folder import write_error

_FOLDER = "snapshots"
_ATTEMPTS = 3


def take(site_folder: Path, path: str) -> str:
    """Copy the files of a `data.path`, and return the copy's name. Equal copies are one."""
    root = site_folder / _FOLDER
    try:
        root.mkdir(mode=0o700, exist_ok=True)
        for _ in range(_ATTEMPTS):
            with TemporaryDirectory(dir=root) as draft:
                before = _stamps(path)
                name = _copy(list(before), Path(draft, "rows"))
                if _stamps(path) != before:
                    continue
                if not (root / name).exists():
                    Path(draft, "rows").rename(root / name)
                return name
    except OSError as error:
        raise write_error(root, error) from None
    busy = "is being written; try again when it is complete"
    raise UserError(f"{path} {busy}.", public=f"its file {busy}")


def path_in(site_folder: Path, name: str, path: str) -> str | None:
    """The `data.path` that finds in a copy what `path` found. None if the copy has gone."""
    copy = (site_folder / _FOLDER / name).absolute()
    if not copy.exists():
        return None
    found = _within(copy, path)
    return str(found if found.exists() else _within(Path(glob.escape(str(copy))), path))


def keep_only(site_folder: Path, names: Collection[str]) -> None:
    """Delete every other copy."""
    for copy in site_folder.glob(f"{_FOLDER}/*"):
        if copy.name not in names:
            shutil.rmtree(copy)


def _copy(files: list[Path], target: Path) -> str:
    """Folders keep their names, which may stand for columns. Returns a hash of the whole."""
    digest = hashlib.sha256()
    for file in files:
        copy = _within(target, file)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
        with copy.open("rb") as content:
            digest.update(os.fsencode(file) + hashlib.file_digest(content, "sha256").digest())
            os.fsync(content.fileno())
    return digest.hexdigest()[:32]


def _within(folder: Path, path: Path | str) -> Path:
    return folder / os.path.normpath(path).lstrip("/")


def _stamps(path: str) -> dict[Path, tuple[int, int]]:
    return {file: (file.stat().st_mtime_ns, file.stat().st_size) for file in find_files(path)}
