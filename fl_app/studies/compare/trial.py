"""One seed of a comparison: the test rows on which every model is scored."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.inference.evaluation import Evaluation, money_by_row
from fl_app.randomness import generator
from fl_app.server.summary import Result
from fl_app.studies.curves import curves_of
from fl_app.tasks.population import Population
from fl_app.tasks.task import Rows, Schema

if TYPE_CHECKING:  # reports import this module, and do without PyTorch
    from torch import nn

    from fl_app.inference.saved_model import Model

MAX_ALONE = 20  # clients that train alone; of more, a sample does
ALL, OWN = "all", "own"  # whose test rows a metric is of

# The arms, by their keys in result.json and as readers are shown them.
ARMS = {
    "deployed": "After a deployment",
    "federated": "Federated",
    "unshared": "Without shared risk",
    "centralized": "Pooled data",
    "local": "Each client alone",
    "fine_tuned": "Fine-tuned",
    "best": "Each client's blend",
    "scikit_learn": "scikit-learn",
    "baseline": "Model in use",
    "successor": "Most frequent successor",
    "majority": "Majority class",
    "chance": "Chance",
}


@dataclass(frozen=True)
class Entry:
    """One model's test metrics, and how it was trained."""

    seed: int
    arm: str
    client: int | None  # the model's owner, if it is one client's
    metrics: list[dict[str, Any]]  # rows of figures.csv
    curves: dict[str, list[Any]] | None
    method: str = ""
    history: list[dict[str, float | None]] = field(default_factory=list)  # a row per round
    best_round: int | None = None
    capped: bool = False  # whether it was still improving at the last round
    notes: dict[str, Any] = field(default_factory=dict)  # from a federated run's result.json


def client_name(client: Result) -> str:
    """How a sentence calls an item of `per_client`."""
    return f"client {client['name']}" if client["name"].isdigit() else client["name"]


@dataclass(frozen=True, eq=False)
class Trial:
    """Tests a model on everyone's rows, and on those of single clients."""

    settings: Settings
    population: Population = field(repr=False)
    sampled: tuple[int, ...]  # the clients that the comparison looks at one by one
    _logits: dict["nn.Module", np.ndarray] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def clients(self) -> list[int]:
        """The sampled clients that have training rows in this seed."""
        return [client for client in self.sampled if len(self.span(Split.TRAIN, client))]

    @cached_property
    def test_rows(self) -> Rows:
        """Everyone's test rows."""
        return self.population.rows.take(self.span(Split.TEST))

    def span(self, split: Split, client: int | None = None) -> np.ndarray:
        """The numbers of one client's rows in a split, or of everyone's."""
        return self.population.span(split, None if client is None else range(client, client + 1))

    def party(self, client: int | None = None) -> Population:
        """One client's rows, or everyone's, as those of a single party."""
        clients = range(self.population.clients) if client is None else range(client, client + 1)
        return self.population.only(clients)

    def logits(self, model: "Model") -> np.ndarray:
        """(test rows, classes). The parts of blends recur, and each is scored once."""
        for _, part in model.parts:
            if part.module not in self._logits:
                self._logits[part.module] = part.logits(self.test_rows)
        own = self._logits[model.module]
        if not (model.shared and model.applied_blend):
            return own
        shared = self._logits[model.shared.module]
        return model.applied_blend.logits(own, shared, model.places_of(model.shared))

    def forget(self, model: "Model") -> None:
        """Free the logits of a model that no further entry needs."""
        self._logits.pop(model.module, None)

    def enter(
        self,
        arm: str,
        logits: np.ndarray,
        schema: Schema,
        margin: float,
        client: int | None = None,
        **training: Any,
    ) -> Entry:
        """The entry for these logits (test rows, classes). `client` is the model's owner."""

        def evaluated(places: np.ndarray) -> Evaluation:
            rows = self.test_rows.take(places)
            return Evaluation.of(self.population.task, schema, rows, logits[places])

        task, amount = self.population.task, self.population.dataset.roles.amount
        values = money_by_row(task, schema, self.test_rows, logits, margin, amount)
        metrics = []
        holders = self.clients if client is None else [client]
        for holder in (None, *holders):
            for resampled, places in self._test_sets(holder):
                where = {
                    "client": client if holder is None else holder,
                    "scored_on": ALL if holder is None else OWN,
                    "resampled": resampled,
                }
                evaluation = evaluated(places)
                money = {name: float(amounts[places].sum()) for name, amounts in values.items()}
                metrics.append(where | evaluation.metrics(margin) | money)
                if holder is None and not resampled:
                    curves = curves_of(evaluation.scores)
        return Entry(self.settings.seed, arm, client, metrics, curves, **training)

    def _test_sets(self, client: int | None) -> Iterator[tuple[bool, np.ndarray]]:
        """Whether a set is a resample, and its places among the test rows."""
        places = self.span(Split.TEST, client) - self.population.bounds[Split.TEST, 0]
        yield False, places
        if self.settings.data.fixes_test_rows:
            # Only a bootstrap shows the luck in rows that all seeds share.
            random = generator(self.settings.seed, "resample", len(places))
            yield True, random.choice(places, len(places))
