"""What was read from the user's files, as small tables."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_app.config.data import ROLES, Data
from fl_app.config.settings import Settings
from fl_app.data import sources
from fl_app.data.columns import column_key
from fl_app.data.labels import class_indices
from fl_app.data.splits import Split
from fl_app.data.values import texts
from fl_app.errors import UserError
from fl_app.tasks.clients import describe
from fl_app.tasks.encoders.cells import Kind, read_cells
from fl_app.tasks.population import Population

_SAMPLE = 100_000
_LISTED = 25


class Listing(NamedTuple):
    rows: list[Sequence[str]]
    header: Sequence[str] = ()


def names_its_roles(settings: Settings) -> bool:
    return not settings.data.path or any(getattr(settings.data, role) for role in ROLES)


def overview(settings: Settings, population: Population) -> Listing:
    dataset, used = population.dataset, len(population.rows)
    split = ", ".join(f"{len(population.span(part)):,} {part.name.lower()}" for part in Split)
    clients = f"{population.clients:,}"
    if population.artificial:
        clients += f", cut from one party's data ({settings.partition.name or 'iid'})"
    elif population.cases_are_clients:
        clients += ", one for each case"
    rows = f"{dataset.read:,}" + (f" read, {used:,} used" if used < dataset.read else "")
    lines = {"data": sources.describe(settings), "task": settings.task.name, "rows": rows}
    return Listing([*(lines | {"split": split, "clients": clients}).items()])


def columns(settings: Settings, roles: Data | None) -> Listing:
    """The first file's columns, judged on its first rows."""
    name, frame, data = next(sources.tables(settings, _SAMPLE))
    kinds, uses = _kinds(frame, data, name), {}
    if roles:
        uses = {column_key(name): "feature" for name in (*roles.columns, *roles.attributes)}
        uses |= {column_key(getattr(roles, r) or ""): r for r in reversed(ROLES)}
    rows: list[Sequence[str]] = []
    for column, cells in frame.items():
        values = texts(cells).dropna().unique()
        examples = " | ".join(value[:30] for value in values[:3])
        use = uses.get(column_key(column), "not used") if roles else ""
        kind = kinds[column_key(column)] or "empty"
        rows.append([column, kind, use, f"{cells.isna().mean():.1%}", f"{len(values):,}", examples])
    distinct = "values" if len(frame) < _SAMPLE else f"values in {len(frame):,} rows"
    return Listing(rows, ["column", "type", "use", "blank", distinct, "examples"])


def classes(population: Population) -> Listing:
    names = population.dataset.classes
    counts = np.bincount(class_indices(population.rows.labels, names), minlength=len(names))
    rows: list[Sequence[str]] = [
        [names[place], f"{counts[place]:,}", f"{counts[place] / counts.sum():.1%}"]
        for place in np.argsort(-counts, kind="stable")[:_LISTED]
    ]
    if len(names) > _LISTED:
        rows.append([f"and {len(names) - _LISTED:,} more", "", ""])
    return Listing(rows, ["class", "rows", "share"])


def clients(population: Population) -> Listing:
    sizes, names = np.diff(population.bounds).sum(axis=0), population.dataset.classes
    if population.cases_are_clients or population.clients > _LISTED * 4:
        quantiles = np.quantile(sizes, [0, 0.5, 1], method="nearest")
        return Listing(
            [[f"{size:,}" for size in quantiles]], ["smallest client", "median", "largest"]
        )
    rows = list[Sequence[str]]()
    for client, size in enumerate(sizes):
        counts = np.array(describe(population, client, names)["labels"])
        common = [place for place in np.argsort(-counts, kind="stable")[:5] if counts[place]]
        mix = ", ".join(f'"{names[place]}" {counts[place] / size:.1%}' for place in common)
        rows.append([population.name(client), f"{size:,}", mix])
    return Listing(rows, ["client", "rows", "label mix"])


def _kinds(frame: pd.DataFrame, data: Data, where: str) -> dict[str, str]:
    try:
        _, cells = read_cells(frame, list(frame.columns), data, "", where)
    except UserError:
        if len(frame.columns) == 1:
            return {column_key(frame.columns[0]): "ambiguous"}
        return {k: v for name in frame for k, v in _kinds(frame[[name]], data, where).items()}
    return {
        key: " and ".join(Kind(kind).name.lower() for kind in np.unique(column["kind"]) if kind)
        for key, column in cells.items()
    }
