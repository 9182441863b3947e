"""How a party's own model and the shared one make one score."""

import numpy as np

from fl_app.config.fields import Frozen


class Blend(Frozen):
    """The logits are `own` and `shared` times each part's log-probabilities, plus `bias`."""

    own: float
    shared: float
    bias: tuple[float, ...]  # for each class of the own part
    checksum: str | None = None  # of the shared part's folder

    @property
    def share(self) -> float:
        """The shared part's share of the two weights."""
        return self.shared / (self.own + self.shared)

    def logits(self, own: np.ndarray, shared: np.ndarray, places: np.ndarray) -> np.ndarray:
        """(N, classes) float32, from the arguments of `aligned`."""
        own, shared = aligned(own, shared, places)
        return (self.own * own + self.shared * shared + self.bias).astype(np.float32)


def aligned(
    own: np.ndarray, shared: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Both parts' log-probabilities of the own part's classes, each (N, classes).

    `own` are logits (N, classes), and `shared` logits (N, K) of the classes at the (K,) `places`.
    A class that the shared part lacks keeps the own part's chance, and it divides the rest.
    A quantity's single logit stays as it is.
    """
    if own.shape[1] == 1:
        return own.astype(np.float64), shared.astype(np.float64)
    own, shared = log_probabilities(own), log_probabilities(shared)
    if len(places) < own.shape[1]:
        shared += np.logaddexp.reduce(own[:, places], axis=1, keepdims=True)
    widened = own.copy()
    widened[:, places] = shared
    return own, widened


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    """(N, classes) float64, from logits of that shape."""
    shifted = np.subtract(logits, logits.max(axis=1, keepdims=True), dtype=np.float64)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
