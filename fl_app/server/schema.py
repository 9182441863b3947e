"""Agreeing on the schema: first the target, and then how rows become the model's input."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.data.labels import MAX_CLASSES, class_indices, merge_classes
from fl_app.errors import UserError
from fl_app.inference.saved_model import ModelSpec
from fl_app.log import log
from fl_app.privacy.accounting import Release
from fl_app.protocol.counting import CountCells, CountClasses, encoder_of
from fl_app.protocol.label_scale import NOISED_COUNTS, find_quantity
from fl_app.protocol.query import Arrays, Query
from fl_app.server.parties import Parties, SpentAttempt
from fl_app.targets.classes import positive_last
from fl_app.tasks.encoders.column import columns_of
from fl_app.tasks.encoders.column_cells import Kind
from fl_app.tasks.encoders.encoder import Encoder
from fl_app.tasks.file_agreement import check_columns
from fl_app.tasks.numeric_labels import NUMBER
from fl_app.tasks.task import Schema, Task

_CLEAR_OF_NOISE = 8  # deviations
_TARGET_SHARE = 0.5  # of `dp.schema_share`; the rarer class, or a quantity's size, takes less
_RECOUNTS = 2  # at most, for an encoder whose first counts were too coarse


class NoFeatures(UserError):
    """The rows are too few, or the noise too large, for any input to be agreed on."""


def agree_schema(
    parties: Parties,
    task: Task,
    columns: tuple[str, ...],
    labels: Iterable[str],
    roles: Data,
    risk: dict[str, Any] | None = None,
) -> tuple[Schema, list[Release]]:
    """Both steps at once, where any shared table is at hand already."""
    schema, spent_on_target = agree_target(parties, task, columns, labels)
    schema = schema.but(terms=task.terms(parties.plan.settings, roles))
    schema, spent_on_inputs = agree_inputs(parties, task, columns, schema, risk)
    return schema, spent_on_target + spent_on_inputs


def agree_target(
    parties: Parties, task: Task, columns: tuple[str, ...], labels: Iterable[str]
) -> tuple[Schema, list[Release]]:
    """A schema with only its target settled, or an earlier run's, and what that has spent.

    `labels` are those that the parties hold. The parties are told of the result, since a history
    of frauds, and so all that is counted next, depends on the positive class.
    """
    settings = parties.plan.settings
    classes = merge_classes([*(settings.data.classes or labels), *task.own_classes])
    earlier = settings.init or settings.public_schema
    steps = NOISED_COUNTS if NUMBER in classes else 1
    counter = _Counter(parties, settings.dp.schema_share * _TARGET_SHARE, steps)
    if earlier:
        spelled_out = tuple(name for name in classes if name not in task.own_classes)
        schema = _earlier_schema(Path(earlier), spelled_out, settings.data.positive)
    elif NUMBER in classes:
        schema = Schema(columns=columns, classes=(), encoder={})
        protection = parties.plan.protection
        count = partial(counter.count, schema)
        schema = schema.but(quantity=find_quantity(count, protection.exact, protection.remedy))
    elif len(classes) < 2:
        found = f'only the class "{classes[0]}"' if classes else "no class"
        raise UserError(f"The labels have {found}; training needs 2 to {MAX_CLASSES:,}.")
    else:
        schema = Schema(columns=columns, classes=classes, encoder={})
        count_rows = partial(_count_classes, counter, schema)
        schema = schema.but(classes=positive_last(classes, settings.data.positive, count_rows))
    parties.announce(parties.plan.but(agreed=schema, noise=None))
    return schema, counter.spent


def agree_inputs(
    parties: Parties,
    task: Task,
    columns: tuple[str, ...],
    schema: Schema,
    risk: dict[str, Any] | None = None,
) -> tuple[Schema, list[Release]]:
    """The whole schema from that of `agree_target`, and what counting for it has spent."""
    settings, protection = parties.plan.settings, parties.plan.protection
    risk = risk or schema.risk
    if risk:
        columns += task.shared_columns(risk)
    if settings.init or settings.public_schema:
        check_columns({"the earlier run": schema.columns, "the new data": columns})
        return schema.but(risk=risk), []

    encoder = encoder_of(settings)
    counter = _Counter(parties, settings.dp.schema_share, encoder.steps)
    schema = _count_all_steps(counter, task, encoder, schema.but(columns=columns, risk=risk))
    for _ in range(_RECOUNTS if protection.exact else 0):
        if encoder.counts_again(schema):
            schema = _count_all_steps(counter, task, encoder, schema)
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
    has_only_columns = described and not (task.has_cases or task.has_texts)
    if has_only_columns and all(c.hidden_kind == Kind.TEXT for c in described):
        raise NoFeatures(
            "The columns hold only words that the noise hides. Free text needs task=spam and "
            f"data.text; categories take {protection.remedy}."
        )
    return schema, counter.spent


def fresh_schema(parties: Parties, task: Task, earlier: Schema) -> Schema:
    """The schema that the parties' rows would get without `init=`. Only exact counts are free."""
    counter = _Counter(parties, share=1.0, steps=1)
    encoder = encoder_of(parties.plan.settings)
    return _count_all_steps(counter, task, encoder, earlier.but(encoder={}))


