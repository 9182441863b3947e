"""Going on from an earlier model with `init=`, on rows with new words or categories."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fl_app.config.data import Data
from fl_app.config.earlier import TRAINED_ROWS
from fl_app.data import sources
from fl_app.data.columns import column_key
from fl_app.data.contracts import contracts_of
from fl_app.data.splits import Split
from fl_app.data.typed import read_column
from fl_app.data.values import texts
from fl_app.inference.saved_model import Model, build_module
from fl_app.log import log
from fl_app.protocol.counting import encoder_of
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Shapes
from fl_app.protocol.shard import Shard
from fl_app.server.parties import Parties
from fl_app.server.schema import fresh_schema
from fl_app.tasks.encoders.column import Column, columns_of
from fl_app.tasks.encoders.column_cells import Kind
from fl_app.tasks.task import Schema, Task
from fl_app.tasks.trained_rows import keep_trained_rows

_SAMPLED_ROWS = 20_000
_LOST_SHARE = 0.1  # of the words or categories; another sample of the same rows loses less
# A category that the schema lacks and that is this common cannot have been merely rare before.
_COMMON_SHARE, _COMMON_ROWS = 0.01, 5


@dataclass(frozen=True, eq=False)
class CountUnseen(Query):
    """The training rows' words or categories that the schema lacks, and all that they have."""

    diagnostic = True

    def shapes(self, plan: Plan) -> Shapes:
        return {"values": (2,)}

    def compute(self, shard: Shard) -> Arrays:
        schema, population = shard.plan.schema, shard.population
        numbers = shard.rows(Split.TRAIN)
        step = len(numbers) // _SAMPLED_ROWS + 1
        rows = population.task.with_shared(population.rows, schema).take(numbers[::step])
        counts = shard.encoder.unseen(rows, schema) if len(rows) else (0, 0)
        return {"values": step * np.array(counts)}


@dataclass(frozen=True, eq=False)
class CountCategories(Query):
    """For each column, the training rows of each known category, then those of new ones.

    The schema has only hashes, so the new ones' names go to the node's own log.
    """

    diagnostic = True

    def shapes(self, plan: Plan) -> Shapes:
        return {key: (len(column.levels) + 1,) for key, column in columns_of(plan.schema).items()}

    def compute(self, shard: Shard) -> Arrays:
        population = shard.population
        roles = population.dataset.roles
        answer, new = {}, {}
        for key, column in columns_of(shard.plan.schema).items():
            if key not in population.rows.inputs:  # the schema supplies it, as it does shared risk
                answer[key] = np.zeros(len(column.levels) + 1)
                continue
            new[key] = _new_codes(population.rows[key], column)
            cells = population.rows.take(shard.rows(Split.TRAIN))[key]
            level = column.level(cells)
            known = np.bincount(level[level >= 0], minlength=len(column.levels))
            answer[key] = np.append(known, np.isin(cells["value"], new[key]).sum())
        if shard.clients.start == 0 and any(map(len, new.values())):
            _log_names(shard, roles, new)
        return answer


@dataclass(frozen=True, eq=False)
class KeepTrainedRows(Query):
    """Has each node list the rows of this run's model, for a later run. The answer is empty."""

    accepts_quorum = True
    diagnostic = True

    def shapes(self, plan: Plan) -> Shapes:
        return {"nothing": ()}

    def compute(self, shard: Shard) -> Arrays:
        population, settings = shard.population, shard.plan.settings
        # Simulated nodes share one population, which only the first of them lists.
        if shard.folder and shard.clients.start == 0 and len(shard.clients):
            places = population.places(population.span(Split.TRAIN))
            if settings.refit:
                places = np.arange(len(population.dataset.rows))
            file = shard.folder.parent / TRAINED_ROWS
            keep_trained_rows(file, population.dataset, places, settings)
        return {"nothing": np.zeros(())}


def continued_schema(parties: Parties, task: Task, earlier: Schema) -> Schema:
    """The earlier schema with what its encoder can take up of the new rows. The rest is told."""
    if task.has_cases or not parties.plan.protection.exact:
        return earlier
    fresh = fresh_schema(parties, task, earlier)
    unseen_by_fresh = _unseen_share(parties, fresh)
    schema = encoder_of(parties.plan.settings).extended(earlier, fresh)
    lost = _unseen_share(parties, schema) - unseen_by_fresh
    if lost > _LOST_SHARE:
        log.warning(
            "%.0f%% of the training rows' words or categories are new since the earlier run, and "
            "this model cannot take them up; only a run without init can learn them.",
            100 * lost,
        )
    return schema


def continued_module(init: Model, schema: Schema) -> nn.Module:
    """The earlier module for the run's schema. New features start with a weight of 0."""
    earlier = init.spec.agreed
    if schema.encoder == earlier.encoder:
        return init.module
    places = np.append(init.encoder.places_of(earlier, schema), init.encoder.features(schema))
    old = init.module.state_dict()["weights"]  # a row for each feature, and one for the bias
    module = build_module(init.task, init.spec.model, schema)
    weights = torch.zeros_like(module.state_dict()["weights"])
    weights[places[places >= 0]] = old[places >= 0]
    module.load_state_dict({"weights": weights})
    return module


def report_changed_categories(parties: Parties) -> None:
    """Log what the totals of `CountCategories` show."""
    schema = parties.plan.schema
    counts = parties.total(CountCategories()) if columns_of(schema) else {}
    for name, (key, column) in zip(schema.columns, columns_of(schema).items(), strict=False):
        if not column.text_levels or not np.rint(counts[key]).any():
            continue
        known, new = np.rint(counts[key][:-1]), round(counts[key][-1])
        is_text = np.array(column.levels) >> (32 - column.shift) == Kind.TEXT
        gone = int((known[is_text] == 0).sum())
        if new:
            log.warning(
                '%s training rows have a category in "%s" that is new since the earlier run; only '
                "a run without init can learn it.",
                f"{new:,}",
                name,
            )
        if gone:
            log.warning(
                '%s of the %s categories that the earlier run had in "%s" are gone.',
                gone,
                is_text.sum(),
                name,
            )


def _new_codes(cells: np.ndarray, column: Column) -> np.ndarray:
    if not column.text_levels:
        return np.zeros(0)
    unknown = cells[(cells["kind"] == Kind.TEXT) & (column.level(cells) < 0)]
    codes, counts = np.unique(unknown["value"], return_counts=True)
    return codes[counts >= max(_COMMON_ROWS, _COMMON_SHARE * len(cells))]


def _log_names(shard: Shard, roles: Data, new: dict[str, np.ndarray]) -> None:
    names: dict[str, set[str]] = {}
    for _, frame, _ in sources.tables(shard.plan.settings.but(data=roles), _SAMPLED_ROWS):
        for name, column in frame.items():
            if len(new.get(column_key(name), ())):
                (contract,) = contracts_of(roles, [column_key(name)])
                is_new = np.isin(read_column(column, contract)["value"], new[contract.key])
                names.setdefault(name, set()).update(texts(column[is_new]).dropna())
    for name, found in names.items():
        listed = ", ".join(f'"{text[:40]}"' for text in sorted(found)[:10])
        log.warning('New categories in "%s": %s.', name, listed)


def _unseen_share(parties: Parties, schema: Schema) -> float:
    parties.announce(parties.plan.but(agreed=schema))
    unseen, total = parties.total(CountUnseen())["values"]
    return unseen / max(total, 1)
