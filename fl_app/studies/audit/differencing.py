"""What one row holds, as told by the totals of two runs of which only one has that row.

The secure sum is no defence, since the server needs only totals. The first run is the audited one.
The second is played only as far as the one sum that the attack reads, with noise of its own.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from fl_app.data.splits import Split
from fl_app.learners.linear.private_linear import ClippedGradient
from fl_app.privacy.noise import noised
from fl_app.protocol import wire
from fl_app.protocol.counting import CountCells, encoder_of
from fl_app.protocol.shard import Shard
from fl_app.randomness import generator
from fl_app.studies.audit.wiretap import Exchange, counts_words
from fl_app.tasks.population import Population

TARGETS = 5  # rows, each of which is left out of one second run


class Differencing:
    """The server subtracts the two totals, and names the cells that differ most.

    A cell is a text's word or n-gram, or a column's category or range of values.
    """

    def __init__(self, population: Population) -> None:
        self._population = population
        self._exchange: Exchange | None = None

    def hear(self, exchange: Exchange) -> None:
        """Keep the first sum in which a row fills cells of its own."""
        if self._exchange is None and self._has_cells(exchange):
            self._exchange = exchange

    def result(self) -> dict[str, Any] | None:
        """The share of a row's cells that is found, and that guessing the fullest cells finds."""
        exchange = self._exchange
        if exchange is None:
            return None
        first_run = wire.pack(exchange.total, exchange.query.shapes(exchange.plan))
        rows = self._population.span(Split.TRAIN)
        random = generator(exchange.plan.settings.seed, "differencing")
        targets = random.permutation(rows)[:TARGETS]
        cells = found = guessed = 0
        for row in targets:
            filled = self._exact_total(exchange, np.array([row])) != 0
            second_run = _with_noise(exchange, self._exact_total(exchange, rows[rows != row]))
            cells += int(filled.sum())
            found += _right_among_largest(first_run - second_run, filled)
            guessed += _right_among_largest(second_run, filled)
        return {"rows": len(targets), "found": found / cells, "guessing": guessed / cells}

    def _has_cells(self, exchange: Exchange) -> bool:
        if isinstance(exchange.query, ClippedGradient):
            return bool(encoder_of(exchange.plan.settings).attacks_class)
        if not isinstance(exchange.query, CountCells) or "0" not in exchange.total:
            return False
        return counts_words(exchange) or not self._population.task.has_texts

    def _exact_total(self, exchange: Exchange, rows: np.ndarray) -> np.ndarray:
        """The query's flat total if the clients held only these ascending training rows."""
        everyone = self._population
        bounds = np.searchsorted(rows, everyone.bounds)
        population = replace(everyone, rows=everyone.rows.take(rows), bounds=bounds)
        shard = Shard("all", exchange.plan, population, range(population.clients))
        return wire.pack(exchange.query.compute(shard), exchange.query.shapes(exchange.plan))


def _with_noise(exchange: Exchange, total: np.ndarray) -> np.ndarray:
    plan = exchange.plan
    sensitivity = exchange.query.sensitivity(plan)
    if not (plan.noise and sensitivity):
        return total
    return noised(total, plan.deviation(sensitivity.norm))


def _right_among_largest(values: np.ndarray, filled: np.ndarray) -> int:
    """How many filled cells are among as many of the largest values."""
    named = np.argsort(-np.abs(values))[: filled.sum()]
    return int(filled[named].sum())
