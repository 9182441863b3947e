"""The settings with which one party would train by itself."""

import math
from functools import cache

from fl_app.config import nested
from fl_app.config.compose import MOST_TREES_CLASSES, compose, for_classes
from fl_app.config.loading import read_group
from fl_app.config.settings import Settings, validate

MAX_ROUNDS_ALONE = 300  # rounds of a model that trains until validation stops improving
PATIENCE = 10  # rounds without a better validation metric
_PATIENCE_ROWS = 1_000_000  # or this much training, which a large file reaches sooner
_SET_BY_DP = ("task", "model", "client", "strategy", "rounds", "patience")  # some of their keys
_WHOLE_TREES = "fl_app.learners.trees.whole_trees.WholeTreeLearner"
_ROWS_FOR_TREES_ALONE = 5000  # events, beyond which the default network is slower and no better


def without_dp(settings: Settings) -> Settings:
    """The same run for a party that needs no noise, and so none of the defaults that suit `dp`."""
    dp, task, model = settings.dp, settings.task.name, settings.model.name
    if not dp.on:
        return settings
    values = settings.model_dump()
    values["dp"] |= {"name": "none", "epsilon": None}
    values["split"]["found"] = None  # the federation's dates may leave one party no rows in a split
    if _is_built_in_task(settings):
        named = [f"model={model}"] if model in read_group("model") else []
        private = _defaults(task, *named, f"dp={dp.name}").model_dump(include=set(_SET_BY_DP))
        plain = _defaults(task, *named).model_dump(include=set(_SET_BY_DP))
        for key in nested.keys(private):
            default = nested.get(private, key)
            if not isinstance(default, dict) and nested.get(values, key) == default:
                nested.put(values, key, nested.get(plain, key))
    return validate(values).but(data=settings.data)


def candidates_alone(settings: Settings, classes: int, rows: int) -> list[Settings]:
    """The model of a run without `dp`, then the task's default for so many classes if another.

    For an event log there are whole trees too, which only a party by itself can train. With many
    training `rows` they take the default's place.
    """
    if not _is_built_in_task(settings):
        return [settings]  # a task of the user's own has no defaults that we know of
    if any(getattr(settings.model, key, None) for key in ("monotone_constraints", "class_weight")):
        return [settings]  # the party's model must keep them too
    defaults = for_classes(_defaults(settings.task.name).but(data=settings.data), classes)
    default = _trained_as(settings, defaults).but(init=None)
    if settings.model.is_network and settings.data.weight:
        candidates = [default]  # a network takes no weights
    else:
        candidates = [settings] if default.model == settings.model else [settings, default]
    if settings.task.name != "journey" or classes > MOST_TREES_CLASSES:
        return candidates
    if rows > _ROWS_FOR_TREES_ALONE:
        is_chosen = not settings.model_by_default or settings.model != default.model
        candidates = candidates[:1] if is_chosen else []
    trees = _as_default_trees(default)
    return [*candidates, trees.but(model=trees.model.but(learner=_WHOLE_TREES))]


def to_go_on_with(settings: Settings) -> Settings:
    """The settings of a lone model, with a learner that `init=` can use in a federation."""
    return _as_default_trees(settings) if settings.model.learner == _WHOLE_TREES else settings


def until_no_gain(settings: Settings, rows: int) -> Settings:
    """With the rounds and patience of a party that trains until validation stops improving.

    A federation's rounds are few because each is an exchange, which a party alone does not need.
    """
    patience = settings.patience or PATIENCE
    if settings.model.is_network:
        patience = min(PATIENCE, math.ceil(_PATIENCE_ROWS / max(1, rows)))
    return settings.but(rounds=max(MAX_ROUNDS_ALONE, settings.rounds), patience=patience)


def _is_built_in_task(settings: Settings) -> bool:
    task = settings.task
    return task.name in read_group("task") and task.target == _defaults(task.name).task.target


def _as_default_trees(settings: Settings) -> Settings:
    return _trained_as(settings, _defaults(settings.task.name, "model=trees"))


def _trained_as(settings: Settings, other: Settings) -> Settings:
    keys = ("model", "model_by_default", "client", "strategy", "rounds", "patience")
    return settings.but(**{key: getattr(other, key) for key in keys})


@cache
def _defaults(task: str, *choices: str) -> Settings:
    return compose([f"task={task}", *choices])
