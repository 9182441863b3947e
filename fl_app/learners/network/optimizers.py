"""SGD, RMSprop, Adam and AdamW as in torch.optim, and schedules for their rate.

Tieleman and Hinton (2012); Kingma and Ba (2015); Loshchilov and Hutter (2019). Each rule treats
every entry alone, so one call steps any number of clients.
"""

import math

import torch

from fl_app.config import settings
from fl_app.learners.network.arrays import Array, namespace

BETAS = {"adam": (0.9, 0.999), "adamw": (0.9, 0.999), "rmsprop": (0.0, 0.99)}
EPSILON = 1e-8
# RMSprop is Adam without momentum and without bias correction, which has faded by this step.
RMSPROP_FIRST_STEP = 1_000_000


class FlatOptimizer:
    """Steps one contiguous array of weights in place."""

    def __init__(self, weights: Array, client: settings.Client) -> None:
        self._weights = torch.as_tensor(weights)
        self._client = client
        moments = 2
        if client.optimizer == "sgd":
            moments = 1 if client.momentum else 0
        self._moments = [torch.zeros_like(self._weights) for _ in range(moments)]
        self._steps = RMSPROP_FIRST_STEP if client.optimizer == "rmsprop" else 0
        self._steps_tensor = self._weights.new_empty(())

    def keep_first(self, count: int) -> None:
        """From now on, step only `weights[:count]`."""
        self._weights = self._weights[:count]
        self._moments = [moment[:count] for moment in self._moments]

    def step(self, gradient: Array) -> None:
        """Take one step. The gradient has the shape of the weights, and is not changed."""
        gradient = torch.as_tensor(gradient, dtype=self._weights.dtype)
        if self._client.optimizer == "sgd":
            self._sgd(gradient)
        else:
            self._adam(gradient)

    def _sgd(self, gradient: torch.Tensor) -> None:
        client = self._client
        if client.weight_decay:
            gradient = gradient.add(self._weights, alpha=client.weight_decay)
        if client.momentum:
            (velocity,) = self._moments
            gradient = velocity.mul_(client.momentum).add_(gradient)
        self._weights.sub_(gradient, alpha=client.lr)

    def _adam(self, gradient: torch.Tensor) -> None:
        client = self._client
        beta1, beta2 = BETAS[client.optimizer]
        mean, mean_square = self._moments
        self._steps += 1
        # The kernels of torch.optim's fused optimisers, whose constructors import for seconds.
        kernel = torch._fused_adamw_ if client.optimizer == "adamw" else torch._fused_adam_
        kernel(
            [self._weights],
            [gradient.view_as(self._weights).contiguous()],
            [mean],
            [mean_square],
            [],
            [self._steps_tensor.fill_(self._steps)],
            lr=client.lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=client.weight_decay,
            eps=EPSILON,
            amsgrad=False,
            maximize=False,
        )


def with_scheduled_rate(client: settings.Client, round: int, rounds: int) -> settings.Client:
    """The client settings with the rate of this round, which counts from 1."""
    done = (round - 1) / rounds
    factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return client.but(lr=client.lr * factors[client.schedule])


def clip_coefficients(squared_norms: Array, limit: float) -> Array:
    """What `clip_grad_norm_` would multiply each gradient by. DP has a stricter rule."""
    norms = namespace(squared_norms).sqrt(squared_norms)
    return (limit / (norms + 1e-6)).clip(max=1)
