"""Encoded rows: what a task hands to training and scoring."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np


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
    labels: np.ndarray  # (N,) int64 class indices
