"""Training without the others: for a site's scorecard, and for the arms of a comparison."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fl_app.config.settings import Client, Settings
from fl_app.data.splits import Split
from fl_app.inference.model import Model, ModelSpec, build_network
from fl_app.learners.network.cohort import Cohort
from fl_app.learners.network.trainer import Trainer
from fl_app.protocol.metrics import MAX_LOSS, Metrics, Scores, merit
from fl_app.protocol.shard import score_rows
from fl_app.tasks.examples import Examples, Inputs
from fl_app.tasks.population import Population
from fl_app.tasks.task import Schema

CAP = 300  # rounds
PATIENCE = 10  # rounds without a better validation figure
_PATIENCE_ROWS = 1_000_000  # or, at a site, this much training, which a large file reaches sooner
# What one party would try by itself, whatever the federation's settings are.
_USUAL = Client(optimizer="adam", lr=0.003, batch_size=128, epochs=1, clip=5.0)
_MIN_STEPS = 8  # between two validations; fewer would starve a small client under the cap


@dataclass(frozen=True, eq=False)
class Fit:
    weights: np.ndarray
    merit: tuple[float, float]
    best_round: int
    history: list[Metrics]  # each round's validation figures
    recipe: Client


@dataclass(frozen=True, eq=False)
class Party:
    """Some rows that train as one client. `settings` has the cap on rounds and the patience."""

    settings: Settings
    trainer: Trainer
    examples: Examples
    scored: Inputs  # the inputs as validation reads them
    classes: int
    train: np.ndarray  # consecutive rows
    validation: np.ndarray
    number: int = 0  # as a client, which decides the order of its batches
    curves: bool = False  # whether the history needs more than the figure that picks the round

    @property
    def usual(self) -> Client:
        steps = math.ceil(len(self.train) / _USUAL.batch_size)
        return _USUAL.but(epochs=math.ceil(_MIN_STEPS / steps))

    def best_fit(self, weights: np.ndarray) -> Fit:
        """`client.*` was chosen for a federation, and must not make a party look weak alone."""
        fits = [self.fit(weights, recipe) for recipe in (self.usual, self.settings.client)]
        return max(fits, key=lambda found: found.merit)

    def fit(self, weights: np.ndarray, recipe: Client, keep_start: bool = False) -> Fit:
        """Train until the validation figure stops improving."""
        settings, history = self.settings, list[Metrics]()
        rounds, patience = settings.rounds, settings.patience or PATIENCE
        best = Fit(weights, (-np.inf, -np.inf), 0, history, recipe)
        if not len(self.validation):  # so nothing is to wait for, or shows a change for the better
            rounds = 0 if keep_start else min(rounds, patience)
        elif keep_start:
            best = replace(best, merit=merit(self._metrics(weights), settings.select))
        one = np.array([[self.number], [self.train[0]], [len(self.train)], [recipe.epochs]])
        for round_ in range(1, rounds + 1):
            (update,) = self.trainer.train(
                weights, self.examples, Cohort(*one), recipe, seed=settings.seed, round=round_
            )
            weights = weights + update.weighted_sum(np.ones(1))
            metrics = self._metrics(weights)
            if not np.isfinite(weights).all() or (metrics.get("loss") or 0) >= MAX_LOSS:
                break
            history.append(metrics)
            found = merit(metrics, settings.select) if metrics else (0.0, round_)
            if found > best.merit:
                best = replace(best, weights=weights, merit=found, best_round=round_)
            elif round_ - best.best_round >= patience:
                break
        return best

    def validate(self, weights: np.ndarray) -> Scores:
        logits = partial(self.trainer.logits, weights, self.scored)
        return score_rows(logits, self.examples.labels, self.validation, self.classes)

    def _metrics(self, weights: np.ndarray) -> Metrics:
        scores = self.validate(weights)
        if scores.rows and not self.curves and self.settings.select == "loss":
            return {"loss": scores.vector[1] / scores.rows}
        return scores.metrics(scores.choose_margin(self.settings.threshold))


def train_alone(
    settings: Settings, population: Population, clients: range, classes: tuple[str, ...]
) -> Model | None:
    """With the clients' own schema, round and threshold. None if their rows are too few."""
    train, validation = (population.span(part, clients) for part in (Split.TRAIN, Split.VALIDATION))
    if not (len(train) and len(validation)):
        return None
    schema = _own_schema(settings, population, clients, classes)
    if not population.task.features(schema):
        return None
    network = build_network(population.task, settings.model, schema, settings.seed)
    trainer, examples = Trainer(network, settings.device), population.examples(schema)
    patience = min(PATIENCE, math.ceil(_PATIENCE_ROWS / len(train)))
    limits = settings.but(rounds=CAP, patience=patience)
    party = Party(limits, trainer, examples, examples.inputs, len(classes), train, validation)
    weights = party.best_fit(trainer.layout.flatten(network)).weights.astype(np.float32)
    margin = party.validate(weights).choose_margin(settings.threshold)
    return Model(ModelSpec.of(settings, population.dataset.roles, schema, margin), weights)


def _own_schema(
    settings: Settings, population: Population, clients: range, classes: tuple[str, ...]
) -> Schema:
    task = population.task
    schema = Schema(columns=population.dataset.rows.columns, classes=classes, encoder={})
    rows = population.rows.take(population.span(Split.TRAIN, clients))
    for step in range(task.steps):
        pairs = zip(task.cells(rows, schema, step), task.sizes(schema, step), strict=True)
        counts = [np.bincount(cells[cells >= 0], minlength=n).astype(float) for cells, n in pairs]
        schema = schema.but(encoder=task.agree(schema, step, counts, settings.task.min_count))
    return schema
