"""What a site keeps of each run: its settings, its code hash and a list of its answers."""

import hashlib
import json
import time
from pathlib import Path

from fl_app.config.older_formats import fingerprinted_reading
from fl_app.config.settings import Settings
from fl_app.data import sources
from fl_app.data.files import find_files
from fl_app.folder import write_error, write_json
from fl_app.log import log
from fl_app.node.site.policy import Site
from fl_app.node.site.stored import now
from fl_app.protocol.messages import Plan, Refusal, code_hash
from fl_app.protocol.query import Query
from fl_app.tasks.population import remember

RELEASES = "releases.jsonl"  # in a run's folder: a line for each noised answer


def snapshot_of(folder: Path) -> tuple[str, str] | None:
    """The name of the copy of a run's rows, and the `data.path` that was copied."""
    path = folder / "run.json"
    copy = json.loads(path.read_bytes()).get("snapshot") if path.exists() else None
    return (copy[0], copy[1]) if copy else None


def enter(site: Site, plan: Plan, settings: Settings, snapshot: tuple[str, str]) -> None:
    """Record a new run. One that is known may go on only with the data that it began with."""
    path = site.run_folder(plan.run) / "run.json"
    known = json.loads(path.read_bytes()) if path.exists() else None
    format_ = known["format"] if known else 2
    key = sources.identity(settings), format_
    fingerprint = remember(f"fingerprint of {site.name}", key, lambda: _digest(settings, format_))
    if known and known["fingerprint"] != fingerprint:
        raise Refusal("its data has changed since this run began; start anew, perhaps with init=")
    settings = settings.but(data=settings.data.but(path=snapshot[1]))
    start = {"code": code_hash(), "settings": settings.model_dump(mode="json")}
    starts = known["starts"] if known else []
    is_new_copy = snapshot_of(path.parent) != snapshot
    if is_new_copy or not start.items() <= starts[-1].items():
        starts.append({"time": time.strftime("%Y-%m-%dT%H:%M:%S%z"), **start})
        record = {"format": format_, "fingerprint": fingerprint, "snapshot": snapshot}
        write_json(path, record | {"starts": starts})
        log.debug("Run %s: code %s, settings %s", plan.run, code_hash(), settings.model_dump_json())


def note_release(site: Site, plan: Plan, query: Query, numbers: int, deviation: float) -> None:
    """Add a line to the run's list of answers. `deviation` is that of this site's own noise."""
    line = {
        "time": now().isoformat(),
        "query": type(query).__name__,
        "numbers": numbers,
        "noise": deviation,
    }
    path = site.run_folder(plan.run) / RELEASES
    try:
        with path.open("a") as file:
            file.write(json.dumps(line) + "\n")
    except OSError as error:
        raise write_error(path, error) from None


def _digest(settings: Settings, format_: int) -> str:
    """Of the files' bytes and of how they are read. They may move."""
    reading = fingerprinted_reading(settings.data.but(path=None), format_)
    digest = hashlib.sha256(reading.encode())
    for path in find_files(str(settings.data.path)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
