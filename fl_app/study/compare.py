"""Would federating help? Train every arm in every seed, and write down what came of it."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fl_app.data import sources
from fl_app.federation import tracking
from fl_app.federation.clients import describe
from fl_app.federation.folder import choose_folder, write_atomically, write_config, write_json
from fl_app.log import log
from fl_app.study.contest import Contest
from fl_app.study.curves import average
from fl_app.study.entries import ALL, ARMS, OWN, Entry
from fl_app.study.tables import write_table
from fl_app.study.tally import Tally, gap_closed
from fl_app.study.verdict import verdict
from fl_app.study.workers import side_by_side
from fl_app.tasks.population import Population

# By name, so that only the workers import PyTorch. The slowest come first.
_JOBS = ("arms:federated", "arms:local", "arms:centralized", "baselines:baselines")


def compare(contest: Contest) -> tuple[Path, dict[str, Any]]:
    """The finished comparison's folder and its result.json."""
    folder = choose_folder(contest.output, f"compare-{contest.plain.task.name}")
    tracking.check(contest.plain)
    population = contest.population
    entries = play(contest)
    figures = pd.DataFrame(
        [{"seed": entry.seed, "arm": entry.arm} | row for entry in entries for row in entry.figures]
    )
    result = _result(contest, population, entries, figures)

    write_config(contest.federated.but(output=str(folder)), folder)
    names = {client: population.name(client) for client in contest.alone}
    shown = figures[~figures["resampled"]].drop(columns="resampled")
    write_table(folder / "figures.csv", shown.assign(client=shown["client"].map(names)))
    write_atomically(folder / "curves.json", json.dumps(_curves(entries)).encode())
    for entry in entries:
        if entry.client is None and entry.best_round is not None:
            events = folder / "tensorboard" / entry.arm / f"seed {entry.seed}"
            tracking.write(contest.plain, entry.history, events)
    write_json(folder / "result.json", result)  # last, as it marks the comparison as finished
    return folder, result


def play(contest: Contest) -> list[Entry]:
    """Every arm in every seed, on all cores."""
    jobs = [
        (f"fl_app.study.{job}", contest.seeded(seed))
        for job in _JOBS
        for seed in contest.seeds
        if contest.alone or job != "arms:local"
    ]
    # A class that a notebook defines exists in no other process.
    targets = contest.plain.task.target, contest.plain.model.target
    here = any(target.startswith("__main__") for target in targets)
    entries = []
    log.info("training 0/%s", len(jobs))
    for done, found in enumerate(side_by_side(jobs, here), 1):
        entries += found
        log.info("training %s/%s", done, len(jobs))
    return sorted(entries, key=lambda e: (contest.seeds.index(e.seed), list(ARMS).index(e.arm)))


def _result(
    contest: Contest, population: Population, entries: list[Entry], figures: pd.DataFrame
) -> dict[str, Any]:
    settings, plain = contest.federated, contest.plain
    federated = next(entry for entry in entries if entry.arm == "federated")
    split, classes = plain.split, federated.notes["classes"]
    tally = Tally(figures, split.test / (1 - split.test - split.validation))
    metric = plain.select
    if metric == "loss" or metric not in figures or figures[metric].isna().all():
        metric = "auc" if "auc" in figures and figures["auc"].notna().any() else "accuracy"
    overall = tally.overall(ALL)
    per_client = tally.per_client(contest.alone, metric)
    result = {
        "format": 1,
        "kind": "comparison",
        "task": settings.task.name,
        "data": sources.describe(settings),
        "generated": sources.is_generated(settings),
        "rehearsal": population.artificial,
        "rows": population.pool.read,
        "clients": population.clients,
        "label": population.pool.roles.label,
        "classes": classes,
        "seeds": contest.seeds,
        "metric": metric,
        "budget": {name: rate for name, rate in dict(plain.threshold).items() if rate} or None,
        "privacy": federated.notes["privacy"],
        "handicaps": _handicaps(contest),
        **overall,
        "gap_closed": gap_closed(overall["differences"], metric),
        "own_rows": tally.overall(OWN) if contest.alone else None,
        "own_alerts": tally.alerts() if contest.alone and len(classes) == 2 else None,
        "per_client": [
            describe(population, client, tuple(classes)) | found
            for client, found in zip(contest.alone, per_client, strict=True)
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


def _handicaps(contest: Contest) -> list[str]:
    """The settings that burden the federated arm alone."""
    settings = contest.federated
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
