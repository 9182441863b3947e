"""Inputs as a client alone would read them.

The arms share a schema, so that they can share their starting weights. It has weights for words
and categories that a client never saw, whose random start would only add noise to its scores.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fl_app.tasks.examples import Inputs
from fl_app.tasks.spam import PADDING, UNKNOWN, Spam
from fl_app.tasks.task import Task


@dataclass(frozen=True)
class _Changed:
    inputs: Inputs
    change: Callable[[np.ndarray], np.ndarray]

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        return self.change(self.inputs[rows])


def familiar(task: Task, inputs: Inputs, train: np.ndarray) -> Inputs:
    """Words outside the `train` rows are unknown, and a feature that is constant there stays so."""
    blocks = (inputs[rows] for rows in np.array_split(train, 1 + len(train) // 4096))
    if isinstance(task, Spam):
        seen = np.unique(np.concatenate([[PADDING], *map(np.unique, blocks)]))
        return _Changed(inputs, lambda ids: np.where(np.isin(ids, seen), ids, UNKNOWN))
    first = inputs[train[:1]][0]
    varies = np.any([(block != first).any(0) for block in blocks], 0)
    return inputs if varies.all() else _Changed(inputs, lambda rows: np.where(varies, rows, first))
