"""Everything that the parties settle before the first round."""

import math
from pathlib import Path

import numpy as np
import pandas as pd

from fl_app.config.compose import validate
from fl_app.config.settings import Settings
from fl_app.data.labels import MAX_CLASSES, class_indices, merge_classes, rarer_last
from fl_app.errors import UserError
from fl_app.inference.model import ModelSpec
from fl_app.learners.network import schedule
from fl_app.log import log
from fl_app.privacy import accounting
from fl_app.privacy.accounting import Noise, Release
from fl_app.protocol import counting
from fl_app.protocol.messages import Ask, Census, Request
from fl_app.server.federation import Federation
from fl_app.tasks.dataset import check_columns
from fl_app.tasks.task import Schema, Task

# Under dp=client, the deviations of noise by which the clients could move a weight over a run.
_CLEAR_OF_NOISE = 50


def handshake(federation: Federation, before: dict[str, int] | None = None) -> Census:
    """Find the nodes, settle whether sums are masked, and count the rows.

    A resumed run's nodes are checked against the trainers that it had `before`, ahead of any sum:
    a total over other nodes would reveal the difference.
    """
    federation.gather()
    plan, hellos = federation.plan, federation.hellos
    settings, trainers = plan.settings, {name: hello.trainers for name, hello in hellos.items()}
    if settings.secure_sum is None:
        settings = validate(settings.model_dump() | {"secure_sum": federation.deployed})
    # A simulation may move to another number of nodes, unless masks or noise are dealt per node.
    per_node = federation.deployed or settings.secure_sum or settings.dp.on
    if before and per_node and trainers != before:
        raise UserError(f"The run to resume had other nodes: {', '.join(before)}.")
    if not sum(trainers.values()):
        raise UserError("No client has a training row; the data is too small.")
    if settings.secure_sum and sum(map(bool, trainers.values())) < 2:
        raise UserError("A secure sum needs at least two nodes with training rows.")
    schedule.check(settings, sum(trainers.values()))
    if settings.secure_sum and (settings.clients_per_round or math.inf) < len(trainers):
        log.warning("Under the secure sum each of the %s nodes trains every round.", len(trainers))
    if federation.deployed:
        _check_deployment(settings)
    check_columns({name: hello.columns for name, hello in hellos.items()})
    federation.announce(plan.but(settings=settings, trainers=trainers))
    return Census(*federation.sum(Ask.CENSUS, Request(), len(Census._fields)).vector)


def agree_schema(federation: Federation, task: Task) -> tuple[Schema, list[Release]]:
    """The schema, and what counting for it has spent."""
    plan = federation.plan
    settings, columns = plan.settings, next(iter(federation.hellos.values())).columns
    held = [name for hello in federation.hellos.values() for name in hello.classes]
    classes = merge_classes([*(settings.data.classes or held), *task.own_classes])
    if earlier := settings.init or settings.public_schema:
        schema = ModelSpec.load(Path(earlier) / "model").agreed
        check_columns({"the new data": columns, "the earlier run": schema.columns})
        known = class_indices(pd.Categorical(classes), schema.classes) >= 0
        if not known.all():
            raise UserError(f'The earlier run has no class "{classes[known.argmin()]}".')
        return schema, []
    if not 2 <= len(classes) <= MAX_CLASSES:
        found = f'only the class "{classes[0]}"' if len(classes) == 1 else f"{len(classes)} classes"
        raise UserError(f"The labels have {found}; training needs 2 to {MAX_CLASSES:,}.")

    schema = Schema(columns=columns, classes=_positive_last(classes, settings), encoder={})
    noise = accounting.schema_multiplier(settings.dp, task.steps) if settings.dp.on else None
    asked_before = federation.attempts
    for step in range(task.steps):
        federation.announce(plan := plan.but(agreed=schema, schema_noise=noise))
        counts = []
        if sizes := counting.sizes(plan, task, step):
            total = _count(federation, step, sum(sizes), asked_before, task.steps - step)
            counts = counting.read_counts(plan, total, sizes)
            if noise and not step and counting.drowned(plan, counts[: len(task.sizes(schema, 0))]):
                _warn_of_noise(settings)
        if counting.counts_classes(plan, step):
            schema = schema.but(classes=rarer_last(classes, held_by_class := counts.pop()))
            if not held_by_class.any():
                log.warning(
                    "The noise hides which class is rarer, so alerts and average precision are "
                    'those of "%s"; data.positive chooses the other.',
                    classes[1],
                )
        min_count = 0 if noise else settings.task.min_count
        schema = schema.but(encoder=task.agree(schema, step, counts, min_count))
    if not task.features(schema):
        remedy = _remedy(settings) if noise else "more rows or a lower task.min_count"
        raise UserError(f"No column has values common enough to learn from; this takes {remedy}.")
    return schema, [Release(noise, times=federation.attempts - asked_before)] if noise else []


