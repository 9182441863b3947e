"""One seed of a comparison: the split, schema, starting weights and test rows that arms share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.inference.model import Model, build_network
from fl_app.learners.network.trainer import Trainer
from fl_app.protocol.messages import Plan
from fl_app.protocol.metrics import Scores
from fl_app.protocol.shard import score_rows
from fl_app.randomness import generator
from fl_app.reports.curves import curves_of
from fl_app.runtimes.local import LocalGrid
from fl_app.server.agreement import agree_schema, handshake
from fl_app.server.federation import Federation
from fl_app.studies.compare.entries import ALL, OWN, Entry
from fl_app.studies.compare.setup import Setup
from fl_app.tasks.examples import Examples
from fl_app.tasks.population import Population
from fl_app.tasks.task import Schema, build

Logits = Callable[[np.ndarray], np.ndarray]  # of the rows with these numbers


@dataclass(frozen=True, eq=False)
class Trial:
    setup: Setup
    settings: Settings
    population: Population = field(repr=False)
    schema: Schema = field(repr=False)

    @classmethod
    def of(cls, setup: Setup) -> "Trial":
        """With the schema that the federation agrees on when no noise is added."""
        settings = setup.plain.but(secure_sum=False)
        federation = Federation(LocalGrid(1), Plan(settings=settings, run="compare"))
        handshake(federation)
        schema, _ = agree_schema(federation, build(settings.task))
        return cls(setup, settings, setup.population, schema)

    @cached_property
    def examples(self) -> Examples:
        return self.population.examples(self.schema)

    @cached_property
    def trainer(self) -> Trainer:
        network = build_network(self.population.task, self.settings.model, self.schema)
        return Trainer(network, self.settings.device)

    @cached_property
    def start(self) -> np.ndarray:
        settings, task = self.settings, self.population.task
        if settings.init:
            named = settings.task.target, settings.model.target
            return Model.load(Path(settings.init) / "model", trusted=named).weights
        return self.trainer.layout.flatten(
            build_network(task, settings.model, self.schema, settings.seed)
        )

    @cached_property
    def alone(self) -> list[int]:
        """The clients that train alone and have rows to do so with in this seed."""
        return [client for client in self.setup.alone if len(self.rows(Split.TRAIN, client))]

    def rows(self, part: Split, client: int | None = None) -> np.ndarray:
        return self.population.span(part, None if client is None else range(client, client + 1))

    def score(self, logits: Logits, rows: np.ndarray) -> Scores:
        return score_rows(logits, self.examples.labels, rows, len(self.schema.classes))

    def margin(self, logits: Logits, client: int | None = None) -> float:
        """The decision threshold, from the validation rows that the model's owner has."""
        scores = self.score(logits, self.rows(Split.VALIDATION, client))
        return scores.choose_margin(self.settings.threshold)

    def enter(
        self, arm: str, logits: Logits, margin: float, client: int | None = None, **training: Any
    ) -> Entry:
        """Test a model on all test rows, and on those of its owner or else of each client."""
        metrics, curves = [], None
        for holder in (None, *(self.alone if client is None else [client])):
            for resampled, rows in enumerate(self._test_rows(holder)):
                scores = self.score(logits, rows)
                place = {
                    "client": client if holder is None else holder,
                    "scored_on": ALL if holder is None else OWN,
                    "resampled": bool(resampled),
                }
                metrics.append(place | scores.metrics(margin))
                if holder is None and not resampled:
                    curves = curves_of(scores)
        return Entry(self.settings.seed, arm, client, metrics, curves, **training)

    def _test_rows(self, client: int | None) -> Iterator[np.ndarray]:
        yield (rows := self.rows(Split.TEST, client))
        if self.settings.data.time:
            # Every seed has the same latest rows, so only a bootstrap shows the luck in them.
            yield generator(self.settings.seed, "resample", len(rows)).choice(rows, len(rows))
