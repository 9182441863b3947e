"""Training without the others: at a site, and in the arms of a comparison.

It is the run's own schema agreement, learner and round loop, with a sum over one party. Each
function takes a population with one client; see `Population.only`.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fl_app.config.alone import PATIENCE
from fl_app.config.settings import Settings
from fl_app.data.columns import column_key
from fl_app.data.splits import Split
from fl_app.inference.saved_model import Model, ModelSpec
from fl_app.learners.learner import Diverged, learner_class
from fl_app.protocol.messages import LONE_RUN, Plan
from fl_app.protocol.query import Arrays, Query
from fl_app.protocol.shard import Shard
from fl_app.server.parties import Parties
from fl_app.server.rounds import Choice, Rounds
from fl_app.server.run_hooks import Entries, RunHooks
from fl_app.server.schema import NoFeatures, agree_schema
from fl_app.server.state import Row, State
from fl_app.targets.classes import Classes
from fl_app.targets.metrics import merit
from fl_app.tasks.encoders.table import TableEncoder
from fl_app.tasks.numeric_labels import NUMBER
from fl_app.tasks.population import Population
from fl_app.tasks.task import Schema

_BLIND_ROUNDS = 50  # of trees or a linear model without validation rows


class Alone(Parties):
    """One party, whose own answer is the sum. Nothing leaves it, so nothing is noised or masked."""

    def __init__(
        self, settings: Settings, population: Population, schema: Schema | None = None
    ) -> None:
        self.population = population
        self.traffic = np.zeros(2)
        settings = _unfederated(settings)
        self.announce(Plan(settings=settings, run=LONE_RUN, trainers={LONE_RUN: 1}, agreed=schema))

    def announce(self, plan: Plan) -> None:
        self.plan = plan
        self._shard = Shard(LONE_RUN, plan, self.population, range(1))

    def ask(
        self, queries: Sequence[Query], node: str | None = None, round: int = 0
    ) -> list[Arrays]:
        answers = [query.compute(self._shard) for query in queries]
        return [{name: np.asarray(a[name], np.float64) for name in a} for a in answers]


@dataclass(frozen=True, eq=False)
class Fit:
    """A model at one party, with how it was trained and how it scores on that party's rows."""

    model: Model
    settings: Settings
    choice: Choice
    history: tuple[Row, ...]

    @property
    def merit(self) -> tuple[float, float]:
        """On the validation rows; higher is better."""
        validation = self.choice.validation
        return merit(validation, self.settings.select) if validation else (0.0, 0.0)


def train_alone(
    candidates: Sequence[Settings],
    population: Population,
    classes: tuple[str, ...],
    shared_table: Entries | None = None,
) -> Fit | None:
    """The best on its validation rows of all that the party tries. None if its rows are too few."""
    if not len(population.span(Split.TRAIN)):
        return None
    fits = []
    for settings in candidates:
        schema = own_schema(settings, population, classes, shared_table)
        if schema:
            fits.append(best_recipe(settings, population, schema))
    return max(fits, key=lambda fit: fit.merit, default=None)


def train_again(fit: Fit, population: Population) -> Model:
    """A lone model from other training rows, after as many rounds as it had."""
    before = fit.model.spec.agreed
    schema = own_schema(fit.settings, population, before.classes, before.risk)
    if schema is None or schema.classes != before.classes:
        schema = before
    schema = schema.but(quantity=before.quantity)  # the unit of a blend's weights
    init = initial_model(fit.settings)
    return train(fit.settings, population, schema, init, fit.choice.round).model


def best_recipe(settings: Settings, population: Population, schema: Schema) -> Fit:
    """The run's model, trained in each of the ways that its learner would try alone."""
    rows = len(population.span(Split.TRAIN))
    init = initial_model(settings)
    recipes = learner_class(settings).recipes_alone(settings, rows)
    fits = [train(recipe, population, schema, init) for recipe in recipes]
    return max(fits, key=lambda fit: fit.merit)


