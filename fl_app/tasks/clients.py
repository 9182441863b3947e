"""Clients' sizes and label mixes, which only a machine with all the data can know."""

from typing import Any

import numpy as np

from fl_app.data.splits import Split
from fl_app.tasks.population import Population
from fl_app.tasks.task import Schema

MOST_SHOWN = 20


def describe(population: Population, client: int, classes: tuple[str, ...]) -> dict[str, Any]:
    """A client's name, its number of rows, and how many of them each class has."""
    rows = np.concatenate([population.span(part, range(client, client + 1)) for part in Split])
    schema = Schema(columns=(), classes=classes, encoder={})
    labels = population.task.targets(population.rows.take(rows), schema)
    counts = np.bincount(labels[labels >= 0], minlength=len(classes))
    return {"name": population.name(client), "rows": len(rows), "labels": counts.tolist()}


def describe_largest(population: Population, classes: tuple[str, ...]) -> list[dict[str, Any]]:
    """`describe` for the largest clients, unless each is one case and so perhaps one person."""
    if population.cases_are_clients:
        return []
    largest = np.argsort(-np.diff(population.bounds).sum(0), kind="stable")[:MOST_SHOWN]
    return [describe(population, client, classes) for client in sorted(largest.tolist())]
