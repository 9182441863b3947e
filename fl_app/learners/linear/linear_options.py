"""The `model.*` settings of the linear models. Their defaults are in conf/model/."""

from fl_app.config.fields import Positive
from fl_app.learners.learner import ClassWeight, Options


class FitOptions(Options):
    """What the learner minimises."""

    l2: Positive
    class_weight: ClassWeight


class PretrainedOptions(Options):
    """Which sentence encoder embeds the texts."""

    encoder: str
    revision: str | None
