"""The run folder."""

import csv
import io
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from fl_app.config.settings import Settings
from fl_app.errors import UserError


def cache_folder() -> Path:
    """Where this user's downloads and embeddings are kept between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "fl-app"


def state_folder() -> Path:
    """Where this user's state is kept, which must outlast the process and the current folder."""
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "fl-app"


def choose_folder(output: str | None, name: str) -> Path:
    """The folder for new results, which must not hold anything yet. It is not made here."""
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{secrets.token_hex(2)}"
    folder = Path(output or f"outputs/{stamp}").absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists; choose another output, or go on with resume=.")
    return folder


def with_folder(settings: Settings) -> Settings:
    """The settings with `output` chosen, unless they resume a run in its own folder."""
    if settings.resume and settings.resume == settings.output:
        return settings
    return settings.but(output=str(choose_folder(settings.output, settings.task.name)))


def write_config(settings: Settings, folder: Path) -> None:
    """Write config.yaml."""
    text = yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    write_atomically(folder / "config.yaml", text.encode())


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write it for people to read, whole or not at all."""
    write_atomically(path, json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def write_metrics(history: Sequence[dict[str, float | None]], folder: Path) -> None:
    """Write metrics.csv, with a row for each round."""
    text = io.StringIO()
    columns = dict.fromkeys(["round", "seconds", *(name for row in history for name in row)])
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    for row in history:
        writer.writerow({name: f"{value:.8g}" for name, value in row.items() if value is not None})
    write_atomically(folder / "metrics.csv", text.getvalue().encode())


def write_atomically(path: Path, content: bytes) -> None:
    """Write it durably, whole or not at all."""
    with drafted(path) as file:
        file.write(content)


def write_error(path: Path, error: OSError) -> UserError:
    """The sentence for a file that could not be written, such as on a full disk."""
    public = f"it cannot write {path.name} ({error.strerror})"
    return UserError(f"Cannot write {path}: {error.strerror}.", public)


@contextmanager
def drafted(path: Path) -> Iterator[BinaryIO]:
    """A failure or a crash leaves the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise write_error(path, error) from None
    finally:
        if draft.exists():
            draft.unlink()


def _sync_folder(folder: Path) -> None:
    """Without this, a power cut can undo a rename."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


@contextmanager
def drafted_folder(path: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `path` once it has been filled."""
    draft, old = (path.with_name(f".{path.name}.{ending}") for ending in ("part", "old"))
    try:
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        if path.exists():
            path.rename(old)
        draft.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise write_error(path, error) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
