"""A learner: how a model is trained from sums, one round at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator
from torch import nn

from fl_app.config.fields import Frozen, Positive
from fl_app.config.settings import ModelSettings, Settings, checked, resolve
from fl_app.errors import UserError
from fl_app.inference.saved_model import build_module, module_logits
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, RoundSum
from fl_app.protocol.shard import Shard
from fl_app.tasks.task import Task


class Diverged(UserError):
    """Training has left the range of useful numbers."""


class Sampling(NamedTuple):
    """What one round releases under DP, from which the noise is calibrated."""

    queries: int = 1
    rate: float = 1.0  # the `Sensitivity.rate` of each


class Learner(ABC):
    """The class that `model.learner` names. It keeps nothing between calls.

    The state is named arrays, which are never changed in place. Validation, patience, the choice
    of round and checkpoints belong to the round loop. docs/extending.md has a whole learner.

    >>> class Ridge(Learner):
    ...     model_keys = ("coefficients",)
    ...
    ...     def round(self, state, ask, number):
    ...         totals = ask(NormalEquations(width=len(state["coefficients"])))
    ...         return {"coefficients": np.linalg.solve(totals["xx"], totals["xy"])}
    """

    # The arrays of the state that make up the model. Only they go to the nodes to be scored.
    model_keys: ClassVar[tuple[str, ...]]
    # What a user should change when training diverges.
    remedy: ClassVar[str] = "lower the learning rate"
    # By the name of the `dp` option, the dotted name of a learner that trains in this one's place.
    private_learners: ClassVar[dict[str, str]] = {}

    def __init__(self, plan: Plan, task: Task) -> None:
        self.plan = plan
        self.task = task
        self.settings = plan.settings
        self.protection = plan.protection
        self.schema = plan.schema

    @classmethod  # noqa: B027
    def check(cls, settings: Settings) -> None:
        """Raise a `UserError` for settings that cannot work, before any sum is asked for."""

    @abstractmethod
    def start(self, init: nn.Module | None) -> Arrays:
        """The state before round 1. `init` is the model of the run that `init=` names."""

    @abstractmethod
    def round(self, state: Arrays, ask: RoundSum, number: int) -> Arrays:
        """The state after round `number`, which counts from 1. `ask` gives a query's totals."""

    @abstractmethod
    def model(self, state: Arrays) -> nn.Module:
        """An instance of `model._target_`, from the `model_keys` of a state."""

    def logits(self, state: Arrays, shard: Shard, rows: np.ndarray) -> np.ndarray:
        """(len(rows), classes) for these rows of a node, from the `model_keys` of a state."""
        return module_logits(self.model(state), shard.examples.inputs, rows)

    @property
    def is_personal(self) -> bool:
        """Whether each client has a model of its own, by which `logits` scores its rows."""
        return False

    def personal_models(
        self, state: Arrays, shard: Shard, clients: Sequence[int]
    ) -> Iterator[nn.Module]:
        """If `is_personal`, the model of each of these clients of the node."""
        raise NotImplementedError

    def progress(self, state: Arrays) -> dict[str, float | None]:
        """The last round's `clients` and `train_loss` for metrics.csv, where they are known."""
        return {}

    def converged(self, state: Arrays) -> bool:
        """Whether further rounds would change nothing."""
        return False

    def sampling(self) -> Sampling:
        """The queries of one round under DP. The loop refuses a round that asks for more."""
        return Sampling()

    @classmethod
    def recipes_alone(cls, settings: Settings, rows: int) -> list[Settings]:
        """The settings that one party with this many training rows would try by itself."""
        return [settings]

    def diverged(self, number: int, sign: str) -> Diverged:
        """The error for a round in which `sign` shows that training has diverged."""
        return Diverged(f"Training diverged in round {number}: {sign}; {self.remedy}.")

    def new_module(self) -> nn.Module:
        """The untrained `model._target_`, whose weights depend on the seed alone."""
        return build_module(self.task, self.settings.model, self.schema, self.settings.seed)


def learner_class(settings: Settings) -> type[Learner]:
    """The class that `model.learner` names, or the one that takes its place under the run's DP."""
    found = resolve(settings.model.learner)
    if not (isinstance(found, type) and issubclass(found, Learner)):
        raise UserError(f"model.learner={settings.model.learner} is not a subclass of Learner.")
    # They are not inherited, since the replacement would drop whatever a subclass has changed.
    private = vars(found).get("private_learners", {}).get(settings.dp.name)
    return resolve(private) if private else found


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


def in_blocks(items: np.ndarray, size: int) -> list[np.ndarray]:
    """Consecutive views of `size` items each, and of at least one. The last may be shorter."""
    size = max(1, size)
    return [items[start : start + size] for start in range(0, len(items), size)]
