"""What a finished run leaves: its model, its metrics and its files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fl_app.config.data import SHARED_ROLES
from fl_app.config.settings import Settings
from fl_app.data import sources
from fl_app.folder import write_atomically, write_json, write_metrics
from fl_app.inference.saved_model import Model
from fl_app.privacy.accounting import epsilon
from fl_app.privacy.protection import DifferentialPrivacy, protection_of
from fl_app.server.checkpoint import Agreement
from fl_app.server.federation import Federation
from fl_app.server.rounds import Choice
from fl_app.server.state import Row, State
from fl_app.server.trivial import still_improving
from fl_app.targets.class_scores import chance
from fl_app.targets.metrics import Scores
from fl_app.tasks.population import describe_largest, load_population
from fl_app.tasks.task import build

_BUDGETS = {"alert_rate", "false_positive_rate"}


@dataclass(frozen=True)
class Outcome:
    """A finished run."""

    settings: Settings  # with the model that was trained, which may not be the default after all
    model: Model
    result: dict[str, Any]
    history: tuple[Row, ...]
    test: Scores

    def save(self, folder: Path) -> None:
        """Write all of the run folder but its config and checkpoint."""
        self.model.save(folder / "model")
        write_metrics(self.history, folder)
        cells = np.flatnonzero(self.test.vector)
        sparse = {"cells": cells.tolist(), "values": self.test.vector[cells].tolist()}
        write_atomically(folder / "scores.json", json.dumps(sparse).encode())
        write_json(folder / "result.json", self.result)  # last, as it marks the run as finished


def summarise(
    federation: Federation, agreement: Agreement, state: State, choice: Choice, scored: bool
) -> dict[str, Any]:
    """The content of result.json. Unless `scored`, the sites have kept their exact counts."""
    settings, nodes = federation.plan.settings, federation.nodes
    classes = agreement.agreed.classes
    return describe_training(settings, classes, state.history, choice) | {
        "data": "the sites' own files" if nodes.deployed else sources.describe(settings),
        "generated": sources.is_generated(settings) and not nodes.deployed,
        "rows": round(agreement.census.read) if scored else None,
        "clients": sum(hello.clients for hello in nodes.hellos.values()),
        "sites": list(agreement.trainers) if nodes.deployed else None,
        "roles_at_sites": _roles_at_sites(federation) if nodes.deployed else None,
        "run": agreement.run if nodes.deployed and federation.protection.exact else None,
        "model_at": federation.model_at if nodes.deployed else None,
        "secure_sum": settings.secure_sum,
        "privacy": _privacy(federation, agreement, state.round, scored),
        "bytes_per_client": _traffic(state),
        "per_client": _per_client(settings, nodes.deployed, classes),
    }


def describe_training(
    settings: Settings, classes: tuple[str, ...], history: tuple[Row, ...], choice: Choice
) -> dict[str, Any]:
    """The part of result.json that a party alone has too. What only a federation has is empty."""
    return {
        "format": 3,
        "task": settings.task.name,
        "model": settings.model.name,
        "generated": False,
        "sites": None,
        "classes": list(classes),
        "threshold": float(chance(choice.margin)) if len(classes) == 2 else None,
        "budget": settings.threshold.model_dump(include=_BUDGETS, exclude_none=True) or None,
        "rounds": len(history),
        "best_round": choice.round,
        "still_improving": still_improving(history, settings),
        "rounds_to_target": _rounds_to_target(history, settings),
        "validation": choice.validation or None,
        "test": choice.test_metrics or None,
        "intervals": choice.intervals or None,
        "trivial_guess": choice.test.trivial_guess() or None,
        "refit": False,
        "secure_sum": False,
        "privacy": None,
        "bytes_per_client": None,
    }


def _roles_at_sites(federation: Federation) -> dict[str, dict[str, str]]:
    """What each site did, also where the run left it to them."""
    return {
        name: hello.roles.model_dump(include=set(SHARED_ROLES), exclude_none=True)
        for name, hello in federation.nodes.hellos.items()
    }


def _per_client(
    settings: Settings, deployed: bool, classes: tuple[str, ...]
) -> list[dict[str, Any]]:
    """Only where this process holds the data, and the run is not meant to hide who has what."""
    hidden = deployed or protection_of(settings).hides_parties
    if hidden or settings.runtime != "local":
        return []
    return describe_largest(load_population(settings), classes)


def _rounds_to_target(history: tuple[Row, ...], settings: Settings) -> int | None:
    if settings.target is None:
        return None
    sign = -1 if settings.select == "loss" else 1
    for number, row in enumerate(history, 1):
        value = row.get(f"validation_{settings.select}")
        if value is not None and sign * value >= sign * settings.target:
            return number
    return None


def _unit(federation: Federation) -> str:
    """What DP protects at every node."""
    settings = federation.plan.settings
    at_nodes = [protection_of(settings, hello.roles) for hello in federation.nodes.hellos.values()]
    units = {one.unit for one in at_nodes if isinstance(one, DifferentialPrivacy)}
    if "record" not in units:
        return units.pop()
    return "case" if build(settings.task).has_cases else "record"


def _privacy(
    federation: Federation, agreement: Agreement, rounds: int, scored: bool
) -> dict[str, Any] | None:
    if agreement.noise is None:
        return None
    dp = federation.plan.settings.dp
    releases = [*agreement.spent, agreement.noise.release(rounds)]
    return {
        "epsilon": epsilon(releases, dp.delta),
        "delta": dp.delta,
        "unit": _unit(federation),
        "releases": [release._asdict() for release in releases],
        "outside_budget": ["rows", "validation", "test"] if scored else [],
    }


def _traffic(state: State) -> dict[str, int]:
    """Array bytes for a client on a node of its own."""
    received, sent = state.traffic
    rounds = max(1, state.round)
    return {
        "received_per_round": round(received / rounds),
        "sent_per_round": round(sent / rounds),
        "received_in_total": round(received),
        "sent_in_total": round(sent),
    }
