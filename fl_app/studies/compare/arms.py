"""The networks of a comparison: federated, on pooled data, and at each client alone."""

from functools import partial

from fl_app.config.settings import Client
from fl_app.data.splits import Split
from fl_app.runtimes.local import grid_for
from fl_app.server.alone import Fit, Party
from fl_app.server.run import coordinate
from fl_app.server.summary import LABELS
from fl_app.studies.compare.entries import Entry
from fl_app.studies.compare.familiar import familiar
from fl_app.studies.compare.setup import Setup
from fl_app.studies.compare.trial import Trial
from fl_app.tasks.examples import Inputs
from fl_app.tasks.population import load_population


def federated(setup: Setup) -> list[Entry]:
    """The federated model, and what each client makes of it by fine-tuning."""
    settings = setup.federated
    outcome = coordinate(grid_for(settings), settings)
    model, result = outcome.model, outcome.result
    trial = Trial(setup, settings, load_population(settings), model.spec.agreed)
    inputs = trial.examples.inputs
    entry = trial.enter(
        "federated",
        partial(trial.trainer.logits, model.weights, inputs),
        model.spec.margin,
        method=f"{settings.strategy.name} with {_describe(settings.client)}",
        history=list(outcome.history),
        best_round=result["best_round"],
        capped=result["rounds"] - result["best_round"] < (settings.patience or 0),
        notes={name: result[name] for name in ("classes", "privacy")},
    )
    entries = [entry]
    for client in trial.alone:
        party = _party(trial, client, inputs)
        tuned = party.fit(model.weights, party.usual, keep_start=True)
        entries.append(_enter(trial, "fine_tuned", client, tuned, inputs))
    return entries


def centralized(setup: Setup) -> list[Entry]:
    return [_from_scratch(Trial.of(setup), "centralized", None)]


def local(setup: Setup) -> list[Entry]:
    trial = Trial.of(setup)
    return [_from_scratch(trial, "local", client) for client in trial.alone]


def _party(trial: Trial, client: int | None, scored: Inputs) -> Party:
    """One client's rows, or all. No chart shows a single client's curves."""
    return Party(
        trial.setup.plain,
        trial.trainer,
        trial.examples,
        scored,
        len(trial.schema.classes),
        trial.rows(Split.TRAIN, client),
        trial.rows(Split.VALIDATION, client),
        number=client or 0,
        curves=client is None,
    )


def _from_scratch(trial: Trial, arm: str, client: int | None) -> Entry:
    inputs = trial.examples.inputs
    if client is not None:
        inputs = familiar(trial.population.task, inputs, trial.rows(Split.TRAIN, client))
    party = _party(trial, client, inputs)
    if trial.population.clients > 1:
        found = party.best_fit(trial.start)
    else:  # client.* was then chosen for these very rows
        found = party.fit(trial.start, trial.settings.client)
    return _enter(trial, arm, client, found, inputs)


def _enter(trial: Trial, arm: str, client: int | None, found: Fit, inputs: Inputs) -> Entry:
    logits, setup = partial(trial.trainer.logits, found.weights, inputs), trial.setup
    waited = len(found.history) - found.best_round
    return trial.enter(
        arm,
        logits,
        trial.margin(logits, client),
        client,
        method=_describe(found.recipe),
        history=[
            {"round": round_} | {f"validation_{name}": metrics.get(name) for name in LABELS}
            for round_, metrics in enumerate(found.history, 1)
        ],
        best_round=found.best_round,
        capped=len(found.history) == setup.plain.rounds and waited < setup.patience,
    )


def _describe(recipe: Client) -> str:
    return f"{recipe.optimizer} at {recipe.lr:g}"
