"""The settings with which one party would train by itself."""

import math
from functools import cache

from fl_app.config.compose import compose, for_classes
from fl_app.config.loading import read_group
from fl_app.config.settings import Settings

MAX_ROUNDS_ALONE = 300  # rounds of a model that trains until validation stops improving
PATIENCE = 10  # rounds without a better validation metric
_PATIENCE_ROWS = 1_000_000  # or this much training, which a large file reaches sooner
# The task settings that `dp` lowers, and that can be raised again without reading the rows anew.
_LOWERED_BY_DP = {"bins", "buckets", "max_words"}


def candidates_alone(settings: Settings, classes: int) -> list[Settings]:
    """The run's model, and then the task's default for so many classes if that is another.

    A party alone needs no noise, so neither has the defaults that suit `dp`.
    """
    task = settings.task
    if task.name not in read_group("task") or task.target != _defaults(task.name).task.target:
        return [settings]  # a task of the user's own has no defaults that we know of
    chosen = _without_dp_defaults(settings) if settings.dp.on else settings
    if getattr(chosen.model, "monotone_constraints", None):
        return [chosen]  # the party may be given this model, so it must keep them too
    defaults = for_classes(_defaults(task.name), classes)
    default = _trained_as(chosen, defaults).but(init=None)
    return [chosen] if default.model == chosen.model else [chosen, default]


def until_no_gain(settings: Settings, rows: int) -> Settings:
    """With the rounds and patience of a party that trains until validation stops improving.

    A federation's rounds are few because each is an exchange, which a party alone does not need.
    """
    patience = settings.patience or PATIENCE
    if settings.model.is_network:
        patience = min(PATIENCE, math.ceil(_PATIENCE_ROWS / max(1, rows)))
    return settings.but(rounds=max(MAX_ROUNDS_ALONE, settings.rounds), patience=patience)


def _without_dp_defaults(settings: Settings) -> Settings:
    task = settings.task
    model = settings.model
    counting = _defaults(task.name).task.model_dump(include=_LOWERED_BY_DP)
    settings = settings.but(task=task.but(**counting))
    if model.name not in read_group("model"):
        return settings
    plain = _defaults(task.name, model.name)
    keeps_own_class = plain.model.target != model.target or plain.model.learner != model.learner
    return _trained_as(settings, plain).but(model=model if keeps_own_class else plain.model)


def _trained_as(settings: Settings, other: Settings) -> Settings:
    keys = ("model", "model_by_default", "client", "strategy", "rounds", "patience")
    return settings.but(**{key: getattr(other, key) for key in keys})


@cache
def _defaults(task: str, model: str | None = None) -> Settings:
    return compose([f"task={task}", f"model={model}"] if model else [f"task={task}"])
