"""Agreeing on the schema: the classes, and how rows become the model's input."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fl_app.config.settings import Settings
from fl_app.data.labels import MAX_CLASSES, class_indices, is_yes_or_no, merge_classes, rarer_last
from fl_app.errors import UserError
from fl_app.inference.saved_model import ModelSpec
from fl_app.log import log
from fl_app.privacy.accounting import Release
from fl_app.protocol.counting import CLASSES, CountCells, encoder_of
from fl_app.protocol.query import Arrays
from fl_app.server.parties import Parties, SpentAttempt
from fl_app.tasks.encoders.column import columns_of
from fl_app.tasks.encoders.column_cells import Kind
from fl_app.tasks.encoders.encoder import Encoder
from fl_app.tasks.file_agreement import check_columns
from fl_app.tasks.task import Schema, Task

_CLEAR_OF_NOISE = 8  # deviations
_RECOUNTS = 2  # at most, for an encoder whose first counts were too coarse


class NoFeatures(UserError):
    """The rows are too few, or the noise too large, for any input to be agreed on."""


def agree_schema(
    parties: Parties,
    task: Task,
    columns: tuple[str, ...],
    labels: Iterable[str],
    risk: dict[str, Any] | None = None,
) -> tuple[Schema, list[Release]]:
    """The schema, and what counting for it has spent. `labels` are those that the parties hold."""
    settings, protection = parties.plan.settings, parties.plan.protection
    classes = merge_classes([*(settings.data.classes or labels), *task.own_classes])
    earlier = settings.init or settings.public_schema
    if earlier and not risk:
        risk = ModelSpec.load(Path(earlier) / "model").agreed.risk
    if risk:
        columns += task.shared_columns(risk)
    if earlier:
        spelled_out = tuple(name for name in classes if name not in task.own_classes)
        return _earlier_schema(Path(earlier), columns, spelled_out).but(risk=risk), []
    if len(classes) < 2:
        found = f'only the class "{classes[0]}"' if classes else "no class"
        raise UserError(f"The labels have {found}; training needs 2 to {MAX_CLASSES:,}.")

    schema = Schema(
        columns=columns, classes=_positive_last(classes, settings), encoder={}, risk=risk
    )
    encoder = encoder_of(settings)
    # Of two classes the rarer is the positive one, unless their names or the user say otherwise.
    unordered = len(classes) == 2 and not (settings.data.positive or is_yes_or_no(classes))
    counter = _Counter(parties, max(encoder.steps, unordered))
    schema = _count_all_steps(counter, task, encoder, schema, unordered)
    for _ in range(_RECOUNTS if protection.exact else 0):
        if encoder.counts_again(schema):
            schema = _count_all_steps(counter, task, encoder, schema, False)
    if len(schema.classes) > MAX_CLASSES:
        found = f"{len(schema.classes)} classes"
        raise UserError(f"The labels have {found}; training needs 2 to {MAX_CLASSES:,}.")
    if not encoder.features(schema):
        raise NoFeatures(
            f"No column has values common enough to learn from; this takes {protection.remedy}. "
            "Free text needs task=spam and data.text."
        )
    # A site cannot refuse its free text without telling of its rows, but the noised counts can.
    described = columns_of(schema).values()
    if described and not task.has_cases and all(c.hidden_kind == Kind.TEXT for c in described):
        raise NoFeatures(
            "The columns hold only words that the noise hides. Free text needs task=spam and "
            f"data.text; categories take {protection.remedy}."
        )
    return schema, counter.spent


class _Counter:
    """Asks for the histograms of each step, and keeps track of what they cost under DP."""

    def __init__(self, parties: Parties, steps: int) -> None:
        self.steps = steps
        self._parties = parties
        self._protection = parties.plan.protection
        settings = parties.plan.settings
        self.min_count = self._protection.min_count(settings.task.min_count)
        self._noise = self._protection.multiplier(settings.dp.schema_share, max(1, steps))
        self._attempts = 0
        self.floor = 0.0  # of the latest count

    @property
    def spent(self) -> list[Release]:
        if not (self._noise and self._attempts):
            return []
        return [Release(self._noise, times=self._attempts)]

    def count(self, schema: Schema, query: CountCells) -> Arrays:
        """The summed histograms, without the cells that noise alone could have filled."""
        plan = self._parties.plan.but(agreed=schema, noise=self._noise)
        self._parties.announce(plan)
        if not query.shapes(plan):
            return {}
        counts = self._ask(query)
        if not self._noise:
            return counts
        deviation = plan.deviation(1.0)
        commonest = [
            cells.max() for name, cells in counts.items() if name != CLASSES and len(cells)
        ]
        if query.step == 0 and commonest and max(commonest) < _CLEAR_OF_NOISE * deviation:
            self._protection.warn_of_noise()
        self.floor = self._protection.floor(deviation)
        return {name: np.where(cells > self.floor, cells, 0.0) for name, cells in counts.items()}

    def _ask(self, query: CountCells) -> Arrays:
        """Under DP every attempt is charged, and none is made that the budget cannot pay for."""
        while True:
            self._attempts += 1
            try:
                return self._parties.ask([query])[0]
            except SpentAttempt:
                assert self._noise
                whole = Release(self._noise, times=self._attempts + self.steps - query.step)
                if not self._protection.affords([whole]):
                    raise UserError(
                        "Sites failed so often that counting again would exceed dp.epsilon."
                    ) from None


def _count_all_steps(
    counter: _Counter, task: Task, encoder: Encoder, schema: Schema, order_classes: bool
) -> Schema:
    for step in range(counter.steps):
        counts = counter.count(schema, CountCells(step, with_classes=order_classes and step == 0))
        if CLASSES in counts:
            schema = schema.but(classes=_rarer_last(schema.classes, counts.pop(CLASSES)))
        if step < encoder.steps:
            agreed = encoder.agree(schema, step, list(counts.values()), counter.min_count)
            schema = schema.but(encoder=agreed, floor=counter.floor)
            schema = schema.but(classes=task.final_classes(schema))
    return schema


def _earlier_schema(run: Path, columns: tuple[str, ...], classes: tuple[str, ...]) -> Schema:
    schema = ModelSpec.load(run / "model").agreed
    check_columns({"the earlier run": schema.columns, "the new data": columns})
    known = class_indices(pd.Categorical(classes), schema.classes) >= 0
    if not known.all():
        raise UserError(f'The earlier run has no class "{classes[known.argmin()]}".')
    return schema


def _rarer_last(classes: tuple[str, ...], counts: np.ndarray) -> tuple[str, ...]:
    if not counts.any():
        log.warning(
            "The noise hides which class is rarer, so alerts and average precision are those of "
            '"%s"; data.positive chooses the other.',
            classes[1],
        )
    return rarer_last(classes, counts)


def _positive_last(classes: tuple[str, ...], settings: Settings) -> tuple[str, ...]:
    positive = settings.data.positive
    if positive is None:
        return classes
    place = class_indices(pd.Categorical([positive]), classes)[0]
    if place < 0 or len(classes) != 2:
        listed = ", ".join(f'"{name}"' for name in classes[:10])
        raise UserError(
            f'data.positive="{positive}" must be one of two classes; these are {listed}.'
        )
    return classes if place else classes[::-1]