class _Counter:
    """Asks for the histograms of each step, and keeps track of what they cost under DP."""

    def __init__(self, parties: Parties, share: float, steps: int) -> None:
        """All `steps` together may spend this `share` of epsilon."""
        self._steps_left = steps
        self._parties = parties
        self._protection = parties.plan.protection
        settings = parties.plan.settings
        self.min_count = self._protection.min_count(settings.task.min_count)
        self._noise = self._protection.multiplier(share, max(1, steps))
        self._attempts = 0
        self.floor = 0.0  # of the latest count

    @property
    def spent(self) -> list[Release]:
        if not (self._noise and self._attempts):
            return []
        return [Release(self._noise, times=self._attempts)]

    def count(self, schema: Schema, query: Query) -> Arrays:
        """The summed histograms, without the cells that noise alone could have filled."""
        plan = self._parties.plan.but(agreed=schema, noise=self._noise)
        self._parties.announce(plan)
        counts = self._ask(query) if query.shapes(plan) else {}
        self._steps_left -= 1
        if not (counts and self._noise):
            return counts
        deviation = plan.deviation(1.0)
        commonest = [cells.max() for cells in counts.values() if len(cells)]
        is_first = isinstance(query, CountCells) and query.step == 0
        if is_first and commonest and max(commonest) < _CLEAR_OF_NOISE * deviation:
            self._protection.warn_of_noise()
        self.floor = self._protection.floor(deviation)
        return {name: np.where(cells > self.floor, cells, 0.0) for name, cells in counts.items()}

    def _ask(self, query: Query) -> Arrays:
        """Under DP every attempt is charged, and none is made that the budget cannot pay for."""
        while True:
            self._attempts += 1
            try:
                return self._parties.total(query)
            except SpentAttempt:
                assert self._noise
                whole = Release(self._noise, times=self._attempts + self._steps_left)
                if not self._protection.affords([whole]):
                    raise UserError(
                        "Sites failed so often that counting again would exceed dp.epsilon."
                    ) from None


def _count_all_steps(counter: _Counter, task: Task, encoder: Encoder, schema: Schema) -> Schema:
    for step in range(encoder.steps):
        counts = counter.count(schema, CountCells(step))
        agreed = encoder.agree(schema, step, list(counts.values()), counter.min_count)
        schema = schema.but(encoder=agreed, floor=counter.floor)
        schema = schema.but(classes=task.final_classes(schema))
    return schema


def _count_classes(counter: _Counter, schema: Schema) -> np.ndarray:
    counts = counter.count(schema, CountClasses())["rows"]
    if not counts.any():
        log.warning(
            "The noise hides which class is rarer, so alerts and average precision are those of "
            '"%s"; data.positive chooses the other.',
            schema.classes[1],
        )
    return counts


def _earlier_schema(run: Path, classes: tuple[str, ...], positive: str | None) -> Schema:
    schema = ModelSpec.load(run / "model").agreed
    if bool(schema.quantity) != (NUMBER in classes):
        was, now = ("a quantity", "classes") if schema.quantity else ("classes", "a quantity")
        raise UserError(f"The earlier run predicts {was}, but the new label is read as {now}.")
    if schema.quantity:
        return schema
    known = class_indices(pd.Categorical(classes), schema.classes) >= 0
    if not known.all():
        raise UserError(f'The earlier run has no class "{classes[known.argmin()]}".')
    if positive and class_indices(pd.Categorical([positive]), schema.classes)[0] != 1:
        raise UserError(
            f'The earlier run\'s positive class is not "{positive}"; leave out data.positive.'
        )
    return schema