def _count(
    federation: Federation, step: int, size: int, asked_before: int, steps_left: int
) -> np.ndarray:
    """Under DP every attempt is charged, and none is made that the budget cannot pay for."""
    noise, dp = federation.plan.schema_noise, federation.plan.settings.dp
    if not (noise and dp.epsilon):
        return federation.sum(Ask.COUNT, Request(step=step), size).vector
    while not (total := federation.attempt(Ask.COUNT, Request(step=step), size)):
        again = Release(noise, times=federation.attempts - asked_before + steps_left)
        if accounting.epsilon([again], dp.delta) > dp.epsilon:
            raise UserError("Sites failed so often that counting again would exceed dp.epsilon.")
        federation.rejoin()
    return total.vector


def calibrate(federation: Federation, spent: list[Release]) -> Noise | None:
    """The noise of each round, from what the schema has left of the budget."""
    settings, trainers = federation.plan.settings, federation.plan.trainers.values()
    if not settings.dp.on:
        return None
    if settings.dp.name == "record":
        rate = settings.dp.sample_rate
        steps = math.ceil(settings.client.epochs / rate - 1e-6)
    else:
        # Whether a node's only client trained shows in how long the node takes.
        rate = schedule.cohort_size(settings, sum(trainers)) / sum(trainers)
        rate, steps = (rate if min(trainers) > 1 else 1.0), 0
    noise = accounting.training_noise(settings.dp, tuple(spent), rate, steps, settings.rounds)
    turns = rate * sum(trainers) * math.sqrt(settings.rounds)
    if not steps and turns < _CLEAR_OF_NOISE * noise.multiplier:
        _warn_of_noise(settings)
    return noise


def _warn_of_noise(settings: Settings) -> None:
    log.warning("The noise drowns this data; a useful model takes %s.", _remedy(settings))


def _remedy(settings: Settings) -> str:
    if settings.dp.name == "client":
        return "hundreds of clients, a larger dp.epsilon or dp=record"
    return "more rows at each client, a larger dp.epsilon or, for many small clients, dp=client"


def _positive_last(classes: tuple[str, ...], settings: Settings) -> tuple[str, ...]:
    if (positive := settings.data.positive) is None:
        return classes
    place = class_indices(pd.Categorical([positive]), classes)[0]
    if place < 0 or len(classes) != 2:
        listed = ", ".join(f'"{name}"' for name in classes[:10])
        raise UserError(
            f'data.positive="{positive}" must be one of two classes; these are {listed}.'
        )
    return classes if place else classes[::-1]


def _check_deployment(settings: Settings) -> None:
    if settings.stragglers or settings.dropouts or settings.attack.share:
        raise UserError("stragglers, dropouts and attack.share are for simulations only.")
    if settings.dp.name == "client" and not settings.secure_sum:
        raise UserError("In a deployment dp=client needs the secure sum.")
    if settings.dp.on and not settings.data.classes:
        raise UserError("Under dp the sites keep their labels secret; declare data.classes=a,b.")
