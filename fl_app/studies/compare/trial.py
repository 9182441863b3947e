"""One seed of a comparison: the split, schema, starting weights and test rows that arms share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.inference.model import Model
from fl_app.protocol.metrics import Scores, score_rows
from fl_app.randomness import generator
from fl_app.reports.curves import curves_of
from fl_app.server.alone import Alone
from fl_app.server.schema import agree_schema
from fl_app.studies.compare.entries import ALL, OWN, Entry
from fl_app.studies.compare.setup import Setup
from fl_app.tasks.examples import Examples
from fl_app.tasks.population import Population
from fl_app.tasks.task import Schema

Logits = Callable[[np.ndarray], np.ndarray]  # of the rows with these numbers


@dataclass(frozen=True, eq=False)
class Trial:
    setup: Setup
    settings: Settings
    population: Population = field(repr=False)
    schema: Schema = field(repr=False)

    @classmethod
    def of(cls, setup: Setup) -> "Trial":
        """With the schema of the pooled rows."""
        settings, population = setup.plain, setup.population
        party = Alone(settings.but(secure_sum=False), population.only(range(population.clients)))
        dataset = population.dataset
        schema, _ = agree_schema(party, population.task, dataset.rows.columns, dataset.classes)
        return cls(setup, settings, setup.population, schema)

    @cached_property
    def examples(self) -> Examples:
        return self.population.examples(self.schema)

    @cached_property
    def labels(self) -> np.ndarray:
        """Each row's class."""
        return self.population.task.targets(self.population.rows, self.schema)

    @cached_property
    def init(self) -> Model | None:
        """The model that `init=` names, from which every arm starts."""
        settings = self.settings
        if not settings.init:
            return None
        named = settings.task.target, settings.model.target
        return Model.load(Path(settings.init) / "model", trusted=named)

    def logits_of(self, model: Model) -> Logits:
        """A model's logits by row number, each row encoded with the model's own schema."""
        return lambda rows: model.logits(self.population.rows.take(rows))

    @cached_property
    def alone(self) -> list[int]:
        """The clients that train alone and have rows to do so with in this seed."""
        return [client for client in self.setup.alone if len(self.rows(Split.TRAIN, client))]

    def rows(self, part: Split, client: int | None = None) -> np.ndarray:
        return self.population.span(part, None if client is None else range(client, client + 1))

    def score(self, logits: Logits, rows: np.ndarray) -> Scores:
        return score_rows(logits, self.labels, rows, len(self.schema.classes))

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
