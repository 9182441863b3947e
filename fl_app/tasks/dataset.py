"""All the labelled rows on this machine, read once and before any seed applies."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from fl_app.config.settings import Data, Settings
from fl_app.data import sources
from fl_app.data.columns import column_key, find_column
from fl_app.data.labels import categories, check_classes, merge_classes
from fl_app.data.splits import split_by_name
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.randomness import hash_texts
from fl_app.tasks.checks import data_warnings, misread
from fl_app.tasks.encoders.cells import Kind, moments, read_cells
from fl_app.tasks.task import Rows, Task, column


@dataclass(frozen=True)
class SourceFile:
    """One file's usable rows, with what decides their client and their split."""

    name: str
    roles: Data
    read: int
    rows: Rows
    clients: pd.Categorical | None
    times: np.ndarray | None
    splits: np.ndarray | None


@dataclass(frozen=True)
class Dataset:
    rows: Rows
    roles: Data
    read: int  # rows, including those that were left out
    classes: tuple[str, ...]
    clients: pd.Categorical | None  # None if the data does not say who owns a row
    times: np.ndarray | None
    files: list[slice]  # each file's rows
    splits: np.ndarray | None = None  # each row's `Split`, if the data says


def read_dataset(task: Task, settings: Settings) -> Dataset:
    tables = [_table(task, *source) for source in sources.tables(settings)]
    check_columns({table.name: table.rows.columns for table in tables})
    ends = np.cumsum([len(table.rows) for table in tables]).tolist()
    first, clients = tables[0], None
    if first.clients is not None:
        clients = union_categoricals([table.clients for table in tables])
    elif len(tables) > 1:
        owners = np.repeat(np.arange(len(tables)), np.diff(ends, prepend=0))
        clients = pd.Categorical.from_codes(owners, [table.name for table in tables])
    rows = first.rows if len(tables) == 1 else _join([table.rows for table in tables])
    if not len(rows):
        raise UserError(f"{first.name} has no row with a label.")
    check_classes(rows.labels, first.roles.label or first.roles.activity or "")
    classes = merge_classes(rows.labels.categories)
    for suspect in data_warnings(rows, classes, first.roles):
        log.warning("%s", suspect)
    times = [table.times for table in tables if table.times is not None]
    splits = [table.splits for table in tables if table.splits is not None]
    return Dataset(
        rows,
        first.roles,
        sum(table.read for table in tables),
        classes,
        clients,
        np.concatenate(times) if times else None,
        [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)],
        np.concatenate(splits) if splits else None,
    )


def check_columns(columns: dict[str, tuple[str, ...]]) -> None:
    """Refuse parties whose columns differ in more than order and spelling."""
    holders = {column_key(name): (name, party) for party in columns for name in columns[party]}
    for party, names in columns.items():
        if lacking := sorted(holders.keys() - set(map(column_key, names))):
            name, holder = holders[lacking[0]]
            raise UserError(
                f'{party} lacks the column "{name}" that {holder} has; add it there, or list the '
                "shared columns in data.columns."
            )


def _table(task: Task, name: str, frame: pd.DataFrame, data: Data) -> SourceFile:
    data = task.roles(frame, data, name)
    for wanted in data.categories:
        find_column(frame.columns, wanted, "data.categories", name)
    rows = task.rows(frame, data, name)
    if (rows.labels.codes < 0).any():
        rows = rows.take(np.flatnonzero(rows.labels.codes >= 0))
    if dropped := len(frame) - len(rows):
        lack = "case, activity or order" if task.has_cases else "label"
        log.warning(
            "%s: %s of %s rows have no %s and are left out.", name, dropped, len(frame), lack
        )
    for doubt in misread(frame, rows, data):
        log.warning("%s: %s", name, doubt)
    # A case belongs where, and when, its first event does.
    origins = rows.positions
    if rows.cases is not None:
        origins = origins[np.searchsorted(rows.cases, rows.cases)]
    clients = times = splits = None
    if data.client:
        clients = _complete(frame, data, "client", name, origins)
    if data.group:
        groups = _complete(frame, data, "group", name, origins)
        keys = hash_texts(map(column_key, groups.categories))[groups.codes]
        rows = replace(rows, keys=keys)
    if data.time:
        times = moments(column(frame, data, "time", name), data, name)[origins]
        _refuse_blanks(np.isnan(times), data, "time", name)
    if data.split:
        splits = split_by_name(_complete(frame, data, "split", name, origins), name)
    if data.weight:
        rows = replace(rows, weights=_weights(frame, data, name, origins))
    return SourceFile(name, data, len(frame), rows, clients, times, splits)


def _complete(
    frame: pd.DataFrame, data: Data, role: str, where: str, origins: np.ndarray
) -> pd.Categorical:
    values = categories(column(frame, data, role, where))[origins]
    _refuse_blanks(values.codes < 0, data, role, where)
    return values.remove_unused_categories()


def _weights(frame: pd.DataFrame, data: Data, where: str, origins: np.ndarray) -> np.ndarray:
    _, by_column = read_cells(frame, [data.weight or ""], data, "data.weight", where)
    cells = by_column.popitem()[1][origins]
    if wrong := int(((cells["kind"] != Kind.NUMBER) | (cells["value"] < 0)).sum()):
        raise UserError(
            f"{where}: {wrong} rows have no number of 0 or more in the weight column "
            f'"{data.weight}"; correct or remove them.'
        )
    return cells["value"]


def _refuse_blanks(blank: np.ndarray, data: Data, role: str, where: str) -> None:
    if blanks := int(blank.sum()):
        raise UserError(
            f'{where}: {blanks} rows are blank in the {role} column "{getattr(data, role)}"; '
            "fill them in or remove them."
        )


def _join(parts: list[Rows]) -> Rows:
    cases = None
    if numbers := [part.cases for part in parts if part.cases is not None]:
        cases = np.cumsum(np.concatenate([np.diff(own, prepend=-1) != 0 for own in numbers])) - 1
    weights = [part.weights for part in parts if part.weights is not None]
    return Rows(
        {name: np.concatenate([part[name] for part in parts]) for name in parts[0].inputs},
        union_categoricals([part.labels for part in parts]),
        np.concatenate([part.keys for part in parts]),
        np.concatenate([part.positions for part in parts]),
        cases,
        parts[0].columns,
        weights=np.concatenate(weights) if weights else None,
    )
