"""From the entries of all seeds to a comparison's result.json."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from fl_app.data import sources
from fl_app.server.summary import Result
from fl_app.server.trivial import telling_metric
from fl_app.studies.compare.entries import ALL, ARMS, OWN, Entry
from fl_app.studies.compare.setup import Setup
from fl_app.studies.compare.statistics import Statistics, gap_closed
from fl_app.studies.compare.verdict import verdict
from fl_app.tasks.clients import describe
from fl_app.tasks.population import Population


def summarise(
    setup: Setup, population: Population, entries: list[Entry], metrics: pd.DataFrame
) -> Result:
    """`metrics` holds the entries' rows, with their seed and arm."""
    settings = setup.federated
    federated = next(entry for entry in entries if entry.arm == "federated")
    classes = federated.notes["classes"]
    split = settings.split
    statistics = Statistics(metrics, split.test / split.train)
    overall = statistics.overall(ALL)
    metric = _verdict_metric(settings.select, overall["arms"]["federated"])
    # A client trains alone unless its rows are too few for any input.
    clients = setup.alone if "local" in overall["arms"] else ()
    per_client = []
    for client, estimates in zip(clients, statistics.per_client(clients, metric), strict=True):
        about = describe(population, client, tuple(classes))
        per_client.append(about | _best_model(setup, client) | estimates)
    budget = {name: rate for name, rate in dict(settings.threshold).items() if rate}
    result = {
        "format": 2,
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
        "budget": budget or None,
        "privacy": federated.notes["privacy"],
        "handicaps": _handicaps(setup),
        **overall,
        "gap_closed": gap_closed(overall["differences"], metric),
        "own_rows": statistics.overall(OWN) if clients else None,
        "own_alerts": statistics.alerts() if clients and len(classes) == 2 else None,
        "per_client": per_client,
        "training": _training(setup, entries),
        "overrides": list(settings.overrides),
    }
    return {"verdict": verdict(result)} | result


def _verdict_metric(select: str, federated: Result) -> str:
    means = {name: estimate["mean"] for name, estimate in federated.items()}
    if means.get("mae") is not None:
        return "mae"
    if select != "loss" and means.get(select) is not None:
        return select
    if means.get("auc") is None:
        return "accuracy"
    return telling_metric(positives=(means["caught"] + means["missed"]) / means["rows"])


def _best_model(setup: Setup, client: int) -> dict[str, str | None]:
    folder = setup.best_folder(client)
    return {"best_model": folder.relative_to(setup.folder).as_posix() if folder.exists() else None}


def _handicaps(setup: Setup) -> list[str]:
    """The settings that burden the federated arm alone."""
    settings = setup.federated
    shares = {
        "stragglers": settings.stragglers,
        "dropouts": settings.dropouts,
        "attack.share": settings.attack.share,
    }
    handicaps = [f"{name}={share:g}" for name, share in shares.items() if share]
    if settings.dp.on:
        handicaps.insert(0, f"dp={settings.dp.name} at epsilon {settings.dp.epsilon:g}")
    return handicaps


def _training(setup: Setup, entries: list[Entry]) -> dict[str, Any]:
    plain = setup.plain
    trained = {arm: [e for e in entries if e.arm == arm and e.method] for arm in ARMS}
    return {
        "cap": plain.rounds,
        "patience": plain.patience,
        "select": plain.select,
        "init": bool(plain.init),
        "by_time": plain.data.fixes_test_rows,
        "arms": {arm: _how_trained(models) for arm, models in trained.items() if models},
    }


def _how_trained(models: list[Entry]) -> dict[str, Any]:
    rounds = [entry.best_round for entry in models if entry.best_round is not None]
    return {
        "models": len(models),
        "methods": dict(Counter(entry.method for entry in models).most_common()),
        "best_round": float(np.median(rounds)) if rounds else None,
        "capped": sum(entry.capped for entry in models),
    }
