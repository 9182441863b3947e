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
from fl_app.errors import UserError
from fl_app.inference.saved_model import Model
from fl_app.learners.network.strategies import strategy_for
from fl_app.learners.node_evaluation import learner_at
from fl_app.privacy.protection import protection_of
from fl_app.protocol.messages import Plan
from fl_app.protocol.shard import CLIENTS_FOLDER, Shard
from fl_app.runtimes.local import grid_for
from fl_app.server import one_party
from fl_app.server.checkpoint import load_checkpoint
from fl_app.server.coordinator import coordinate
from fl_app.server.one_party import Fit
from fl_app.server.outcome import Outcome
from fl_app.server.party import Party, PartyModel
from fl_app.server.trivial import still_improving
from fl_app.studies.compare.party_folder import save_party_model
from fl_app.studies.compare.setup import Setup
from fl_app.studies.compare.trial import Entry, Trial
from fl_app.tasks.population import load_population


class Federated(NamedTuple):
    """What the federation gives its clients."""

    outcome: Outcome
    logits: np.ndarray  # (test rows, classes), each row by the model that its client gets
    models: dict[int, Model]  # of the clients that were asked for


def federate(settings: Settings, trial: Trial) -> Federated:
    """Train, and score the trial's test rows."""
    if settings.model.is_network and strategy_for(settings).is_personal:
        with TemporaryDirectory(prefix="fl-app-") as folder:
            return _with_personal_models(settings, trial.clients, Path(folder))
    outcome = coordinate(grid_for(settings), settings)
    models = dict.fromkeys(trial.clients, outcome.model)
    return Federated(outcome, trial.logits(outcome.model), models)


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
    """The federated model, and each client's: alone, blended with it, and after a deployment."""
    trial = Trial(setup.plain, setup.population, setup.alone)
    outcome, logits, models = federate(_before_held_out_rows(setup.federated, trial), trial)
    spec = outcome.model.spec
    private, error = _rehearse_deployment(setup, trial)
    notes = {name: outcome.result[name] for name in ("classes", "privacy")}
    rehearsal = {"privacy": private and private.result["privacy"], "error": error}
    notes["deployment"] = rehearsal if setup.deployed else None
    training = _training(outcome)
    entries = [trial.enter("federated", logits, spec.agreed, spec.margin, notes=notes, **training)]
    for client in trial.clients:
        shared = replace(outcome, model=models[client])
        entries += _at_client(setup, trial, client, shared, private.model if private else None)
    return entries


def _at_client(
    setup: Setup, trial: Trial, client: int, shared: Outcome, private: Model | None
) -> list[Entry]:
    """One client's entries. All of them share its lone model."""
    classes, rows = shared.model.spec.agreed.classes, len(trial.span(Split.TRAIN, client))
    chosen, *others = candidates_alone(setup.plain, len(classes), rows)
    candidates = [setup.for_one_client(chosen, rows)]
    candidates += [until_no_gain(other, rows) for other in others]
    party = Party(trial.party(client), candidates)

    is_exact = protection_of(shared.settings).exact
    tuning = setup.for_one_client(shared.settings, rows) if is_exact else None
    made = party.model_with(shared.model, tuning)
    entries = [_enter_blend(trial, "best", client, made)]
    if private:
        entries.append(_enter_blend(trial, "deployed", client, party.model_with(private)))
    elif not is_exact:
        entries.append(replace(entries[0], arm="deployed"))
    for arm, fit in {"local": party.alone(classes), "fine_tuned": made.fine_tuned}.items():
        if fit:
            entries.append(_enter(trial, arm, client, fit))
            trial.forget(fit.model)
    if setup.saves_models:
        save_party_model(made, party.population, shared.settings, setup.best_folder(client))
    return entries


def _rehearse_deployment(setup: Setup, trial: Trial) -> tuple[Outcome | None, str | None]:
    """The private run of a default deployment, or else why it would stop."""
    if not isinstance(setup.deployed, Settings):
        return None, setup.deployed
    settings = _before_held_out_rows(setup.deployed, trial)
    try:
        return coordinate(grid_for(settings), settings), None
    except UserError as error:
        return None, str(error)


def _before_held_out_rows(settings: Settings, trial: Trial) -> Settings:
    """A private run has one date for all. It must come before every client's validation rows."""
    times = trial.population.times()
    is_given = settings.split.is_declared or settings.data.split
    if protection_of(settings).exact or times is None or is_given:
        return settings
    validation, test = (times[trial.span(split)].min() for split in (Split.VALIDATION, Split.TEST))
    starts = {"validation_from": min(validation, np.nextafter(test, -np.inf)), "test_from": test}
    return settings.but(split=settings.split.but(**{k: float(v) for k, v in starts.items()}))


def unshared(setup: Setup) -> list[Entry]:
    """The federated model without `share_risk`, which tells what sharing adds."""
    trial = Trial(setup.plain, setup.population, setup.alone)
    settings = _before_held_out_rows(setup.federated.but(share_risk=False), trial)
    outcome, logits, _ = federate(settings, trial)
    spec = outcome.model.spec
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


def _enter_blend(trial: Trial, arm: str, client: int, made: PartyModel) -> Entry:
    spec = made.model.spec
    method = " and ".join(part.spec.model.name for _, part in made.model.parts)
    return trial.enter(
        arm, trial.logits(made.model), spec.agreed, spec.margin, client, method=method
    )


def _enter(trial: Trial, arm: str, client: int | None, fit: Fit) -> Entry:
    """The entry of a model that one party has trained. `client` is None for pooled rows."""
    return trial.enter(
        arm,
        trial.logits(fit.model),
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


def _describe(settings: Settings, federated: bool = False) -> str:
    name = settings.model.name
    if not settings.model.is_network:
        return name
    optimizer = f"{settings.client.optimizer} at {settings.client.lr:g}"
    if federated:
        return f"{name}, {settings.strategy.name} with {optimizer}"
    return f"{name}, {optimizer}"
