"""The `model.*` settings of the trees, under the names that LightGBM gives them."""

from typing import Annotated, Literal

from pydantic import Field

from fl_app.config.fields import Positive
from fl_app.learners.learner import ClassWeight, Options

NonNegative = Annotated[float, Field(ge=0)]
Rate = Annotated[float, Field(gt=0, le=1)]


class TreeSettings(Options):
    """Their defaults are in conf/model/trees.yaml."""

    learning_rate: Rate
    max_depth: Annotated[int, Field(ge=1, le=16, strict=True)]
    num_leaves: Annotated[int, Field(ge=2, le=4096, strict=True)]
    min_child_weight: Positive
    min_split_gain: NonNegative
    reg_alpha: NonNegative
    reg_lambda: NonNegative
    feature_fraction: Rate
    subsample: Rate | None
    max_bin: Annotated[int, Field(ge=2, le=255, strict=True)]
    monotone_constraints: dict[str, Literal[-1, 0, 1]] | None
    class_weight: ClassWeight
