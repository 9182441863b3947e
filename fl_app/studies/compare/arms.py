"""The arms of a comparison that fl-app's own learners train."""

from dataclasses import replace
from typing import Any

from fl_app.config.alone import candidates_alone, until_no_gain
from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.inference.model import Model
from fl_app.server import alone
from fl_app.server.alone import Fit
from fl_app.server.best import ALONE, FINE_TUNED, Options
from fl_app.server.outcome import Outcome
from fl_app.server.trivial import still_improving
from fl_app.studies.compare.entries import ARMS, Entry
from fl_app.studies.compare.federated import federate
from fl_app.studies.compare.setup import Setup
from fl_app.studies.compare.trial import Trial
from fl_app.tasks.population import load_population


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
    schema = alone.own_schema(settings, pooled, setup.classes)
    if schema is None:
        return []  # the federation fails too, and says why
    if trial.population.clients == 1:  # the run's settings were then chosen for these very rows
        fit = alone.train(settings, pooled, schema, alone.initial_model(settings))
    else:
        fit = alone.best_recipe(settings, pooled, schema)
    return [_enter(trial, "centralized", None, fit)]


def _train_alone(setup: Setup, trial: Trial, client: int, federated: Model) -> Fit | None:
    rows = len(trial.span(Split.TRAIN, client))
    chosen, *others = candidates_alone(trial.settings, len(federated.spec.agreed.classes))
    candidates = [setup.for_one_client(chosen, rows)]
    candidates += [until_no_gain(other, rows) for other in others]
    return alone.train_alone(candidates, trial.party(client), federated.spec.agreed)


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
