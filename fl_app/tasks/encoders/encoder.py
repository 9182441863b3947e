"""What an encoder is: counts -> schema -> the model's input."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from pydantic import Field

from fl_app.config.fields import Frozen
from fl_app.config.settings import ModelSettings, resolve
from fl_app.targets.classes import Classes
from fl_app.targets.quantity import Quantity
from fl_app.targets.target import Target
from fl_app.tasks.rows import Inputs, Rows

T = TypeVar("T")


class Schema(Frozen):
    """What the parties agree on before training. With two classes the second is the positive."""

    columns: tuple[str, ...]
    classes: tuple[str, ...]
    encoder: dict[str, Any]
    # For a label that is a number. There are then no classes.
    quantity: Quantity | None = Field(default=None, exclude_if=lambda quantity: not quantity)
    # The table of `share_risk`, which only the task reads.
    risk: dict[str, Any] | None = Field(default=None, exclude_if=lambda risk: risk is None)
    # What the task takes from the run's settings; see `Task.terms`.
    terms: dict[str, Any] = Field(default={}, exclude_if=lambda terms: not terms)
    # Under DP, the count up to which a value was taken for noise and left out.
    floor: float = Field(default=0.0, exclude_if=lambda floor: not floor)

    @cached_property
    def target(self) -> Target:
        """What the model predicts."""
        return self.quantity or Classes(self.classes)

    def cached(self, name: str, make: Callable[[], T]) -> T:
        """Something that follows from this schema, such as a look-up table, made only once."""
        if name not in self._derived:
            self._derived[name] = make()
        return self._derived[name]

    def but(self, **changes: Any) -> Self:
        """A copy with some values changed, and with nothing cached."""
        return self.model_construct(**self._fields() | changes)

    def __eq__(self, other: object) -> bool:
        """By the fields alone; pydantic would also compare the cached arrays."""
        return isinstance(other, Schema) and self._fields() == other._fields()

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in type(self).model_fields}

    @cached_property
    def _derived(self) -> dict[str, Any]:
        return {}


class Encoder(ABC):
    """Turns a task's rows into a model's input, from counts that add up across parties."""

    # The dotted name of the class with which `audit` tries to read this encoder's words.
    attacks_class: ClassVar[str | None] = None

    @property
    def steps(self) -> int:
        """How many times the parties count, each time knowing the last."""
        return 1

    @abstractmethod
    def sizes(self, schema: Schema, step: int) -> list[int]:
        """The length of each histogram that this step counts."""

    @abstractmethod
    def cells(self, rows: Rows, schema: Schema, step: int) -> Iterator[np.ndarray]:
        """For each histogram, the cell (N,) or cells (N, k) that each row counts in; -1 is none."""

    @abstractmethod
    def agree(
        self, schema: Schema, step: int, counts: list[np.ndarray], min_count: float
    ) -> dict[str, Any]:
        """The next `Schema.encoder`, as JSON values, from the federation's histograms."""

    def under_dp(self) -> Self:
        """The encoder that counts in this one's place when counts cost privacy."""
        return self

    def chosen_revision(self, schema: Schema) -> str | None:
        """`name@revision` if the schema pins a pretrained model to any but its latest revision."""
        return None

    def counts_again(self, schema: Schema) -> bool:
        """Whether taking all steps again would sharpen this schema. Under DP they never are."""
        return False

    @abstractmethod
    def features(self, schema: Schema) -> int:
        """The width of the model's input, or the size of its vocabulary."""

    @abstractmethod
    def encode(self, rows: Rows, schema: Schema) -> Inputs:
        """The model's input for the N rows: an array (N, ...), `Inputs` or a SciPy CSR matrix."""

    def extended(self, earlier: Schema, fresh: Schema) -> Schema:
        """The schema for a run with `init=`, given the one that its own rows would have had.

        Only the encoder of a linear model may add features.
        """
        return earlier

    def places_of(self, earlier: Schema, schema: Schema) -> np.ndarray:
        """(earlier features,): each one's place in an `extended` schema, or -1."""
        return np.arange(self.features(earlier))

    def sources(self, schema: Schema) -> list[str]:
        """For each feature, the column or the words by which a reason names it."""
        return []

    def unseen(self, rows: Rows, schema: Schema) -> tuple[int, int]:
        """How many words or categories the schema lacks, and how many there are in all."""
        return 0, 0

    def recognised(self, rows: Rows, schema: Schema) -> dict[str, int]:
        """For each column that the model uses, how many cells are of a kind or value it knows."""
        return {}


def encoder_for(task: Encoder, model: ModelSettings) -> Encoder:
    """The encoder that the model's class asks for with `make_encoder`, or else the task itself."""
    make_encoder = getattr(resolve(model.target), "make_encoder", None)
    return make_encoder(task, model) if make_encoder else task
