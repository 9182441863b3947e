"""What was read from the user's files, as small tables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_app.config.column_contract import Contract
from fl_app.config.data import ROLES, Data
from fl_app.config.settings import Settings
from fl_app.data import sources
from fl_app.data.cells import Kind
from fl_app.data.columns import column_key
from fl_app.data.contracts import settle
from fl_app.data.conventions import Evidence, Sign
from fl_app.data.labels import class_indices
from fl_app.data.splits import Split
from fl_app.data.typed import read_column
from fl_app.data.values import text_of, texts
from fl_app.errors import UserError
from fl_app.tasks.numeric_labels import (
    has_quantity,
    in_bands,
)
from fl_app.tasks.population import Population, describe
from fl_app.tasks.task import build

_SAMPLED_ROWS = 100_000
_MAX_LISTED = 25


class Listing(NamedTuple):
    """A table of texts for the terminal."""

    rows: list[Sequence[str]]
    header: Sequence[str] = ()


def names_its_roles(settings: Settings) -> bool:
    """Whether the settings say enough to read the rows as a run would."""
    if not settings.data.path or any(getattr(settings.data, role) for role in ROLES):
        return True
    _, frame, _ = next(sources.tables(settings, _SAMPLED_ROWS))
    return build(settings.task).finds_roles(frame)


def overview(settings: Settings, population: Population) -> Listing:
    """The data, its rows, their split and the clients."""
    read = population.dataset.read
    used = len(population.rows)
    split = ", ".join(f"{len(population.span(part)):,} {part.name.lower()}" for part in Split)
    clients = f"{population.clients:,}"
    if population.artificial:
        clients += f", cut from one owner's data ({settings.partition.name or 'iid'})"
    elif population.cases_are_clients:
        clients += ", one for each case"
    facts = {
        "data": sources.describe(settings),
        "task": settings.task.name,
        "rows": f"{read:,} read, {used:,} used" if used < read else f"{read:,}",
        "split": split,
        "clients": clients,
    }
    return Listing(list(facts.items()))


def columns(settings: Settings, roles: Data | None) -> Listing:
    """The first file's columns, judged on its first rows."""
    _, frame, data = next(sources.tables(settings, _SAMPLED_ROWS))
    categories = roles.categories if roles else data.categories
    types = _types(frame, data.but(categories=categories))
    uses = {}
    if roles:
        uses = {column_key(name): "feature" for name in (*roles.columns, *roles.attributes)}
        uses |= {column_key(getattr(roles, r) or ""): r for r in reversed(ROLES)}
        uses |= {column_key(name): "text" for name in roles.texts}
    rows: list[Sequence[str]] = []
    for column, cells in frame.items():
        values = texts(cells).dropna().unique()
        examples = " | ".join(value[:30] for value in values[:3])
        use = uses.get(column_key(column), "not used") if roles else ""
        kind, blank = types[column]
        rows.append([column, kind, use, f"{blank.mean():.1%}", f"{len(values):,}", examples])
    distinct = "values" if len(frame) < _SAMPLED_ROWS else f"values in {len(frame):,} rows"
    return Listing(rows, ["column", "type", "use", "blank", distinct, "examples"])


def suggestions(settings: Settings) -> list[str]:
    """What the task advises, from the first file's first rows."""
    _, frame, data = next(sources.tables(settings, _SAMPLED_ROWS))
    return build(settings.task).advice(frame, data)


def classes(population: Population) -> Listing:
    """The commonest classes."""
    population = _with_classes(population)
    names = population.dataset.classes
    counts = np.bincount(class_indices(population.rows.labels, names), minlength=len(names))
    rows: list[Sequence[str]] = [
        [names[place], f"{counts[place]:,}", f"{counts[place] / counts.sum():.1%}"]
        for place in np.argsort(-counts, kind="stable")[:_MAX_LISTED]
    ]
    if len(names) > _MAX_LISTED:
        rows.append([f"and {len(names) - _MAX_LISTED:,} more", "", ""])
    return Listing(rows, ["class", "rows", "share"])


def clients(population: Population) -> Listing:
    """Each client's size and label mix, or only the range of sizes if there are many."""
    sizes = np.diff(population.bounds).sum(axis=0)
    population = _with_classes(population)
    names = population.dataset.classes
    if population.cases_are_clients or population.clients > _MAX_LISTED * 4:
        quantiles = np.quantile(sizes, [0, 0.5, 1], method="nearest")
        cells = [f"{size:,}" for size in quantiles]
        return Listing([cells], ["smallest client", "median", "largest"])
    rows: list[Sequence[str]] = []
    for client, size in enumerate(sizes):
        counts = np.array(describe(population, client, names)["labels"])
        common = [place for place in np.argsort(-counts, kind="stable")[:5] if counts[place]]
        mix = ", ".join(f'"{names[place]}" {counts[place] / size:.1%}' for place in common)
        rows.append([population.name(client), f"{size:,}", mix])
    return Listing(rows, ["client", "rows", "label mix"])


def _with_classes(population: Population) -> Population:
    """A quantity is shown in a few bands."""
    if not has_quantity(population.dataset.roles):
        return population
    rows = in_bands(population.rows)
    dataset = replace(population.dataset, classes=tuple(rows.labels.categories))
    return replace(population, rows=rows, dataset=dataset)


def _types(frame: pd.DataFrame, data: Data) -> dict[str, tuple[str, np.ndarray]]:
    """For each column its type in words, and which of its cells are blank."""
    try:
        contracts = settle(frame, frame.columns, data)
    except UserError:
        if len(frame.columns) == 1:
            return {name: ("ambiguous", cells.isna().to_numpy()) for name, cells in frame.items()}
        return {name: _types(frame[[name]], data)[name] for name in frame.columns}
    types = {}
    for name, contract in zip(frame.columns, contracts, strict=True):
        evidence = Evidence()
        with evidence.collected():
            kinds = read_column(frame[name], contract)["kind"]
        types[name] = _describe(frame[name], kinds, contract, evidence), kinds == Kind.BLANK
    return types


def _describe(cells: pd.Series, kinds: np.ndarray, contract: Contract, evidence: Evidence) -> str:
    if any(sign == Sign.UNSETTLED for _, sign in evidence.examples):
        return "ambiguous"
    if contract.kind is None:
        return " and ".join(Kind(kind).name.lower() for kind in np.unique(kinds) if kind) or "empty"
    words: list[str] = ["number" if contract.kind == "flag" else contract.kind]
    if contract.decimal == "," and any(setting == "decimal" for setting, _ in evidence.examples):
        words.append("decimal comma")
    if evidence.counts["dayfirst", Sign.AMBIGUOUS]:
        words.append("month first" if contract.dayfirst is False else "day first")
    misfits = np.flatnonzero(kinds == Kind.TEXT)
    if len(misfits) and not contract.has_codes:
        example = text_of(cells.iloc[misfits[0]]) or ""
        words.append(f'{len(misfits):,} unfit, such as "{example[:30]}"')
    return ", ".join(words)
