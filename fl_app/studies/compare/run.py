"""Would federating help? Train every arm in every seed, and write down what came of it."""

import json
from collections import Counter
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd

from fl_app.data import sources
from fl_app.folder import choose_folder, write_atomically, write_config, write_json
from fl_app.log import log
from fl_app.reports.curves import average
from fl_app.reports.verdict import verdict
from fl_app.server import tracking
from fl_app.studies.compare.entries import ALL, ARMS, OWN, Entry
from fl_app.studies.compare.setup import Setup
from fl_app.studies.compare.statistics import Statistics, gap_closed
from fl_app.studies.compare.workers import side_by_side
from fl_app.studies.tables import write_table
from fl_app.tasks.clients import describe
from fl_app.tasks.population import Population

# By name, so that only the workers import PyTorch. The slowest come first.
_JOBS = ("arms:federated", "arms:local", "arms:centralized", "baselines:baselines")


def compare(setup: Setup) -> tuple[Path, dict[str, Any]]:
    """The finished comparison's folder and its result.json."""
    folder = choose_folder(setup.output, f"compare-{setup.plain.task.name}")
    tracking.check(setup.plain)
    population = setup.population
    entries = play(setup)
    metrics = pd.DataFrame(
        [{"seed": entry.seed, "arm": entry.arm} | row for entry in entries for row in entry.metrics]
    )
    result = _result(setup, population, entries, metrics)

    write_config(setup.federated.but(output=str(folder)), folder)
    names = {client: population.name(client) for client in setup.alone}
    shown = metrics[~metrics["resampled"]].drop(columns="resampled")
    write_table(folder / "figures.csv", shown.assign(client=shown["client"].map(names)))
    write_atomically(folder / "curves.json", json.dumps(_curves(entries)).encode())
    for entry in entries:
        if entry.client is None and entry.best_round is not None:
            arm = setup.federated if entry.arm == "federated" else setup.plain
            part = f"{entry.arm}/seed {entry.seed}"
            with tracking.tracked(arm.but(seed=entry.seed), folder, uuid4().hex, part) as tracker:
                tracker.catch_up(entry.history)
    write_json(folder / "result.json", result)  # last, as it marks the comparison as finished
    return folder, result


def play(setup: Setup) -> list[Entry]:
    """Every arm in every seed, on all cores."""
    jobs = [
        (f"fl_app.studies.compare.{job}", setup.seeded(seed))
        for job in _JOBS
        for seed in setup.seeds
        if setup.alone or job != "arms:local"
    ]
    # A class that a notebook defines exists in no other process.
    targets = setup.plain.task.target, setup.plain.model.target
    here = any(target.startswith("__main__") for target in targets)
    entries = []
    log.info("training 0/%s", len(jobs))
    for done, found in enumerate(side_by_side(jobs, here), 1):
        entries += found
        log.info("training %s/%s", done, len(jobs))
    return sorted(entries, key=lambda e: (setup.seeds.index(e.seed), list(ARMS).index(e.arm)))


def _result(
    setup: Setup, population: Population, entries: list[Entry], metrics: pd.DataFrame
) -> dict[str, Any]:
    settings, plain = setup.federated, setup.plain
    federated = next(entry for entry in entries if entry.arm == "federated")
    split, classes = plain.split, federated.notes["classes"]
    statistics = Statistics(metrics, split.test / (1 - split.test - split.validation))
    metric = plain.select
    if metric == "loss" or metric not in metrics or metrics[metric].isna().all():
        metric = "auc" if "auc" in metrics and metrics["auc"].notna().any() else "accuracy"
    overall = statistics.overall(ALL)
    per_client = statistics.per_client(setup.alone, metric)
    result = {
        "format": 1,
        "kind": "comparison",
        "task": settings.task.name,
        "data": sources.describe(settings),
        "generated": sources.is_generated(settings),
        "rehearsal": population.artificial,
        "rows": population.dataset.read,
        "clients": population.clients,
        "label": population.dataset.roles.label,
        "classes": classes,
        "seeds": setup.seeds,
        "metric": metric,
        "budget": {name: rate for name, rate in dict(plain.threshold).items() if rate} or None,
        "privacy": federated.notes["privacy"],
        "handicaps": _handicaps(setup),
        **overall,
        "gap_closed": gap_closed(overall["differences"], metric),
        "own_rows": statistics.overall(OWN) if setup.alone else None,
        "own_alerts": statistics.alerts() if setup.alone and len(classes) == 2 else None,
        "per_client": [
            describe(population, client, tuple(classes)) | found
            for client, found in zip(setup.alone, per_client, strict=True)
        ],
        "training": {
            "cap": plain.rounds,
            "patience": plain.patience,
            "select": plain.select,
            "init": bool(plain.init),
            "by_time": bool(plain.data.time),
            "arms": _training(entries),
        },
        "overrides": list(settings.overrides),
    }
    return {"verdict": verdict(result)} | result


def _handicaps(setup: Setup) -> list[str]:
    """The settings that burden the federated arm alone."""
    settings = setup.federated
    shares = {"stragglers": settings.stragglers, "dropouts": settings.dropouts}
    shares["attack.share"] = settings.attack.share
    private = (
        [f"dp={settings.dp.name} at epsilon {settings.dp.epsilon:g}"] if settings.dp.on else []
    )
    return private + [f"{name}={share:g}" for name, share in shares.items() if share]


def _training(entries: list[Entry]) -> dict[str, Any]:
    trained = {arm: [e for e in entries if e.arm == arm and e.method] for arm in ARMS}
    return {
        arm: {
            "models": len(models),
            "methods": dict(Counter(entry.method for entry in models).most_common()),
            "best_round": None
            if models[0].best_round is None
            else float(np.median([entry.best_round or 0 for entry in models])),
            "capped": sum(entry.capped for entry in models),
        }
        for arm, models in trained.items()
        if models
    }


def _curves(entries: list[Entry]) -> dict[str, Any]:
    """Test curves averaged over an arm's models, and each shared model's validation history."""
    tested = {arm: [e.curves for e in entries if e.arm == arm and e.curves] for arm in ARMS}
    shared = [entry for entry in entries if entry.client is None and entry.history]
    return {
        "test": {arm: average(curves) for arm, curves in tested.items() if curves},
        "learning": [{"arm": e.arm, "seed": e.seed, "history": e.history} for e in shared],
    }
