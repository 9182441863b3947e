"""SGD, RMSprop (Tieleman and Hinton, 2012) and Adam (Kingma and Ba, 2015), as in torch.optim.

Each rule treats every entry alone, so one call steps any number of clients.
"""

import torch

from fl_app.config import settings
from fl_app.learners.network.arrays import Array, computing, library

# RMSprop is Adam without momentum, so late in a run that the bias correction has faded.
DECAYS = {"adam": (0.9, 0.999), "rmsprop": (0.0, 0.99)}
STEPS_BEFORE = {"adam": 0, "rmsprop": 1_000_000}
EPSILON = 1e-8


class FlatOptimizer:
    """Steps one contiguous array of weights in place."""

    def __init__(self, weights: Array, client: settings.Client) -> None:
        self._weights = torch.as_tensor(weights)
        self._rate = client.lr
        self._decays = DECAYS.get(client.optimizer)
        self._moments = [torch.zeros_like(self._weights) for _ in self._decays or ()]
        self._steps = STEPS_BEFORE.get(client.optimizer, 0)
        self._counter = self._weights.new_empty(())

    def keep_first(self, count: int) -> None:
        """From now on, step only `weights[:count]`."""
        self._weights = self._weights[:count]
        self._moments = [moment[:count] for moment in self._moments]

    def step(self, gradient: Array) -> None:
        with computing():
            self.descend(gradient)

    def descend(self, gradient: Array) -> None:
        """`step` for a loop that has already chosen its threads."""
        gradient = torch.as_tensor(gradient, dtype=self._weights.dtype)
        if self._decays is None:
            self._weights.sub_(gradient, alpha=self._rate)
            return
        self._steps += 1
        # The kernel of torch.optim.Adam(fused=True), whose constructor costs seconds of imports.
        torch._fused_adam_(
            [self._weights],
            [gradient.view_as(self._weights).contiguous()],
            self._moments[:1],
            self._moments[1:],
            [],
            [self._counter.fill_(self._steps)],
            lr=self._rate,
            beta1=self._decays[0],
            beta2=self._decays[1],
            weight_decay=0.0,
            eps=EPSILON,
            amsgrad=False,
            maximize=False,
        )


def clip_factors(squared_norms: Array, limit: float) -> Array:
    """What `clip_grad_norm_` would multiply each gradient by."""
    return (limit / (library(squared_norms).sqrt(squared_norms) + 1e-6)).clip(max=1)
