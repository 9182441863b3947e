"""Training without the others: for a site's scorecard, and for the arms of a comparison.

It is the run's own schema agreement, learner and round loop, with a sum over one party.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.inference.model import Model, ModelSpec
from fl_app.learners.learner import Diverged, learner_class
from fl_app.protocol.messages import Plan
from fl_app.protocol.metrics import Metrics, merit
from fl_app.protocol.query import Arrays, Query
from fl_app.protocol.shard import Shard
from fl_app.server.parties import Parties
from fl_app.server.rounds import Rounds
from fl_app.server.schema import NoFeatures, agree_schema
from fl_app.server.state import Row, State
from fl_app.tasks.population import Population

CAP = 300  # rounds
PATIENCE = 10  # rounds without a better validation metric
_PATIENCE_ROWS = 1_000_000  # or, at a site, this much training, which a large file reaches sooner
_NAME = "alone"


class Alone(Parties):
    """One party, whose own answer is the sum. Nothing leaves it, so nothing is noised or masked."""

    def __init__(self, settings: Settings, population: Population) -> None:
        """`population` has one client; see `Population.only`."""
        self.population = population
        self.traffic = np.zeros(2)
        self.announce(Plan(settings=settings, run=_NAME, trainers={_NAME: 1}))

    def announce(self, plan: Plan) -> None:
        self.plan = plan
        self._shard = Shard(_NAME, plan, self.population, range(1))

    def ask(
        self, queries: Sequence[Query], node: str | None = None, round: int = 0
    ) -> list[Arrays]:
        answers = [query.compute(self._shard) for query in queries]
        return [{name: np.asarray(a[name], np.float64) for name in a} for a in answers]


@dataclass(frozen=True, eq=False)
class Fit:
    """A model that one party has trained, and how that went."""

    model: Model
    settings: Settings
    validation: Metrics
    best_round: int
    history: tuple[Row, ...]

    @property
    def merit(self) -> tuple[float, float]:
        """Higher is better."""
        return merit(self.validation, self.settings.select) if self.validation else (0.0, 0.0)


def train_alone(
    settings: Settings,
    population: Population,
    classes: tuple[str, ...],
    recipes: Sequence[Settings] = (),
    init: Model | None = None,
) -> Fit | None:
    """The best on its validation rows of what one party would try. None if its rows are too few.

    `population` has one client. The party has its own schema, or that of `init`, which it trains
    further or keeps as it is. `recipes` replace the learner's own `recipes_alone`.
    """
    rows = len(population.span(Split.TRAIN))
    if not rows:
        return None
    if init:
        schema = init.spec.agreed
    else:
        party = Alone(_unprotected(settings, classes), population)
        try:
            schema, _ = agree_schema(party, population.task, population.rows.columns, classes)
        except NoFeatures:
            return None
    fits = []
    for recipe in recipes or learner_class(settings).recipes_alone(settings, rows):
        party = Alone(_unprotected(recipe, classes), population)
        party.announce(party.plan.but(agreed=schema))
        fits.append(_fit(party, init))
    return max(fits, key=lambda fit: fit.merit)


def at_leisure(settings: Settings, rows: int) -> Settings:
    """With the rounds and patience of a site that trains until validation stops improving."""
    patience = min(PATIENCE, math.ceil(_PATIENCE_ROWS / max(1, rows)))
    return settings.but(rounds=max(CAP, settings.rounds), patience=patience)


def _fit(party: Alone, init: Model | None) -> Fit:
    settings, population = party.plan.settings, party.population
    learner = learner_class(settings)(party.plan, population.task)
    validation_rows = len(population.span(Split.VALIDATION))
    rounds = Rounds(learner, party, validation_rows)
    state = State(learner.start(init.module if init else None))
    limit = settings.rounds
    if not validation_rows:  # so nothing is to wait for, or shows a change for the better
        limit = 0 if init else min(limit, settings.patience or PATIENCE)
    if init:
        state = rounds.validate(state)
    with suppress(Diverged):  # the best round so far stands
        while state.round < limit and not rounds.finished(state):
            state = rounds.advance(state)
        state = rounds.validate(state)
    choice = rounds.choose(state)
    spec = ModelSpec.of(settings, population.dataset.roles, learner.schema, choice.margin)
    model = Model(spec, learner.model(choice.arrays))
    return Fit(model, settings, choice.validation, choice.round, state.history)


def _unprotected(settings: Settings, classes: tuple[str, ...]) -> Settings:
    """Without all that only makes sense among several parties, and with their order of classes."""
    positive = classes[1] if len(classes) == 2 else None
    return settings.but(
        data=settings.data.but(positive=positive),
        dp=settings.dp.but(name="none", epsilon=None),
        attack=settings.attack.but(share=0.0),
        secure_sum=False,
        stragglers=0.0,
        dropouts=0.0,
        clients_per_round=None,
        eval_every=1,
    )
