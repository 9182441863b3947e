"""The `model.*` settings of the linear models. Their defaults are in conf/model/."""

from fl_app.config.frozen import Positive
from fl_app.learners.options import ClassWeight, Options


class FitOptions(Options):
    """What the learner minimises."""

    l2: Positive
    class_weight: ClassWeight


class PretrainedOptions(Options):
    """Which sentence encoder embeds the texts."""

    encoder: str
    revision: str | None
