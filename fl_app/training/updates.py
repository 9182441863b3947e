"""What training hands back: a vector per client, for one chunk of the cohort."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Updates:
    members: np.ndarray  # (c,) positions in the cohort
    losses: np.ndarray  # (c,) mean training loss
    values: np.ndarray  # (c, size)

    def norms(self) -> np.ndarray:
        """(c,) L2 norms, non-finite where the update is."""
        with np.errstate(all="ignore"):
            return np.sqrt(np.vecdot(self.values, self.values))

    def weighted_sum(self, factors: np.ndarray) -> np.ndarray:
        """(size,) sum of factor * update. A factor of 0 keeps out even a NaN."""
        kept = factors != 0
        return factors[kept].astype(np.float32) @ self.values[kept]

    def dense(self) -> np.ndarray:
        """(c, size)"""
        return self.values
