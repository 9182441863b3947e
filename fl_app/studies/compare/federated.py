"""A comparison's federated run, in which each client may have a model of its own."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.inference.model import Model
from fl_app.learners.evaluation import learner_at
from fl_app.learners.network.strategies import strategy_for
from fl_app.protocol.messages import Plan
from fl_app.protocol.shard import Shard
from fl_app.protocol.store import CLIENTS_FOLDER
from fl_app.runtimes.local import grid_for
from fl_app.server.checkpoint import load_checkpoint
from fl_app.server.outcome import Outcome
from fl_app.server.run import coordinate
from fl_app.tasks.population import load_population


class Federated(NamedTuple):
    """What the federation gives its clients."""

    outcome: Outcome
    logits: np.ndarray  # (test rows, classes), each row by the model that its client gets
    models: dict[int, Model]  # of the clients that were asked for


def federate(settings: Settings, clients: Sequence[int]) -> Federated:
    """Train, and fetch the models of these clients."""
    if settings.model.is_network and strategy_for(settings).is_personal:
        with TemporaryDirectory(prefix="fl-app-") as folder:
            return _with_personal_models(settings, clients, Path(folder))
    outcome = coordinate(grid_for(settings), settings)
    population = load_population(outcome.settings)
    logits = outcome.model.logits(population.rows.take(population.span(Split.TEST)))
    return Federated(outcome, logits, dict.fromkeys(clients, outcome.model))


def _with_personal_models(settings: Settings, clients: Sequence[int], folder: Path) -> Federated:
    outcome = coordinate(grid_for(settings), settings.but(output=str(folder), tracking="none"))
    agreement, state = load_checkpoint(folder)
    last_is_best = outcome.result["best_round"] == state.round
    chosen = state.arrays if last_is_best else state.best_arrays

    # One node with every client reads the state that the run's nodes have left.
    population = load_population(settings)
    trainers = {"all": sum(agreement.trainers.values())}
    plan = Plan(settings=settings, run=agreement.run, trainers=trainers, agreed=agreement.agreed)
    shard = Shard("all", plan, population, range(population.clients), folder / CLIENTS_FOLDER)
    learner = learner_at(shard)
    modules = learner.personal_models(chosen, shard, clients)
    models = {}
    for client, module in zip(clients, modules, strict=True):
        models[client] = Model(outcome.model.spec, module)
    logits = learner.logits(chosen, shard, shard.rows(Split.TEST))
    return Federated(replace(outcome, settings=outcome.settings.but(output=None)), logits, models)
