"""The `model.*` settings of the linear models. Their defaults are in conf/model/."""

from typing import Literal, Self

from fl_app.config.frozen import Frozen, Positive
from fl_app.config.settings import ModelSettings
from fl_app.config.validation import checked


class Options(Frozen):
    """Some of a run's `model` settings."""

    @classmethod
    def of(cls, model: ModelSettings) -> Self:
        """The checked values of this class's fields."""
        return checked(cls, model.model_dump(include=set(cls.model_fields)), prefix="model.")


class FitOptions(Options):
    """What the learner minimises."""

    l2: Positive
    class_weight: Literal["balanced"] | dict[str, Positive] | None


class PretrainedOptions(Options):
    """Which sentence encoder embeds the texts."""

    encoder: str
    revision: str | None
