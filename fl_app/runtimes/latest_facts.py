"""What a deployed run or a site has last said of itself, kept in a file for `fl-app status`."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from fl_app.log import FACTS_LEVEL, facts, log


def keep(path: Path) -> None:
    """From now on, keep the latest value of each fact in this process's log records."""
    log.addHandler(_Keeper(path))
    log.setLevel(FACTS_LEVEL)  # some facts, such as the end of a wait, are not worth a line


def read(path: Path) -> dict[str, Any]:
    """The facts by name. There are none before the process has started."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}


def of_run(state: Path, run_id: int) -> Path:
    """A run's file in the state folder of the server's kit."""
    return state / "facts" / f"{run_id}.json"


def of_site(state: Path) -> Path:
    """A site's file in the state folder of its kit."""
    return state / "facts.json"


def run_ids(state: Path) -> set[int]:
    """The runs that have ever started on this server."""
    return {int(path.stem) for path in state.glob("facts/*.json")}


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
        with suppress(OSError):  # a stale status is no reason to stop working
            draft.parent.mkdir(exist_ok=True)
            draft.write_text(json.dumps(self._facts, default=str))
            draft.replace(self._path)
