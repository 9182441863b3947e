"""All that happens before a run's first round: anew, or from a checkpoint."""

import math
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from flwr.serverapp import Grid

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.learners.learner import Learner, learner_class
from fl_app.learners.loss import ClassTotals
from fl_app.log import log, log_event
from fl_app.privacy.accounting import Release
from fl_app.protocol.counting import Census
from fl_app.protocol.messages import Plan
from fl_app.server import budget
from fl_app.server.checkpoint import Agreement, load_checkpoint
from fl_app.server.continuation import continued_module, continued_schema, report_changed_categories
from fl_app.server.dates import agree_dates
from fl_app.server.federation import Federation
from fl_app.server.handshake import (
    count_rows,
    handshake,
    held_labels,
    introduction_cost,
    shared_columns,
    shared_roles,
)
from fl_app.server.one_party import initial_model
from fl_app.server.run_hooks import RunHooks
from fl_app.server.schema import agree_inputs, agree_target
from fl_app.server.state import State
from fl_app.targets.metrics import RANKING
from fl_app.tasks.encoders.column import columns_of
from fl_app.tasks.task import Task, build


class Start(NamedTuple):
    """A run that is ready for its next round."""

    federation: Federation
    agreement: Agreement
    state: State


def start(
    grid: Grid, settings: Settings, sites: Mapping[int, str], run: str | None = None
) -> Start:
    """Greet the nodes, agree on the schema and, under DP, divide the budget."""
    run = run or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    federation = Federation(grid, Plan(settings=settings, run=run), sites)
    census = _greet(federation, None)  # which costs nothing, and has every site admit the run
    spent_on_dates = agree_dates(federation)
    if spent_on_dates:  # rows have moved between the splits
        census = count_rows(federation)
    agreement = _agree(federation, census, spent_on_dates)
    _announce(federation, agreement)
    _check_alert_budget(federation, agreement.census.validation)

    settings = federation.plan.settings
    learner = learner_for(federation.plan)
    if settings.refit and learner.is_personal:
        raise UserError("refit cannot renew each client's part of a personal model; leave it out.")
    init = initial_model(settings)
    if init and federation.protection.exact:
        report_changed_categories(federation)
    state = State(learner.start(continued_module(init, agreement.agreed) if init else None))
    return Start(federation, agreement, state)


def resume(grid: Grid, settings: Settings, sites: Mapping[int, str]) -> Start:
    """Greet the nodes of the run in `settings.resume`, which must have the same data as before."""
    agreement, state = load_checkpoint(Path(str(settings.resume)))
    if state.round > settings.rounds:
        raise UserError(f"The run to resume has already done {state.round} rounds.")
    if agreement.trainers.keys() <= set(sites.values()):  # sites that joined since stay out
        sites = {node: name for node, name in sites.items() if name in agreement.trainers}
    federation = Federation(grid, Plan(settings=settings, run=agreement.run), sites)
    if _greet(federation, agreement) != agreement.census:
        raise UserError(
            "The data has changed since this run began; start anew, perhaps with init=."
        )
    _announce(federation, agreement)
    return Start(federation, agreement, state)


def learner_for(plan: Plan) -> Learner:
    """The run's learner, on the server."""
    return learner_class(plan.settings)(plan, build(plan.settings.task))


def _greet(federation: Federation, resumed: Agreement | None) -> Census:
    census = handshake(federation, resumed)
    hellos = list(federation.nodes.hellos.values())
    if federation.nodes.deployed:
        log_event(f"Run {federation.plan.run} with {', '.join(federation.nodes.hellos)}.")
    elif federation.plan.settings.runtime != "local":
        clients = sum(hello.clients for hello in hellos)
        log.info("%s clients run on %s SuperNodes.", f"{clients:,}", hellos[0].nodes)
    return census


def _agree(federation: Federation, census: Census, spent_on_dates: list[Release]) -> Agreement:
    settings = federation.plan.settings
    task: Task = build(settings.task)
    hooks = RunHooks.of(task)
    columns = shared_columns(federation, next(iter(federation.nodes.hellos)))
    schema, spent_on_target = agree_target(federation, task, columns, held_labels(federation))
    schema = schema.but(terms=task.terms(settings, shared_roles(federation)))
    shared = hooks.share(federation)
    schema, spent_on_schema = agree_inputs(federation, task, columns, schema, shared)
    if settings.init:
        schema = continued_schema(federation, task, schema)
    if task.has_texts and columns and not columns_of(schema):
        raise UserError(
            f"model={settings.model.name} reads only the text; leave out data.columns, or choose "
            "model=linear."
        )
    _check_classes(settings, len(schema.classes))
    survey, spent_on_survey = hooks.survey(federation, schema)

    plan = federation.plan.but(agreed=schema, noise=None)
    agreement = Agreement(
        run=plan.run,
        trainers=plan.trainers,
        peers=plan.peers,
        census=census,
        agreed=schema,
        spent=(
            *introduction_cost(federation),
            *spent_on_dates,
            *spent_on_target,
            *spent_on_schema,
            *spent_on_survey,
        ),
        noise=None,
        map=survey,
    )
    return budget.with_noise(agreement, federation, learner_for(plan))


def _announce(federation: Federation, agreement: Agreement) -> None:
    noise = agreement.noise.multiplier if agreement.noise else None
    federation.announce(federation.plan.but(agreed=agreement.agreed, noise=noise))


def _check_classes(settings: Settings, classes: int) -> None:
    if classes == 2:
        return
    if not classes and (settings.select != "loss" or any(dict(settings.threshold).values())):
        raise UserError("A quantity has no classes or alerts; leave out select and threshold.")
    if settings.select in RANKING:
        raise UserError(f"There are {classes} classes, but select={settings.select} needs two.")
    if any(dict(settings.threshold).values()):
        raise UserError(f"There are {classes} classes, but an alert budget needs two.")


def _check_alert_budget(federation: Federation, validation_rows: float) -> None:
    """Refuse a rate that allows less than one alert. Under DP sites tell no number of rows."""
    settings = federation.plan.settings
    name = "alert_rate" if settings.threshold.alert_rate else "false_positive_rate"
    rate = getattr(settings.threshold, name)
    if not (rate and validation_rows):
        return
    rows, kind = validation_rows, "validation rows"
    if federation.plan.protection.exact:
        totals = federation.total(ClassTotals(Split.VALIDATION))
        if name == "false_positive_rate":
            rows = totals["rows"][0]
            kind = f'validation rows of "{federation.plan.schema.classes[0]}"'
        elif totals["weights"][1]:
            # Among sampled rows, an alert on a positive one takes only that row's weight.
            rows = max(rows, totals["weights"].sum() * totals["rows"][1] / totals["weights"][1])
    needed = math.ceil(round(1 / rate, 6))
    if round(rows) < needed:
        raise UserError(
            f"threshold.{name}={rate:g} needs at least {needed:,} {kind}, and there are "
            f"{rows:,.0f}; raise the rate or split.validation, or add rows."
        )
