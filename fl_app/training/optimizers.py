"""SGD, RMSprop (Tieleman and Hinton, 2012) and Adam (Kingma and Ba, 2015), as torch.optim has them.

Each rule treats every entry alone, so one call steps any number of clients.
"""

from types import EllipsisType

from fl_app import settings
from fl_app.training.arrays import Array, library, zeros

EPSILON = 1e-8
RMSPROP_DECAY = 0.99
ADAM_DECAYS = (0.9, 0.999)


class FlatOptimizer:
    """Steps one array of weights in place."""

    def __init__(self, weights: Array, client: settings.Client) -> None:
        self._weights = weights
        self._client = client
        self._steps = 0
        moments = {"sgd": 0, "rmsprop": 1, "adam": 2}[client.optimizer]
        self._moments = zeros(weights, moments, *weights.shape)

    def step(self, gradient: Array) -> None:
        self.descend(gradient * 1)

    def descend(self, gradient: Array, part: slice | EllipsisType = ...) -> None:
        """Step the part of the weights that is still training, overwriting `gradient`."""
        self._steps += 1
        rate = self._client.lr
        if self._client.optimizer == "rmsprop":
            squares = self._moments[0, part]
            squares *= RMSPROP_DECAY
            squares += (1 - RMSPROP_DECAY) * gradient * gradient
            gradient /= library(gradient).sqrt(squares) + EPSILON
        elif self._client.optimizer == "adam":
            means, squares = self._moments[:, part]
            means += (1 - ADAM_DECAYS[0]) * (gradient - means)
            squares += (1 - ADAM_DECAYS[1]) * (gradient * gradient - squares)
            first, second = (1 - decay**self._steps for decay in ADAM_DECAYS)
            gradient = means / (library(gradient).sqrt(squares / second) + EPSILON)
            rate /= first
        gradient *= rate
        weights = self._weights[part]
        weights -= gradient
