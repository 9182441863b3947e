"""What a finished run leaves: its model, its figures and its files."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fl_app.config.settings import Settings
from fl_app.data import sources
from fl_app.folder import write_atomically, write_json, write_metrics
from fl_app.inference.model import Model
from fl_app.learners.network import schedule
from fl_app.privacy.accounting import epsilon
from fl_app.protocol.metrics import Scores
from fl_app.server.checkpoint import Row, State
from fl_app.server.rounds import Rounds
from fl_app.tasks.clients import describe_largest
from fl_app.tasks.population import load_population


@dataclass(frozen=True)
class Outcome:
    model: Model
    result: dict[str, Any]
    history: tuple[Row, ...]
    test: Scores

    def save(self, folder: Path) -> None:
        self.model.save(folder / "model")
        write_metrics(self.history, folder)
        cells = np.flatnonzero(self.test.vector)
        sparse = {"cells": cells.tolist(), "values": self.test.vector[cells].tolist()}
        write_atomically(folder / "scores.json", json.dumps(sparse).encode())
        write_json(folder / "result.json", self.result)  # last, as it marks the run as finished


def summarise(rounds: Rounds, state: State, model: Model, test: Scores) -> dict[str, Any]:
    """The content of result.json."""
    settings, terms, federation = rounds.settings, rounds.terms, rounds.federation
    classes, margin = terms.agreed.classes, model.spec.margin
    return {
        "format": 1,
        "task": settings.task.name,
        "data": "the sites' own files" if federation.deployed else sources.describe(settings),
        "generated": sources.is_generated(settings) and not federation.deployed,
        "rows": round(terms.census.read) if rounds.scored else None,
        "clients": sum(hello.clients for hello in federation.hellos.values()),
        "sites": list(federation.hellos) if federation.deployed else None,
        "classes": list(classes),
        "threshold": (1 + math.tanh(margin / 2)) / 2 if len(classes) == 2 else None,
        "rounds": state.round,
        "best_round": state.best.round if state.best else state.round,
        "rounds_to_target": _rounds_to_target(state.history, settings),
        "validation": state.best and state.best.figures,
        "test": test.metrics(margin) or None,
        "secure_sum": settings.secure_sum,
        "privacy": _privacy(rounds, state, model),
        "bytes_per_client": _traffic(rounds, state),
        "per_client": _per_client(rounds),
    }


def _per_client(rounds: Rounds) -> list[dict[str, Any]]:
    """Only where this process holds the data, and the run is not meant to hide who has what."""
    settings = rounds.settings
    hidden = rounds.federation.deployed or settings.secure_sum or settings.dp.on
    if hidden or settings.runtime != "local":
        return []
    return describe_largest(load_population(settings), rounds.terms.agreed.classes)


def _rounds_to_target(history: tuple[Row, ...], settings: Settings) -> int | None:
    sign = -1 if settings.select == "loss" else 1
    for number, row in enumerate(history, 1):
        value = row.get(f"validation_{settings.select}")
        target = settings.target
        if value is not None and target is not None and sign * value >= sign * target:
            return number
    return None


def _privacy(rounds: Rounds, state: State, model: Model) -> dict[str, Any] | None:
    dp, noise = rounds.settings.dp, rounds.terms.noise
    if noise is None:
        return None
    return {
        "epsilon": epsilon([*rounds.terms.spent, *noise.releases(state.round)], dp.delta),
        "delta": dp.delta,
        "unit": "case" if dp.name == "record" and model.task.has_cases else dp.name,
        "releases": [r._asdict() for r in (*rounds.terms.spent, *noise.releases(state.round))],
        "outside_budget": ["rows", "validation", "test"] if rounds.scored else [],
    }


def _traffic(rounds: Rounds, state: State) -> dict[str, int]:
    """Array bytes for a client on a node of its own: float32 comes in, 64-bit sums go out."""
    settings, trainers = rounds.settings, sum(rounds.terms.trainers.values())
    scored = sum("validation_loss" in row for row in state.history) / state.round
    received = state.weights.nbytes
    # A robust strategy gets the client's own update beside the sum.
    updates = 1 + settings.strategy.robust * schedule.cohort_size(settings, trainers) / trainers
    sent = 8 * (
        updates * len(state.weights) + scored * Scores.size(len(rounds.terms.agreed.classes))
    )
    return {
        "received_per_round": received,
        "sent_per_round": round(sent),
        "received_in_total": round(received * state.round),
        "sent_in_total": round(sent * state.round),
    }
