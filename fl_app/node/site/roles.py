"""The columns' roles at a site. What a run names, the site does or refuses."""

import numpy as np

from fl_app.config.data import SHARED_ROLES, Data, Tag, tagged
from fl_app.config.fields import seconds
from fl_app.config.settings import Settings, validate
from fl_app.data.columns import column_key
from fl_app.data.labels import class_indices, merge_classes
from fl_app.data.xes import STANDARD_NAMES
from fl_app.errors import UserError
from fl_app.learners.learner import learner_class
from fl_app.protocol.messages import Refusal
from fl_app.tasks.population import Population
from fl_app.tasks.task import build

_CLASS_ROWS, _CLASS_SHARE = 5, 0.005


def with_roles_of_run(own: Data, asked: Data) -> tuple[Data, list[str]]:
    """The site's settings with those of the run, and the columns that only the run names."""
    changes = {name: getattr(asked, name) for name in tagged(Tag.SERVER)}
    new_columns = []
    for role in SHARED_ROLES:
        ours, theirs = getattr(own, role), getattr(asked, role)
        if not theirs or (ours and _is_same(role, ours, theirs)):
            continue
        # A client column would tell the server how many different values it has.
        if ours or role == "client":
            raise Refusal(f"its config does not have data.{role}={theirs}, which the run names")
        changes[role] = theirs
        if role in tagged(Tag.ROLE):
            new_columns.append(theirs)
    return own.but(**changes), new_columns


def check_roles(settings: Settings, consent: str | None) -> None:
    """Refuse a run that the site's own roles rule out. `consent` is its `share-risk` column."""
    try:
        validate(settings.model_dump())
        if settings.data.weight:  # which the server has not checked, unless the run names it too
            learner_class(settings).check(settings)
    except UserError as error:
        raise Refusal(str(error)) from None
    if settings.dp.on and settings.data.entity and not build(settings.task).has_entities:
        raise Refusal("under dp it protects each data.entity, which this task would not")
    if not settings.share_risk:
        return
    if settings.secure_sum is False:
        raise Refusal("share_risk needs the secure sum")
    counterparty = settings.data.counterparty
    if not counterparty:
        raise Refusal("share_risk needs data.counterparty")
    if column_key(consent or "") != column_key(counterparty):
        raise Refusal(f'it shares no risk unless its config has share-risk = "{counterparty}"')


def check_cases_protected(population: Population, own: Data, own_task: str | None) -> None:
    """Under DP, refuse a task that would protect only single events of the site's log."""
    standard = set(map(column_key, STANDARD_NAMES["case"]))
    is_log = own.case or standard.intersection(map(column_key, population.dataset.columns))
    if is_log and not (population.task.has_cases or own_task):
        raise Refusal("under dp it protects each case, unless its own config names another task")


def check_classes_kept(population: Population, data: Data) -> None:
    """Refuse a `data.classes` that leaves out most of the site's rows, or one of its classes."""
    dataset = population.dataset
    label = dataset.roles.label or dataset.roles.activity or ""
    if not data.classes or column_key(label) in map(column_key, data.accept):
        return
    declared = merge_classes([*data.classes, *population.task.own_classes])
    places = class_indices(dataset.rows.labels, declared)
    lost = dataset.rows.labels[(places < 0) & (dataset.rows.labels.codes >= 0)]
    remedy = f'it can map its labels with data.relabel, or set data.accept = "{label}"'
    if 2 * len(lost) > len(places):
        raise Refusal(f"data.classes would leave out most of its rows; {remedy}")
    if population.task.has_cases or not len(lost):
        return
    # A few rows are strays, unless they may be a declared class under another name.
    lacks_a_class = len(np.unique(places[places >= 0])) < len(declared)
    least = _CLASS_ROWS if lacks_a_class else max(_CLASS_ROWS, _CLASS_SHARE * len(places))
    if lost.value_counts().max() >= least:
        raise Refusal(f"data.classes would leave out one of its classes; {remedy}")


def _is_same(role: str, ours: str, theirs: str) -> bool:
    if role == "label_delay":
        return seconds(ours) == seconds(theirs)
    return column_key(ours) == column_key(theirs)
