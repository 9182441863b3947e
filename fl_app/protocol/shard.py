"""The clients that one node hosts: all that a query can see."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fl_app.data.splits import Split
from fl_app.protocol.messages import Plan
from fl_app.tasks.encoders.encoder import Encoder, encoder_for
from fl_app.tasks.examples import Examples
from fl_app.tasks.population import Population

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Shard:
    """A node keeps its shard between messages for as long as the plan stays the same."""

    name: str
    plan: Plan
    population: Population  # all the rows on this machine, which simulated nodes share
    clients: range
    folder: Path | None = None  # for what the clients keep from round to round; made on demand
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @cached_property
    def encoder(self) -> Encoder:
        """What turns rows into the input of the run's model."""
        return encoder_for(self.population.task, self.plan.settings.model)

    @cached_property
    def examples(self) -> Examples:
        """Every row of the population, encoded. `rows` says which of them are this node's."""
        return self.population.examples(self.plan.schema, self.encoder)

    @cached_property
    def trainers(self) -> np.ndarray:
        """The clients that can be sampled. Under DP, who has training rows stays secret."""
        clients = np.arange(self.clients.start, self.clients.stop)
        if self.plan.settings.dp.on:
            return clients
        sizes = np.diff(self.population.bounds[Split.TRAIN])
        return clients[sizes[clients] > 0]

    def rows(self, split: Split) -> np.ndarray:
        """The consecutive numbers of this node's rows in a split."""
        return self.population.span(split, self.clients)

    def units(self, rows: np.ndarray) -> np.ndarray:
        """For ascending rows of one split, the ascending number of the unit that DP protects."""
        if self.plan.settings.dp.name == "client":
            return self.population.owners(rows)
        cases = self.population.rows.cases
        if self.population.dataset.roles.entity:
            cases = self.population.rows.keys.view(np.int64)
        if cases is None:
            return rows
        starts_case = np.diff(cases[rows], prepend=cases[rows[:1]] - 1) != 0
        return np.cumsum(starts_case) - 1

    def cached(self, name: Hashable, make: Callable[[], T]) -> T:
        """A value that is made once. It may be lost between any two messages."""
        if name not in self._cache:
            self._cache[name] = make()
        return self._cache[name]
