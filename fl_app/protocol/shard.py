"""The clients that one node hosts, and what they add to each sum."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from fl_app.data.splits import Split
from fl_app.inference.model import build_network
from fl_app.learners.network.trainer import Trainer
from fl_app.protocol.counting import count
from fl_app.protocol.messages import Census, Plan
from fl_app.protocol.metrics import Scores
from fl_app.randomness import mix, uniform
from fl_app.tasks.examples import Examples
from fl_app.tasks.population import Population, remember
from fl_app.tasks.task import Schema

_SCORED_AT_ONCE = 2**21  # logits


@dataclass(frozen=True, eq=False)
class Shard:
    name: str
    plan: Plan
    population: Population
    clients: range
    _samples: dict[tuple[Split, float], np.ndarray] = field(default_factory=dict, init=False)

    @cached_property
    def trainers(self) -> np.ndarray:
        """The clients that can be sampled. Under DP, who has training rows stays secret."""
        clients = np.arange(self.clients.start, self.clients.stop)
        if self.plan.settings.dp.on:
            return clients
        return clients[np.diff(self.population.bounds[Split.TRAIN])[clients] > 0]

    @property
    def schema(self) -> Schema:
        assert self.plan.agreed
        return self.plan.agreed

    @cached_property
    def examples(self) -> Examples:
        return self.population.examples(self.schema)

    @cached_property
    def trainer(self) -> Trainer:
        settings, task = self.plan.settings, self.population.task
        return remember(
            "trainer",
            (task, settings.model, self.schema, settings.device),
            lambda: Trainer(build_network(task, settings.model, self.schema), settings.device),
        )

    def census(self) -> Census:
        population = self.population
        train, validation, test = (len(population.span(part, self.clients)) for part in Split)
        # Simulated nodes share one population, which only the first of them reports.
        first = self.clients.start == 0
        fingerprint = population.fingerprint % 2**28  # within the secure sum's range
        return Census(population.dataset.read * first, train, validation, test, fingerprint * first)

    def count(self, step: int) -> np.ndarray:
        return count(self.plan, self.population, self.clients, step)

    def score(self, weights: np.ndarray, part: Split, sample: float = 1.0) -> Scores:
        if (part, sample) not in self._samples:
            rows = self.population.span(part, self.clients)
            chosen = uniform(mix(self.population.rows.keys[rows])) < sample
            self._samples[part, sample] = rows[chosen]
        rows = self._samples[part, sample]
        return score(self.trainer, weights, self.examples, rows, len(self.schema.classes))


def score(
    trainer: Trainer, weights: np.ndarray, examples: Examples, rows: np.ndarray, classes: int
) -> Scores:
    logits = partial(trainer.logits, weights, examples.inputs)
    return score_rows(logits, examples.labels, rows, classes)


def score_rows(
    logits: Callable[[np.ndarray], np.ndarray], labels: np.ndarray, rows: np.ndarray, classes: int
) -> Scores:
    total, block = np.zeros(Scores.size(classes)), _SCORED_AT_ONCE // classes
    for start in range(0, len(rows), block):
        some = rows[start : start + block]
        total += Scores.of(logits(some), labels[some]).vector
    return Scores(total, classes)
