"""A deployment as its server sees it: the sites and the runs."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from fl_app.deployment import kits, serving
from fl_app.runtimes import latest_facts, services
from fl_app.runtimes.flower.control import Run

_SAVING_SECONDS = 30  # that a stopped run gets to write its checkpoint


def status(kit: Path) -> dict[str, Any]:
    """`runs` has the latest training that has ended and those that go on, the oldest first."""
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
    earlier = ended[:-1] if running else _remembered(kit)
    return {
        "role": "server",
        "address": config["address"],
        "running": running,
        "sites": [{"name": name, "online": name in online} for name in kits.site_keys(kit)],
        "runs": [_describe(kit, run) for run in [*ended[-1:], *going_on]],
        "earlier_runs": [_describe(kit, run) for run in earlier],
    }


def stop(kit: Path, folder: Path | None = None, id: str | None = None) -> list[dict[str, Any]]:
    """Stop the run with this `folder` or `id`, or every run. Returns them once they have saved."""
    if not kits.is_running(kit):
        return []
    with serving.connection(kit).open() as control:
        runs = [run for run in control.runs() if not run.ended]
        if folder:
            runs = [run for run in runs if _facts(kit, run).get("folder") == str(folder)]
        if id:
            runs = [run for run in runs if str(run.id) == id]
        for run in runs:
            control.stop(run.id)
        for run in runs:
            _await_exit(_facts(kit, run).get("process"))
        return [_describe(kit, control.run(run.id)) for run in runs]


def has_agreed(run: dict[str, Any]) -> bool:
    """Whether a run's sites came to agree on a schema, so that it has a checkpoint."""
    return bool(run["folder"]) and Path(run["folder"], "config.yaml").exists()


def latest_folder(status: dict[str, Any]) -> Path | None:
    """That of the latest run in a `status` that `has_agreed`."""
    runs = [*status["earlier_runs"], *status["runs"]]
    return next((Path(run["folder"]) for run in reversed(runs) if has_agreed(run)), None)


def _remembered(kit: Path) -> list[Run]:
    """The trainings of a server that is down, from what each has last said of itself."""
    runs = []
    for run_id in latest_facts.run_ids(kit / "state"):
        path = latest_facts.of_run(kit / "state", run_id)
        known = latest_facts.read(path)
        if not known.get("folder"):
            continue
        ending = "completed" if Path(known["folder"], "result.json").exists() else "stopped"
        last_heard = datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat()
        runs.append(Run(run_id, "failed" if known.get("fatal") else ending, "", last_heard))
    return sorted(runs, key=lambda run: run.submitted)


def _describe(kit: Path, run: Run) -> dict[str, Any]:
    known = _facts(kit, run)
    _, done, total = known.get("progress", (None, None, None))
    return {
        "id": str(run.id),  # as `flwr list` shows it; too long for a number in JSON
        "name": Path(known.get("folder") or str(run.id)).name,
        "status": run.status,
        "goes_on": not run.ended,
        "submitted": run.submitted,
        "folder": known.get("folder"),
        "round": done,
        "rounds": total,
        "waiting_for": [] if run.ended else known.get("waiting_for", []),
        "unapproved": known.get("unapproved", []),  # when it last asked them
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
