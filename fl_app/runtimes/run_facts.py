"""What a deployed run has last said of itself, such as its round, kept for `fl-app status`."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from fl_app.log import facts, log

_FOLDER = "run-facts"


def keep(home: Path, run_id: int) -> None:
    """From now on, keep the facts of this process's log records in the SuperLink's folder."""
    log.addHandler(_Keeper(_path(home, run_id)))
    log.setLevel(logging.DEBUG)  # the end of a wait is news to `status` alone


def read(home: Path, run_id: int) -> dict[str, Any]:
    """The latest value of each fact. There are none before the run has started."""
    try:
        return json.loads(_path(home, run_id).read_bytes())
    except (OSError, ValueError):
        return {}


def run_ids(home: Path) -> set[int]:
    """The runs that have ever started."""
    return {int(path.stem) for path in home.glob(f"{_FOLDER}/*.json")}


def _path(home: Path, run_id: int) -> Path:
    return home / _FOLDER / f"{run_id}.json"


class _Keeper(logging.Handler):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._facts: dict[str, Any] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if not facts(record):
            return
        self._facts |= facts(record)
        draft = self._path.with_suffix(".part")
        with suppress(OSError):  # a stale status is no reason to end a run
            draft.parent.mkdir(exist_ok=True)
            draft.write_text(json.dumps(self._facts))
            draft.replace(self._path)
