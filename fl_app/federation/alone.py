"""The best that some clients can do without the others: their own schema, round and threshold."""

import math

import numpy as np

from fl_app.data.splits import Part
from fl_app.federation.metrics import merit
from fl_app.federation.model import Card, Model, build_network
from fl_app.federation.shard import score
from fl_app.settings import Settings
from fl_app.tasks.population import Population
from fl_app.tasks.task import Schema
from fl_app.training.cohort import Cohort
from fl_app.training.trainer import Trainer

MAX_ROUNDS = 200
PATIENCE = 10  # rounds without a better validation figure
PATIENCE_ROWS = 1_000_000  # or this much training, which a large file reaches sooner
FEWEST_STEPS = 20  # a round is one epoch, or several if the rows are few


def train_alone(
    settings: Settings, population: Population, clients: range, classes: tuple[str, ...]
) -> Model | None:
    """Train until the validation figure stops improving. None if the rows are too few."""
    train, validation = (population.span(part, clients) for part in (Part.TRAIN, Part.VALIDATION))
    if not (len(train) and len(validation)):
        return None
    schema = _own_schema(settings, population, clients, classes)
    if not population.task.features(schema):
        return None
    network = build_network(population.task, settings.model, schema, settings.seed)
    trainer, examples = Trainer(network, settings.device), population.examples(schema)
    weights, client = trainer.layout.flatten(network), settings.client

    epochs = math.ceil(FEWEST_STEPS * client.batch_size / len(train))
    cohort = Cohort(*np.array([[0], [train[0]], [len(train)], [epochs]]))
    best, model, stale = (-math.inf, -math.inf), None, 0
    for round_ in range(1, MAX_ROUNDS + 1):
        (done,) = trainer.train(weights, examples, cohort, client, seed=settings.seed, round=round_)
        weights = (weights + done.weighted_sum(np.ones(1))).astype(np.float32)
        scores = score(trainer, weights, examples, validation, len(classes))
        margin, stale = scores.choose_margin(settings.threshold), stale + 1
        if (value := merit(scores.figures(margin), settings.select)) > best:
            card = Card.of(settings, population.pool.roles, schema, margin)
            best, model, stale = value, Model(card, weights), 0
        if stale >= PATIENCE or stale * len(train) > PATIENCE_ROWS:
            break
    return model


def _own_schema(
    settings: Settings, population: Population, clients: range, classes: tuple[str, ...]
) -> Schema:
    task = population.task
    schema = Schema(columns=population.pool.rows.columns, classes=classes, encoder={})
    rows = population.rows.take(population.span(Part.TRAIN, clients))
    for step in range(task.steps):
        pairs = zip(task.cells(rows, schema, step), task.sizes(schema, step), strict=True)
        counts = [np.bincount(cells[cells >= 0], minlength=n).astype(float) for cells, n in pairs]
        schema = schema.but(encoder=task.agree(schema, step, counts, settings.task.min_count))
    return schema
