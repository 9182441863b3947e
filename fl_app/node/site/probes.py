"""Limits on what a server can find out from whether a site fails.

Whether a file can be read under a run's settings, or a query be computed on it, depends on the
exact rows, and no noise covers that. An honest server causes few such events. So under DP the site
counts them, and past a limit it waits for its owner.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from fl_app.config.fields import Frozen
from fl_app.config.settings import Settings
from fl_app.node.site.stored import read_stored, write_stored
from fl_app.protocol.messages import Refusal

MOST_READINGS = 20
MOST_FAILURES = 3
_FILE = "probes.json"


class _Probes(Frozen):
    """Since the owner last approved a run."""

    readings: tuple[str, ...] = ()  # a hash of each way in which the file was to be read
    failures: int = 0  # of queries, while they were computed


def complaint(folder: Path) -> str | None:
    """Why the site with this folder must wait for its owner, if it must."""
    probes = _load(folder)
    if probes.failures >= MOST_FAILURES:
        return f"{probes.failures} of the server's queries have failed on its data"
    if len(probes.readings) >= MOST_READINGS:
        return f"the server has had its file read in {len(probes.readings)} different ways"
    return None


def count_reading(folder: Path, settings: Settings) -> None:
    """Note these settings before the file is read by them. The same ones tell nothing new."""
    way = settings.data.but(path=None).model_dump_json() + settings.task.model_dump_json()
    reading = hashlib.sha256(way.encode()).hexdigest()[:32]
    if reading in _load(folder).readings:  # as in every message of a run but its first
        return
    with _locked(folder):
        probes = _load(folder)
        write_stored(folder / _FILE, probes.but(readings=(*probes.readings, reading)))


@contextmanager
def counting_failure(folder: Path) -> Iterator[None]:
    """Note an error in this block. A `Refusal` is a rule's verdict, and no error."""
    try:
        yield
    except Refusal:
        raise
    except Exception:
        with _locked(folder):
            probes = _load(folder)
            write_stored(folder / _FILE, probes.but(failures=probes.failures + 1))
        raise


def forget(folder: Path) -> None:
    """Start counting anew."""
    with _locked(folder):
        (folder / _FILE).unlink(missing_ok=True)


def _load(folder: Path) -> _Probes:
    return read_stored(folder / _FILE, _Probes) or _Probes()


def _locked(folder: Path) -> FileLock:
    return FileLock(folder / ".probes.lock")