def fine_tune(
    settings: Settings, population: Population, model: Model, rounds: int | None = None
) -> Fit:
    """The model trained further, by default for as long as the validation rows show a gain."""
    schema = model.spec.agreed
    is_known = schema.target.is_known(population.task.targets(population.rows, schema))
    population = population.only_rows(is_known)
    rows = max(1, len(population.span(Split.TRAIN)))
    usual = learner_class(settings).recipes_alone(settings, rows)[0]
    usual = usual.but(patience=min(usual.patience or PATIENCE, PATIENCE))
    return train(usual, population, schema, model, rounds)


def own_schema(
    settings: Settings,
    population: Population,
    classes: tuple[str, ...],
    shared_table: Entries | None = None,
) -> Schema | None:
    """The schema from the party's own counts. None if they are too few for any input.

    `shared_table` is what the federation has summed for all, such as shared risk.
    """
    positive = Classes(classes).positive
    settings = settings.but(data=settings.data.but(positive=positive), public_schema=None)
    party = Alone(settings, population)
    keeps_all = settings.init or population.dataset.roles.raw  # a model may count on their places
    columns = population.rows.columns if keeps_all else _varying_columns(population)
    table = shared_table or RunHooks.of(population.task).share_alone(settings, population)
    try:
        return agree_schema(
            party, population.task, columns, classes or (NUMBER,), population.dataset.roles, table
        )[0]
    except NoFeatures:
        return None


def train(
    settings: Settings,
    population: Population,
    schema: Schema,
    init: Model | None = None,
    limit: int | None = None,
) -> Fit:
    """One model, after `limit` rounds at most. With `init`, that may stay as it is."""
    party = Alone(settings, population, schema)
    learner = learner_class(party.plan.settings)(party.plan, population.task)
    rounds = Rounds(learner, party, len(population.span(Split.VALIDATION)))
    state = State(learner.start(init.module if init else None))
    if limit is None:
        limit = _limit(settings, population, continues=init is not None)
    if init:
        state = rounds.validate(state)
    with suppress(Diverged):  # the best round so far stands
        while state.round < limit and not rounds.finished(state):
            state = rounds.advance(state)
        if state.round:
            state = rounds.validate(state)
    choice = rounds.choose(state)
    spec = ModelSpec.of(settings, population.dataset.roles, schema, choice.margin)
    model = Model(spec, learner.model(choice.arrays))
    return Fit(model, party.plan.settings, choice, state.history)


def initial_model(settings: Settings) -> Model | None:
    """The model of the run that `init=` names."""
    if not settings.init:
        return None
    named = settings.task.target, settings.model.target
    return Model.load(Path(settings.init) / "model", trusted=named)


def _limit(settings: Settings, population: Population, continues: bool) -> int:
    if not len(population.span(Split.TRAIN)):
        return 0
    if len(population.span(Split.VALIDATION)):
        return settings.rounds
    # Nothing can show a change for the better, or say when to stop.
    if continues:
        return 0
    rounds = (settings.patience or PATIENCE) if settings.model.is_network else _BLIND_ROUNDS
    return min(rounds, settings.rounds)


def _varying_columns(population: Population) -> tuple[str, ...]:
    """A constant column teaches nothing, and would leave a network with untrained weights."""
    rows = population.rows_of(Split.TRAIN)
    if not isinstance(population.task, TableEncoder):
        return rows.columns

    def varies(name: str) -> bool:
        cells = rows[column_key(name)]
        return bool((cells != cells[0]).any())

    return tuple(filter(varies, rows.columns))


def _unfederated(settings: Settings) -> Settings:
    """Without all that only makes sense among several parties."""
    return settings.but(
        dp=settings.dp.but(name="none", epsilon=None),
        attack=settings.attack.but(share=0.0),
        strategy=settings.strategy.as_fedavg(),
        client=settings.client.but(mods=()),
        secure_sum=False,
        stragglers=0.0,
        dropouts=0.0,
        clients_per_round=None,
        eval_every=1,
    )
