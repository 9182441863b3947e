"""A deployment as its server sees it: the sites and the runs."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from fl_app.deployment import kits, serving
from fl_app.runtimes import latest_facts, services
from fl_app.runtimes.flower.control import Run

_SAVING_SECONDS = 30  # that a stopped run gets to write its checkpoint


def status(kit: Path) -> dict[str, Any]:
    """The runs are those that go on and the latest training that has ended, oldest first."""
    config = kits.read_config(kit, "server")
    running = kits.is_running(kit)
    online: set[str] = set()
    runs: list[Run] = []
    if running:
        with serving.connection(kit).open() as control:
            online = {node.name for node in control.nodes() if node.status == "online"}
            runs = control.runs()
    ended = [run for run in runs if run.ended and not _facts(kit, run).get("check")]
    going_on = [run for run in runs if not run.ended]
    return {
        "role": "server",
        "address": config["address"],
        "running": running,
        "sites": [{"name": name, "online": name in online} for name in kits.site_keys(kit)],
        "runs": [_describe(kit, run) for run in [*ended[-1:], *going_on]],
    }


def stop(kit: Path, folder: Path | None = None) -> list[dict[str, Any]]:
    """Stop the run that writes to `folder`, or every run. Returns them once they have saved."""
    if not kits.is_running(kit):
        return []
    with serving.connection(kit).open() as control:
        runs = [run for run in control.runs() if not run.ended]
        if folder:
            runs = [run for run in runs if _facts(kit, run).get("folder") == str(folder)]
        for run in runs:
            control.stop(run.id)
        for run in runs:
            _await_exit(_facts(kit, run).get("process"))
        return [_describe(kit, control.run(run.id)) for run in runs]


def _describe(kit: Path, run: Run) -> dict[str, Any]:
    known = _facts(kit, run)
    _, done, total = known.get("progress", (None, None, None))
    return {
        "id": str(run.id),  # as `flwr list` shows it; too long for a number in JSON
        "status": run.status,
        "submitted": run.submitted,
        "folder": known.get("folder"),
        "round": done,
        "rounds": total,
        "waiting_for": [] if run.ended else known.get("waiting_for", []),
        "model_at": known.get("model_at"),
        "error": known.get("fatal"),
    }


def _facts(kit: Path, run: Run) -> dict[str, Any]:
    return latest_facts.read(latest_facts.of_run(kit / "state", run.id))


def _await_exit(process_id: int | None) -> None:
    if process_id is None:
        return
    deadline = time.monotonic() + _SAVING_SECONDS
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(process_id)
        while services.is_alive(process) and time.monotonic() < deadline:
            time.sleep(0.1)
