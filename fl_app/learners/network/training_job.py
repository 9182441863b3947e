"""What an engine is asked to train."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fl_app.config import settings
from fl_app.learners.network.cohort import Cohort
from fl_app.tasks.rows import Examples


@dataclass(frozen=True)
class Job:
    """One round of local training for C clients.

    A step's gradient is that of the loss, plus `mu * (weights - start)`, plus the client's row of
    `corrections`. It is then clipped and handed to the optimiser.
    """

    start: np.ndarray  # (size,) weights that all start from, or (C, size)
    examples: Examples
    cohort: Cohort
    keys: np.ndarray  # (C,) from `Cohort.keys`
    client: settings.Client
    mu: float
    corrections: np.ndarray | None  # (C, trainable)

    def __getitem__(self, members: np.ndarray) -> Self:
        """The job of these members of the cohort."""
        return replace(
            self,
            start=self.start if self.start.ndim == 1 else self.start[members],
            cohort=self.cohort[members],
            keys=self.keys[members],
            corrections=None if self.corrections is None else self.corrections[members],
        )

    @property
    def first_step_is_gradient(self) -> bool:
        """Whether all start alike, and first step by the rate times the loss's gradient."""
        plain = self.client.optimizer == "sgd" and not self.client.clip
        return plain and self.start.ndim == 1 and not self.moves_every_weight

    @property
    def moves_every_weight(self) -> bool:
        """Whether even a weight that the loss never touches, such as an unused word's, changes."""
        return self.corrections is not None or self.client.weight_decay > 0
