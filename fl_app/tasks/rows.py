"""A table's rows between reading and encoding, and the encoded examples that training gets."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import pandas as pd

from fl_app.data.cells import CELL, cells_of
from fl_app.data.columns import column_key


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
    weights: np.ndarray | None = None  # float64, from `data.weight`
    baseline: np.ndarray | None = None  # float64, from `data.baseline`; NaN where it is blank
    segments: pd.Categorical | None = None  # from `data.segment`

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, name: str) -> np.ndarray:
        values = self.inputs[name]
        if self.picked is None:
            return values
        if values.dtype == CELL:  # indexing is six times slower for arrays with fields
            return values.take(self.picked)
        return values[self.picked]

    def has_cells(self, key: str) -> bool:
        """Whether the input of this name is a column's typed cells."""
        return key in self.inputs and self.inputs[key].dtype == CELL

    def with_columns(self, columns: Iterable[tuple[str, np.ndarray]], places: np.ndarray) -> Self:
        """The rows with further numeric columns. Row i takes their values at `places[i]`."""
        places = self.for_inputs(places)
        if len(places) == 1:  # one call for all columns, since each call takes longer than a row
            place = int(places[0])
            numbers = {name: values[place] for name, values in columns}
            cells = cells_of(np.array(list(numbers.values())))
            added = dict(zip(numbers, cells[:, None], strict=True))
        else:
            added = {name: cells_of(values[places]) for name, values in columns}
        inputs = self.inputs | {column_key(name): own for name, own in added.items()}
        return replace(self, inputs=inputs, columns=(*self.columns, *added))

    def for_inputs(self, places: np.ndarray) -> np.ndarray:
        """`places` (N,) spread over all of `inputs`, which also hold the rows not picked."""
        if self.picked is None:
            return places
        spread = np.zeros(len(next(iter(self.inputs.values()))), np.int64)
        spread[self.picked] = places
        return spread

    def labelled(self) -> Self:
        """The rows that have a label."""
        has_label = self.labels.codes >= 0
        return self if has_label.all() else self.take(np.flatnonzero(has_label))

    def take(self, index: np.ndarray) -> Self:
        """The rows at these places."""
        return replace(
            self,
            labels=self.labels[index],
            keys=self.keys[index],
            positions=self.positions[index],
            cases=None if self.cases is None else self.cases[index],
            picked=index if self.picked is None else self.picked[index],
            weights=None if self.weights is None else self.weights[index],
            baseline=None if self.baseline is None else self.baseline[index],
            segments=None if self.segments is None else self.segments[index],
        )


class Inputs(Protocol):
    """A model's input for N rows. A NumPy array of shape (N, ...) is one."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        """The input for an index array of any shape S, with shape (*S, ...)."""


@dataclass(frozen=True)
class Features:
    """Numbers followed by one-hot columns, which are spelled out only for the rows asked for."""

    numbers: np.ndarray  # (N, numbers) float32
    hot: np.ndarray  # (N, groups) int32: which indicator is 1; `indicators` itself means none
    indicators: int

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        numbers = self.numbers.take(rows, axis=0)
        if not self.indicators:
            return numbers
        first = numbers.shape[-1]
        width = first + self.indicators
        dense = np.zeros((rows.size, width), np.float32)
        dense[:, :first] = numbers.reshape(rows.size, first)
        hot = self.hot.take(rows.ravel(), axis=0)
        cells = hot + (first + width * np.arange(rows.size))[:, None]
        dense.ravel()[cells[hot < self.indicators]] = 1
        return dense.reshape(*rows.shape, width)


@dataclass(frozen=True)
class Examples:
    """The input and the class of N rows."""

    inputs: Inputs
    labels: np.ndarray  # (N,) int64 class indices, or a quantity's standardised float64 labels
