"""The arms of a comparison that fl-app's own learners train."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from fl_app.config.alone import candidates_alone, until_no_gain
from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.inference.saved_model import Model
from fl_app.learners.evaluation import learner_at
from fl_app.learners.network.strategies import strategy_for
from fl_app.protocol.messages import Plan
from fl_app.protocol.shard import CLIENTS_FOLDER, Shard
from fl_app.runtimes.local import grid_for
from fl_app.server import one_party
from fl_app.server.best import ALONE, FINE_TUNED, Options
from fl_app.server.checkpoint import load_checkpoint
from fl_app.server.coordinator import coordinate
from fl_app.server.one_party import Fit
from fl_app.server.outcome import Outcome
from fl_app.server.trivial import still_improving
from fl_app.studies.compare.setup import Setup
from fl_app.studies.compare.trial import ARMS, Entry, Trial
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


def federation(setup: Setup) -> list[Entry]:
    """The federated model, and each client's models: alone, fine-tuned and the best of all."""
    outcome, logits, models = federate(setup.federated, setup.alone)
    settings = outcome.settings
    # Under DP the federation's task reads the rows in a way of its own.
    shared = Trial(settings, load_population(settings), setup.alone)
    plain = Trial(setup.plain, setup.population, setup.alone)
    federated = shared.enter(
        "federated",
        logits,
        outcome.model.spec.agreed,
        outcome.model.spec.margin,
        notes={name: outcome.result[name] for name in ("classes", "privacy")},
        **_training(outcome),
    )
    entries = [federated]
    for client in shared.clients:
        own = _train_alone(setup, plain, client, outcome.model)
        tuning = setup.for_one_client(settings, len(shared.span(Split.TRAIN, client)))
        options = Options.of(tuning, shared.party(client), models[client], own)
        by_origin = {FINE_TUNED: _enter(shared, "fine_tuned", client, options.fits[FINE_TUNED])}
        if own:
            by_origin[ALONE] = _enter(plain, "local", client, own)
        kept = by_origin.get(options.best) or _at_client(federated, client)
        best = replace(kept, arm="best", method=ARMS[kept.arm].lower(), capped=False)
        entries += [*by_origin.values(), best]
        if setup.saves_models:
            options.save_best(setup.best_folder(client))
    return entries


def unshared(setup: Setup) -> list[Entry]:
    """The federated model without `share_risk`, which tells what sharing adds."""
    settings = setup.federated.but(share_risk=False)
    outcome, logits, _ = federate(settings, clients=())
    spec = outcome.model.spec
    trial = Trial(settings, setup.population, setup.alone)
    return [trial.enter("unshared", logits, spec.agreed, spec.margin, **_training(outcome))]


def centralized(setup: Setup) -> list[Entry]:
    """The run's model, trained on everyone's rows."""
    settings = setup.plain
    trial = Trial(settings, setup.population, setup.alone)
    pooled = trial.party()
    schema = one_party.own_schema(settings, pooled, setup.classes)
    if schema is None:
        return []  # the federation fails too, and says why
    if trial.population.clients == 1:  # the run's settings were then chosen for these very rows
        fit = one_party.train(settings, pooled, schema, one_party.initial_model(settings))
    else:
        fit = one_party.best_recipe(settings, pooled, schema)
    return [_enter(trial, "centralized", None, fit)]


def _train_alone(setup: Setup, trial: Trial, client: int, federated: Model) -> Fit | None:
    rows = len(trial.span(Split.TRAIN, client))
    chosen, *others = candidates_alone(trial.settings, len(federated.spec.agreed.classes))
    candidates = [setup.for_one_client(chosen, rows)]
    candidates += [until_no_gain(other, rows) for other in others]
    return one_party.train_alone(candidates, trial.party(client), federated.spec.agreed)


def _enter(trial: Trial, arm: str, client: int | None, fit: Fit) -> Entry:
    """The entry of a model that one party has trained. `client` is None for pooled rows."""
    return trial.enter(
        arm,
        fit.model.logits(trial.test_rows),
        fit.model.spec.agreed,
        fit.model.spec.margin,
        client,
        method=_describe(fit.settings),
        history=list(fit.history),
        best_round=fit.choice.round,
        capped=still_improving(fit.history, fit.settings),
    )


def _training(outcome: Outcome) -> dict[str, Any]:
    """The fields of an `Entry` that say how a federated model was trained."""
    return {
        "method": _describe(outcome.settings, federated=True),
        "history": list(outcome.history),
        "best_round": outcome.result["best_round"],
        "capped": outcome.result["still_improving"],
    }


def _at_client(shared: Entry, client: int) -> Entry:
    """A shared model's entry, as if it were one client's."""
    rows = [row for row in shared.metrics if row["client"] in (None, client)]
    return replace(shared, client=client, metrics=[row | {"client": client} for row in rows])


def _describe(settings: Settings, federated: bool = False) -> str:
    name = settings.model.name
    if not settings.model.is_network:
        return name
    optimizer = f"{settings.client.optimizer} at {settings.client.lr:g}"
    if federated:
        return f"{name}, {settings.strategy.name} with {optimizer}"
    return f"{name}, {optimizer}"
