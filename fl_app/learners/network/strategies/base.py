"""What a strategy is: a client half that shapes local training, and a server half that steps.

Weights, updates and gradients are flat float32 vectors of `layout.size` numbers, and
`layout.spans` says where each tensor lies. The client half is called for C clients at once.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fl_app.config.settings import Client
from fl_app.learners.network.weights import Layout
from fl_app.protocol.query import Arrays, Shapes


@dataclass(frozen=True)
class Clients:
    """C clients of one node, in one round."""

    ids: np.ndarray  # (C,) their numbers in the federation
    rows: np.ndarray  # (C,) training rows
    steps: np.ndarray  # (C,) steps of local training in this round
    settings: Client  # `client.*`, with this round's `lr`
    layout: Layout
    weights: np.ndarray  # (size,) from the server
    broadcast: Arrays  # from `Strategy.broadcast`
    state: Arrays  # each (C, ...); what stands here after `report` is kept for later rounds
    gradients: Callable[[], np.ndarray]  # gives (C, size): each one's full gradient at `weights`


@dataclass(frozen=True)
class Replies:
    """What each of a round's C clients sent, in the order of their ids."""

    ids: np.ndarray  # (C,)
    rows: np.ndarray  # (C,)
    losses: np.ndarray  # (C,) mean training loss
    updates: np.ndarray  # (C, size)


@dataclass(frozen=True)
class Round:
    """What the server knows when a round begins."""

    number: int  # from 1
    layout: Layout
    weights: np.ndarray  # (size,) that the clients start from
    clients: int  # that are asked to train


@dataclass(frozen=True)
class Aggregate:
    """What the server learns from a round. Under DP it has the noised `update` alone."""

    update: np.ndarray  # (size,) the clients' mean update, weighted by their rows
    rows: float = 1.0  # the training rows that these clients hold
    share: float = 1.0  # the same, as a share of the federation's
    loss: float = 0.0  # their mean training loss
    sums: Arrays = field(default_factory=dict)  # the totals of what `Strategy.sums` declares
    replies: Replies | None = None  # only for a strategy that is not `summable`


class Strategy:
    """The hooks into the round of fedavg.py. With none of them overridden, it is FedAvg.

    The constructor gets those `strategy.*` settings that it names. An instance keeps nothing from
    round to round: what must last goes in the server's state or in the clients'.

    >>> class HalfSteps(Strategy):
    ...     def step(self, round, state, aggregate):
    ...         return aggregate.update / 2, state
    >>> fl_app.train({"strategy._target_": HalfSteps})
    """

    # Whether sums over the clients are all that the server half needs.
    summable = True
    # Whether a straggler's unfinished update counts.
    keeps_partial_work = False
    # Whether each client starts where the one before it ended.
    sequential = False

    # The server half.

    def first_state(self, layout: Layout) -> Arrays:
        """The server's state before round 1. Checkpoints hold it."""
        return {}

    def broadcast(self, round: Round, state: Arrays) -> Arrays:
        """What the clients are sent beside the weights."""
        return {}

    def step(self, round: Round, state: Arrays, aggregate: Aggregate) -> tuple[np.ndarray, Arrays]:
        """The (size,) change of the weights, and the next state. Nothing is changed in place."""
        return aggregate.update, state

    def check(self, updates: int) -> None:
        """Raise a `UserError` if the strategy cannot work with rounds of this many updates."""

    # The client half.

    def proximal(self, broadcast: Arrays) -> float:
        """How strongly a client's gradient pulls it back to the weights that it started from."""
        return 0.0

    def first_client_state(self, layout: Layout) -> Arrays:
        """One client's state before it first trains. It never leaves the client's node."""
        return {}

    def start(self, clients: Clients) -> np.ndarray:
        """The weights to train from: (size,), or (C, size) if they differ."""
        return clients.weights

    def correction(self, clients: Clients) -> np.ndarray | None:
        """(C, size) that is added to each client's gradient at every step."""
        return None

    def sums(self, layout: Layout) -> Shapes:
        """The shapes of the arrays that a client adds to the round's sums, beside its update."""
        return {}

    def report(self, clients: Clients, updates: np.ndarray) -> Arrays:
        """What the clients send: their `update`, (C, size), and each of `sums`, (C, ...).

        `updates` are their trained weights minus the server's.
        """
        return {"update": updates}

    def personal_weights(self, layout: Layout, weights: np.ndarray, state: Arrays) -> np.ndarray:
        """(C, size) the models that clients with this state use, beside the server's `weights`."""
        raise NotImplementedError

    # What follows from the methods that a subclass overrides.

    @property
    def has_client_half(self) -> bool:
        """Whether it does more at the clients than a proximal term."""
        hooks = "first_client_state", "start", "correction", "sums", "report"
        return any(map(self._overrides, hooks))

    @property
    def has_client_state(self) -> bool:
        """Whether clients remember anything from round to round."""
        return self._overrides("first_client_state")

    @property
    def is_personal(self) -> bool:
        """Whether each client has a model of its own."""
        return self._overrides("personal_weights")

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Strategy, method)
