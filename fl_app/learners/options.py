"""What the learners' own `model.*` settings have in common."""

from typing import Annotated, Any, Literal, Self

from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from fl_app.config.frozen import Frozen, Positive
from fl_app.config.settings import ModelSettings
from fl_app.config.validation import checked


class Options(Frozen):
    """Some of a run's `model` settings."""

    @classmethod
    def of(cls, model: ModelSettings) -> Self:
        """The checked values of this class's fields."""
        return checked(cls, model.model_dump(include=set(cls.model_fields)), prefix="model.")


def _with_one_message(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("give balanced, or positive weights by class as in {fraud:10}") from None


ClassWeight = Annotated[
    Literal["balanced"] | dict[str, Positive] | None, WrapValidator(_with_one_message)
]
