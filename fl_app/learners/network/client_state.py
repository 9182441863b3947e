"""The state of a strategy's client half, between its arrays and a node's `ClientStore`."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fl_app.errors import UserError
from fl_app.protocol.query import Arrays
from fl_app.protocol.shard import Shard
from fl_app.protocol.store import ClientStore


class ClientStates:
    """Each client's state is one record, with the types and shapes of its first state."""

    def __init__(self, store: ClientStore, first: Arrays) -> None:
        self.store = store
        first = {name: np.asarray(array) for name, array in first.items()}
        self._record = np.dtype([(name, array.dtype, array.shape) for name, array in first.items()])
        self._first = np.array(tuple(first.values()), self._record).tobytes()

    def load(self, ids: np.ndarray, round: int) -> Arrays:
        """Arrays of shape (len(ids), ...), as they were after this round."""
        stored = self.store.load(ids.tolist(), round)
        records = np.frombuffer(b"".join(state or self._first for state in stored), self._record)
        return {name: records[name].copy() for name in self._record.names or ()}

    def save(self, ids: np.ndarray, state: Arrays, chosen: np.ndarray, round: int) -> None:
        """Keep the (len(ids), ...) arrays of the clients that the mask `chosen` selects."""
        records = np.empty(len(ids), self._record)
        shapes = {name: records[name].shape for name in self._record.names or ()}
        if {name: np.shape(array) for name, array in state.items()} != shapes:
            raise UserError(f"The strategy must leave clients.state with the shapes {shapes}.")
        for name in shapes:
            records[name] = state[name]
        states = {int(ids[member]): records[member].tobytes() for member in np.flatnonzero(chosen)}
        self.store.save(states, round)


@contextmanager
def client_states(shard: Shard, first: Arrays) -> Iterator[ClientStates]:
    """The states of a node's clients."""
    assert shard.folder
    with ClientStore.open(shard.folder) as store:
        yield ClientStates(store, first)
