"""Which categories have changed since the run that `init=` names."""

from dataclasses import dataclass

import numpy as np

from fl_app.config.data import Data
from fl_app.data import sources
from fl_app.data.columns import column_key
from fl_app.data.contracts import contracts_of
from fl_app.data.splits import Split
from fl_app.data.typed import read_column
from fl_app.data.values import texts
from fl_app.log import log
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Shapes, Sum
from fl_app.protocol.shard import Shard
from fl_app.tasks.encoders.column import Column, columns_of
from fl_app.tasks.encoders.column_cells import Kind

# A category that the schema lacks and that is this common cannot have been merely rare before.
_COMMON_SHARE, _COMMON_ROWS = 0.01, 5
_SAMPLE = 20_000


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


def report_changes(plan: Plan, ask: Sum) -> None:
    """Log what the totals of `CountCategories` show."""
    schema = plan.schema
    counts = ask(CountCategories()) if columns_of(schema) else {}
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
    for _, frame, _ in sources.tables(shard.plan.settings.but(data=roles), _SAMPLE):
        for name, column in frame.items():
            if len(new.get(column_key(name), ())):
                (contract,) = contracts_of(roles, [column_key(name)])
                is_new = np.isin(read_column(column, contract)["value"], new[contract.key])
                names.setdefault(name, set()).update(texts(column[is_new]).dropna())
    for name, found in names.items():
        listed = ", ".join(f'"{text[:40]}"' for text in sorted(found)[:10])
        log.warning('New categories in "%s": %s.', name, listed)
