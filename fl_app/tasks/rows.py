"""A table's rows between reading and encoding."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from fl_app.data.cells import CELL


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
