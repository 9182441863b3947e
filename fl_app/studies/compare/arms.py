"""The learner's arms of a comparison: federated, on pooled data, and at each client alone."""

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.learners.learner import learner_class
from fl_app.runtimes.local import grid_for
from fl_app.server.alone import Fit, train_alone
from fl_app.server.run import coordinate
from fl_app.studies.compare.entries import Entry
from fl_app.studies.compare.setup import Setup
from fl_app.studies.compare.trial import Trial
from fl_app.tasks.population import load_population


def federated(setup: Setup) -> list[Entry]:
    """The federated model, and what each client makes of it by fine-tuning."""
    settings = setup.federated
    outcome = coordinate(grid_for(settings), settings)
    model, result = outcome.model, outcome.result
    trial = Trial(setup, settings, load_population(settings), model.spec.agreed)
    entry = trial.enter(
        "federated",
        trial.logits_of(model),
        model.spec.margin,
        method=f"{settings.strategy.name} with {_describe(settings)}",
        history=list(outcome.history),
        best_round=result["best_round"],
        capped=result["rounds"] - result["best_round"] < (settings.patience or 0),
        notes={name: result[name] for name in ("classes", "privacy")},
    )
    entries = [entry]
    plain = setup.plain.but(task=settings.task, model=settings.model)
    for client in trial.alone:
        own = trial.population.only(range(client, client + 1))
        usual = learner_class(plain).recipes_alone(plain, len(own.span(Split.TRAIN)))[:1]
        tuned = train_alone(plain, own, trial.schema.classes, usual, init=model)
        entries += _enter(trial, "fine_tuned", client, tuned)
    return entries


def centralized(setup: Setup) -> list[Entry]:
    """One model of everyone's rows."""
    return _from_scratch(Trial.of(setup), "centralized", None)


def local(setup: Setup) -> list[Entry]:
    """A model of each client's own rows."""
    trial = Trial.of(setup)
    return [entry for client in trial.alone for entry in _from_scratch(trial, "local", client)]


def _from_scratch(trial: Trial, arm: str, client: int | None) -> list[Entry]:
    settings, population = trial.settings, trial.population
    clients = range(population.clients) if client is None else range(client, client + 1)
    own = population.only(clients)
    recipes = learner_class(settings).recipes_alone(settings, len(own.span(Split.TRAIN)))
    if population.clients == 1:  # the run's settings were then chosen for these very rows
        recipes = recipes[-1:]
    fit = train_alone(settings, own, trial.schema.classes, recipes, trial.init)
    return _enter(trial, arm, client, fit)


def _enter(trial: Trial, arm: str, client: int | None, fit: Fit | None) -> list[Entry]:
    if fit is None:
        return []
    setup = trial.setup
    waited = len(fit.history) - fit.best_round
    entry = trial.enter(
        arm,
        trial.logits_of(fit.model),
        fit.model.spec.margin,
        client,
        method=_describe(fit.settings),
        history=list(fit.history),
        best_round=fit.best_round,
        capped=len(fit.history) == setup.plain.rounds and waited < setup.patience,
    )
    return [entry]


def _describe(settings: Settings) -> str:
    return f"{settings.client.optimizer} at {settings.client.lr:g}"
