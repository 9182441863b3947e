"""The runs, comparisons, sweeps and audits below a folder."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple


class Listed(NamedTuple):
    """One folder of results."""

    name: str  # its path from the folder that was searched
    time: datetime  # when it was last written
    kind: str | None = None  # None while it is unfinished, and so has no report
    task: str | None = None
    data: str | None = None


def results_in(outputs: Path) -> list[Listed]:
    """The latest first. What lies within a result, such as a sweep's runs, is not listed."""
    found = []
    for parent, children, files in os.walk(outputs):
        marks = [name for name in ("result.json", "config.yaml") if name in files]
        if marks:
            children.clear()
            found.append(_listed(Path(parent, marks[0]), outputs))
    return sorted(found, key=lambda one: one.time, reverse=True)


def _listed(file: Path, outputs: Path) -> Listed:
    name = file.parent.relative_to(outputs).as_posix()
    time = datetime.fromtimestamp(file.lstat().st_mtime, UTC)
    try:
        result = json.loads(file.with_name("result.json").read_bytes())
        return Listed(name, time, result.get("kind", "run"), result.get("task"), result.get("data"))
    except (OSError, ValueError, AttributeError):
        return Listed(name, time)
