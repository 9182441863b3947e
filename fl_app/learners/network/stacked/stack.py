"""The weights of some clients while they train side by side, with their optimiser state.

Clients finish from the back, so those that still train are always a prefix of every array.
"""

import numpy as np

from fl_app.config import settings
from fl_app.learners.network.arrays import Array, add_at, empty, library, squared_norms, take
from fl_app.learners.network.optimizers import FlatOptimizer, clip_factors
from fl_app.learners.network.stacked.network import StackedNetwork
from fl_app.learners.network.updates import Dense, SparseRows


class ClientEmbeddings:
    """Each client's copy of only the embedding rows that its texts use.

    The other rows never get a gradient, so no optimiser and no proximal term would move them.
    """

    def __init__(
        self, places: slice, start: Array, used: np.ndarray, client: settings.Client
    ) -> None:
        """`start` is (vocabulary, embedding), and `used` a (C, vocabulary) mask."""
        pairs = np.flatnonzero(used)
        self._places, self._client = places, client
        self._owners, self._words = np.divmod(pairs, used.shape[1])
        self.slots = np.empty(used.shape, np.int64)
        self.slots.put(pairs, np.arange(len(pairs)))
        self._start = take(start, self._words)
        self.values = take(start, self._words)
        self._optimizer = FlatOptimizer(self.values, client)
        self._gradient = empty(start, *self.values.shape)

    def keep_first(self, clients: int) -> None:
        count = int(self._owners.searchsorted(clients))
        self._optimizer.keep_first(count)
        self._gradient = self._gradient[:count]

    def with_proximal_term(self, gradient: SparseRows, mu: float) -> SparseRows:
        count = len(pull := self._gradient)
        library(pull).subtract(self.values[:count], self._start[:count], out=pull)
        pull *= mu
        add_at(pull, self.slots[gradient.owners, gradient.words], gradient.values)
        return SparseRows(self._places, self._owners[:count], self._words[:count], pull)

    def step(self, gradient: SparseRows) -> None:
        if gradient.values is self._gradient:  # the proximal term has filled in every row
            self._optimizer.descend(gradient.values)
            return
        slots = self.slots[gradient.owners, gradient.words]
        if self._client.optimizer == "sgd":  # which alone leaves a row without gradient in place
            add_at(self.values, slots, -self._client.lr * gradient.values)
        else:
            self._gradient[:] = 0
            self._optimizer.descend(add_at(self._gradient, slots, gradient.values))

    def change(self) -> SparseRows:
        self.values -= self._start
        return SparseRows(self._places, self._owners, self._words, self.values)


class Stack:
    """C copies of a model. A step is `network.forward`, then `step`."""

    def __init__(
        self,
        stacked: StackedNetwork,
        start: Array,
        table: ClientEmbeddings | None,
        clients: int,
        client: settings.Client,
        mu: float,
    ) -> None:
        """`start` holds the matrices, as (1, len(twin.places))."""
        self._twin, self._start, self._table = stacked, start, table
        self._clip, self._mu = client.clip, mu
        self._weights = library(start).tile(start, (clients, 1))
        self._gradient = empty(start, *self._weights.shape)
        self._optimizer = FlatOptimizer(self._weights, client)
        self.keep_first(clients)

    def keep_first(self, clients: int) -> None:
        self.active = clients
        self._optimizer.keep_first(clients)
        self._gradient = self._gradient[:clients]
        self._gradients = self._twin.split(self._gradient)
        if table := self._table:
            table.keep_first(clients)
            self.network = self._twin.network(self._weights[:clients], table.values, table.slots)
        else:
            self.network = self._twin.network(self._weights[:clients], None)

    def step(self, grad_output: Array) -> None:
        """Descend from the loss's gradient for the logits of the network's last pass."""
        xp, gradient, table = library(grad_output), self._gradient, self._table
        rows = self.network.backward(grad_output)
        for layer, out in zip(self.network.weighted, self._gradients, strict=True):
            xp.matmul(layer.grad_output.swapaxes(0, 1), layer.inputs.swapaxes(0, 1).mT, out=out)
        if self._mu:
            gradient += self._mu * (self._weights[: self.active] - self._start)
            if table:
                rows = table.with_proximal_term(rows, self._mu)
        if self._clip:
            squares = squared_norms(gradient) + (rows.squared_norms(self.active) if table else 0)
            if not (squares <= self._clip**2).all():
                factors = clip_factors(squares, self._clip)[:, None]
                gradient *= factors
                if table:
                    xp.multiply(rows.values, take(factors, rows.owners), out=rows.values)
        self._optimizer.descend(gradient)
        if table:
            table.step(rows)

    def changes(self) -> list[Dense | SparseRows]:
        """Trained minus starting weights. This ends the training."""
        self._weights -= self._start
        matrices = Dense(self._twin.places, self._weights)
        return [matrices, self._table.change()] if self._table else [matrices]
