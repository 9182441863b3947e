"""The networks of a comparison: federated, on pooled data, and at each client alone."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fl_app.data.splits import Part
from fl_app.federation.metrics import MAX_LOSS, merit
from fl_app.federation.server import coordinate
from fl_app.federation.summary import LABELS
from fl_app.runtimes.local import grid_for
from fl_app.settings import Client
from fl_app.study.contest import Contest
from fl_app.study.entries import Entry
from fl_app.study.familiar import familiar
from fl_app.study.trial import Trial
from fl_app.tasks.examples import Inputs
from fl_app.tasks.population import load_population
from fl_app.training.cohort import Cohort

# What one party would try by itself, whatever the federation's settings are.
USUAL = Client(optimizer="adam", lr=0.003, batch_size=128, epochs=1, clip=5.0)
_MIN_STEPS = 8  # between two validations; fewer would starve a small client under the cap


@dataclass(frozen=True, eq=False)
class Fit:
    weights: np.ndarray
    merit: tuple[float, float]
    best_round: int
    history: list[dict[str, float | None]]
    recipe: Client


def federated(contest: Contest) -> list[Entry]:
    """The federated model, and what each client makes of it by fine-tuning."""
    settings = contest.federated
    outcome = coordinate(grid_for(settings), settings)
    model, result = outcome.model, outcome.result
    trial = Trial(contest, settings, load_population(settings), model.card.agreed)
    inputs = trial.examples.inputs
    entry = trial.enter(
        "federated",
        partial(trial.trainer.logits, model.weights, inputs),
        model.card.margin,
        method=f"{settings.strategy.name} with {_describe(settings.client)}",
        history=list(outcome.history),
        best_round=result["best_round"],
        capped=result["rounds"] - result["best_round"] < (settings.patience or 0),
        notes={name: result[name] for name in ("classes", "privacy")},
    )
    entries = [entry]
    for client in trial.alone:
        recipe = _usual(len(trial.rows(Part.TRAIN, client)))
        tuned = fit(trial, client, model.weights, recipe, inputs, keep_start=True)
        entries.append(_enter(trial, "fine_tuned", client, tuned, inputs))
    return entries


def centralized(contest: Contest) -> list[Entry]:
    return [_from_scratch(Trial.of(contest), "centralized", None)]


def local(contest: Contest) -> list[Entry]:
    trial = Trial.of(contest)
    return [_from_scratch(trial, "local", client) for client in trial.alone]


def fit(
    trial: Trial,
    client: int | None,
    weights: np.ndarray,
    recipe: Client,
    inputs: Inputs,
    keep_start: bool = False,
) -> Fit:
    """Train on one client's rows, or on all, until their validation figure stops improving."""
    settings, plain = trial.settings, trial.contest.plain
    train, validation = trial.rows(Part.TRAIN, client), trial.rows(Part.VALIDATION, client)
    cohort = Cohort(*np.array([[client or 0], [train[0]], [len(train)], [recipe.epochs]]))
    patience, history = trial.contest.patience, list[dict[str, float | None]]()

    def validate(weights: np.ndarray) -> dict[str, float | None]:
        scores = trial.score(partial(trial.trainer.logits, weights, inputs), validation)
        if scores.rows and client is not None and plain.select == "loss":
            return {"loss": scores.vector[1] / scores.rows}  # no chart shows a client's curves
        return scores.figures(scores.choose_margin(settings.threshold))

    best = Fit(weights, (-np.inf, -np.inf), 0, history, recipe)
    if keep_start and len(validation):
        best = replace(best, merit=merit(validate(weights), plain.select))
    elif keep_start:
        return best  # nothing could show that a change is for the better
    # Without validation rows there is nothing to wait for.
    for round_ in range(1, 1 + (plain.rounds if len(validation) else min(plain.rounds, patience))):
        (update,) = trial.trainer.train(
            weights, trial.examples, cohort, recipe, seed=settings.seed, round=round_
        )
        weights = weights + update.weighted_sum(np.ones(1))
        figures = validate(weights)
        if not np.isfinite(weights).all() or (figures.get("loss") or 0) >= MAX_LOSS:
            break
        history.append({"round": round_} | {f"validation_{n}": figures.get(n) for n in LABELS})
        found = merit(figures, plain.select) if figures else (0.0, round_)
        if found > best.merit:
            best = replace(best, weights=weights, merit=found, best_round=round_)
        elif round_ - best.best_round >= patience:
            break
    return best


def _from_scratch(trial: Trial, arm: str, client: int | None) -> Entry:
    train, inputs = trial.rows(Part.TRAIN, client), trial.examples.inputs
    if client is not None:
        inputs = familiar(trial.population.task, inputs, train)
    recipes = [trial.settings.client]
    if trial.population.clients > 1:  # client.* was chosen for a federation, not for this arm
        recipes.append(_usual(len(train)))
    fits = [fit(trial, client, trial.start, recipe, inputs) for recipe in recipes]
    return _enter(trial, arm, client, max(fits[::-1], key=lambda found: found.merit), inputs)


def _enter(trial: Trial, arm: str, client: int | None, found: Fit, inputs: Inputs) -> Entry:
    logits, contest = partial(trial.trainer.logits, found.weights, inputs), trial.contest
    waited = len(found.history) - found.best_round
    return trial.enter(
        arm,
        logits,
        trial.margin(logits, client),
        client,
        method=_describe(found.recipe),
        history=found.history,
        best_round=found.best_round,
        capped=len(found.history) == contest.plain.rounds and waited < contest.patience,
    )


def _usual(rows: int) -> Client:
    return USUAL.but(epochs=math.ceil(_MIN_STEPS / math.ceil(rows / USUAL.batch_size)))


def _describe(recipe: Client) -> str:
    return f"{recipe.optimizer} at {recipe.lr:g}"
