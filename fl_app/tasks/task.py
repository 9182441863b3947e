"""What a task is: columns -> counts -> schema -> the model's input."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from fl_app.config.settings import Component, Data, Frozen
from fl_app.data.columns import find_column
from fl_app.data.labels import class_indices, read_labels
from fl_app.errors import UserError
from fl_app.tasks.examples import Inputs


class Schema(Frozen):
    """What the parties agree on before training. With two classes the second is the positive."""

    columns: tuple[str, ...]
    classes: tuple[str, ...]
    encoder: dict[str, Any]


@dataclass(frozen=True)
class Rows:
    """A table's rows as a task has normalised them. Every array has one entry per row."""

    inputs: dict[str, np.ndarray]
    labels: pd.Categorical  # blank where the table gives none
    keys: np.ndarray  # uint64; rows with equal keys share a split
    positions: np.ndarray  # where each row stands in the table
    cases: np.ndarray | None = None  # ascending case numbers, if rows belong together
    columns: tuple[str, ...] = ()  # the names that every party must have
    picked: np.ndarray | None = None  # set by `take`, so that large inputs are not copied

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.inputs[name] if self.picked is None else self.inputs[name][self.picked]

    def take(self, index: np.ndarray) -> Self:
        return replace(
            self,
            labels=self.labels[index],
            keys=self.keys[index],
            positions=self.positions[index],
            cases=None if self.cases is None else self.cases[index],
            picked=index if self.picked is None else self.picked[index],
        )


class Task(ABC):
    """Turns one kind of table into a model's input, from counts that add up across parties."""

    has_cases: ClassVar[bool] = False  # whether a row depends on others of its case
    own_classes: ClassVar[tuple[str, ...]] = ()  # classes that no file spells out

    @property
    def steps(self) -> int:
        """How many times the parties count, each time knowing the last."""
        return 1

    @abstractmethod
    def roles(self, frame: pd.DataFrame, data: Data, where: str) -> Data:
        """`data` with every column that the task needs named. `where` names the table."""

    @abstractmethod
    def rows(self, frame: pd.DataFrame, data: Data, where: str) -> Rows:
        """Normalise a table. `data.label` is None when there is only something to predict."""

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

    @abstractmethod
    def features(self, schema: Schema) -> int:
        """The width of the model's input, or the size of its vocabulary."""

    @abstractmethod
    def encode(self, rows: Rows, schema: Schema) -> Inputs: ...

    def occurrences(self, rows: Rows, classes: tuple[str, ...]) -> np.ndarray:
        """How often the table spells out each class."""
        return np.bincount(class_indices(rows.labels, classes), minlength=len(classes))

    def unseen(self, rows: Rows, schema: Schema) -> tuple[int, int]:
        """How many words or categories the schema lacks, and how many there are in all."""
        return 0, 0

    def recognised(self, rows: Rows, schema: Schema) -> dict[str, int]:
        """For each column that the model uses, how many cells are of a kind or value it knows."""
        return {}


def column(frame: pd.DataFrame, data: Data, role: str, where: str) -> pd.Series:
    """The column that plays a role such as `label`."""
    if (wanted := getattr(data, role)) is None:
        some = ", ".join(f'"{name}"' for name in frame.columns[:12])
        raise UserError(f"Name the {role} column with data.{role}=; {where} has {some}.")
    return frame[find_column(frame.columns, wanted, f"data.{role}", where)]


def labels_of(frame: pd.DataFrame, data: Data, where: str) -> pd.Categorical:
    if data.label is None:
        return pd.Categorical.from_codes(np.full(len(frame), -1), pd.Index([], dtype="str"))
    return read_labels(column(frame, data, "label", where))


def build(component: Component, **known: Any) -> Any:
    """Call the class that `_target_` names with those of the settings that it takes."""
    try:
        target = resolve_name(component.target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import {component.target} ({error}); its package must be installed on the "
            "server and on every node."
        ) from None
    signature = inspect.signature(target)
    offered = component.model_dump() | known
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        return target(**arguments)
    except (TypeError, ValueError) as error:
        reason = " ".join(str(error).split()).partition(" [type=")[0]
        raise UserError(f"Cannot build {component.target}: {reason}.") from None
