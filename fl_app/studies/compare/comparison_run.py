"""Would federating help? Train every arm in every seed, and write down what came of it."""

import json
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd

from fl_app.data.writing import write_table
from fl_app.folder import write_atomically, write_config, write_json
from fl_app.log import log_progress
from fl_app.server import tracking
from fl_app.server.summary import Result
from fl_app.studies.compare.result import summarise
from fl_app.studies.compare.setup import Setup
from fl_app.studies.compare.trial import ARMS, Entry
from fl_app.studies.compare.workers import side_by_side
from fl_app.studies.curves import average

# By name, so that only the workers import the learners. The slowest come first.
_JOBS = ("arms:federation", "baselines:baselines", "arms:centralized")


def compare(setup: Setup) -> tuple[Path, Result]:
    """The finished comparison's folder and its result.json."""
    tracking.check(setup.plain)
    population = setup.population
    entries = train_arms(setup)
    rows = [{"seed": e.seed, "arm": e.arm} | row for e in entries for row in e.metrics]
    metrics = pd.DataFrame(rows)
    result = summarise(setup, population, entries, metrics)

    folder = setup.folder
    write_config(setup.federated.but(output=str(folder)), folder)
    names = {client: population.name(client) for client in setup.alone}
    measured = metrics[~metrics["resampled"]].drop(columns="resampled")
    write_table(folder / "figures.csv", measured.assign(client=measured["client"].map(names)))
    write_atomically(folder / "curves.json", json.dumps(_curves(entries)).encode())
    _track(setup, entries)
    write_json(folder / "result.json", result)  # last, as it marks the comparison as finished
    return folder, result


def train_arms(setup: Setup) -> list[Entry]:
    """Every arm in every seed, on all cores."""
    names = [*_JOBS, "arms:unshared"] if setup.federated.share_risk else _JOBS
    jobs = [
        (f"fl_app.studies.compare.{job}", setup.seeded(seed))
        for job in names
        for seed in setup.seeds
    ]
    # A class that a notebook defines exists in no other process.
    in_this_process = "__main__" in setup.federated.model_dump_json(exclude={"data", "overrides"})
    entries = []
    log_progress("training", 0, len(jobs))
    for done, found in enumerate(side_by_side(jobs, in_this_process), 1):
        entries += found
        log_progress("training", done, len(jobs))
    return sorted(entries, key=lambda e: (setup.seeds.index(e.seed), list(ARMS).index(e.arm)))


def _curves(entries: list[Entry]) -> dict[str, Any]:
    """Test curves averaged over an arm's models, and each shared model's validation history."""
    tested = {arm: [e.curves for e in entries if e.arm == arm and e.curves] for arm in ARMS}
    shared = [entry for entry in entries if entry.client is None and entry.history]
    return {
        "test": {arm: average(curves) for arm, curves in tested.items() if curves},
        "learning": [{"arm": e.arm, "seed": e.seed, "history": e.history} for e in shared],
    }


def _track(setup: Setup, entries: list[Entry]) -> None:
    """Hand the histories of the shared models to TensorBoard or MLflow."""
    for entry in entries:
        if entry.client is None and entry.best_round is not None:
            settings = setup.federated if entry.arm == "federated" else setup.plain
            settings = settings.but(seed=entry.seed)
            part = f"{entry.arm}/seed {entry.seed}"
            with tracking.tracked(settings, setup.folder, uuid4().hex, part) as tracker:
                tracker.catch_up(entry.history)
