"""A node's clients in one round: local training, with the strategy's client half and the mods."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from fl_app.config.settings import Client
from fl_app.errors import UserError
from fl_app.learners.learner import in_blocks
from fl_app.learners.network import schedule
from fl_app.learners.network.cohort import Cohort
from fl_app.learners.network.mods import Trained, through_mods
from fl_app.learners.network.optimizers import with_scheduled_rate
from fl_app.learners.network.strategies import Clients, Strategy
from fl_app.learners.network.trainer import Trainer
from fl_app.learners.network.updates import Dense, Updates
from fl_app.protocol.query import Arrays
from fl_app.protocol.shard import ClientStore, Shard
from fl_app.tasks.rows import Examples

STRATEGY_PREFIX = "strategy/"  # before the names of a strategy's own arrays
NUMBERS_AT_ONCE = 2**21  # in each (C, size) array that a strategy's client half is handed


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


@dataclass(frozen=True)
class TrainedClients:
    """What c clients send after their training."""

    ids: np.ndarray  # (c,)
    updates: Updates
    reported_rows: np.ndarray  # (c,)
    sums: Arrays  # each (c, ...): what the strategy's `sums` declares
    attack_factors: np.ndarray  # (c,) what each multiplies its update by: 1, unless it attacks

    @cached_property
    def finite(self) -> np.ndarray:
        """(c,) False for a client that has diverged."""
        finite = self.updates.finite() & np.isfinite(self.updates.losses)
        for values in self.sums.values():
            finite &= np.isfinite(values).reshape(len(finite), -1).all(axis=1)
        return finite

    @cached_property
    def rows(self) -> np.ndarray:
        """(c,) each client's weight in the mean: its training rows, or 0 if it has diverged."""
        return self.reported_rows * self.finite

    def sum_of_updates(self, times: np.ndarray) -> np.ndarray:
        """(size,) the sum of each client's update times its own of the (c,) numbers."""
        return self.updates.weighted_sum(times * self.attack_factors)

    def add_statistics_to(self, totals: Arrays) -> None:
        """Add, in place, what a `TrainingQuery` sums beside the updates and their weight."""
        finite = self.finite
        totals["loss"] += self.rows[finite] @ self.updates.losses[finite]
        totals["clients"] += len(finite)
        totals["diverged"] += np.count_nonzero(~finite)
        for name, values in self.sums.items():
            totals[STRATEGY_PREFIX + name] += values[finite].sum(axis=0, dtype=np.float64)


@dataclass(frozen=True)
class LocalRound:
    """One round at one node."""

    shard: Shard
    trainer: Trainer
    strategy: Strategy
    number: int
    broadcast: Arrays
    states: ClientStates | None

    def train(self, weights: np.ndarray, turns: schedule.Turns) -> Iterator[TrainedClients]:
        """Train these clients from the (size,) weights. They come in chunks, in no set order."""
        cohort, rows = schedule.cohort_of(self.shard, turns)
        flips = schedule.attackers(self.shard.plan, cohort.ids, "flip")
        for flip in (False, True):
            members = np.flatnonzero((flips == flip) & (cohort.sizes > 0))
            if not len(members):
                continue
            examples = self._flipped_examples() if flip else self.shard.examples
            if self.strategy.has_client_half or self._client.mods:
                yield from self._with_client_half(weights, examples, cohort, rows, members)
                continue
            # Without either, the updates stay in the compact form that the trainer gives.
            for updates in self._train(weights, examples, cohort[members]):
                found = members[updates.members]
                yield self._trained(cohort.ids[found], updates, rows[found], {})

    def _trained(
        self, ids: np.ndarray, updates: Updates, rows: np.ndarray, sums: Arrays
    ) -> TrainedClients:
        plan = self.shard.plan
        factors = np.where(schedule.attackers(plan, ids, "scale"), plan.settings.attack.scale, 1.0)
        return TrainedClients(ids, updates, rows, sums, factors)

    @cached_property
    def _client(self) -> Client:
        settings = self.shard.plan.settings
        return with_scheduled_rate(settings.client, self.number, settings.rounds)

    def _flipped_examples(self) -> Examples:
        examples = self.shard.examples
        return replace(examples, labels=self.shard.plan.schema.target.flipped(examples.labels))

    def _train(
        self,
        start: np.ndarray,
        examples: Examples,
        cohort: Cohort,
        corrections: np.ndarray | None = None,
    ) -> Iterator[Updates]:
        return self.trainer.train(
            start,
            examples,
            cohort,
            self._client,
            seed=self.shard.plan.settings.seed,
            round=self.number,
            mu=self.strategy.proximal(self.broadcast),
            corrections=corrections,
        )

    def _with_client_half(
        self,
        weights: np.ndarray,
        examples: Examples,
        cohort: Cohort,
        rows: np.ndarray,
        members: np.ndarray,
    ) -> Iterator[TrainedClients]:
        """A block of clients at a time, so that memory does not grow with the cohort."""
        for block in in_blocks(members, NUMBERS_AT_ONCE // len(weights)):
            own = cohort[block]
            clients = Clients(
                ids=own.ids,
                rows=rows[block],
                steps=own.steps(self._client.batch_size),
                settings=self._client,
                layout=self.trainer.layout,
                weights=weights,
                broadcast=self.broadcast,
                state=self.states.load(own.ids, self.number - 1) if self.states else {},
                gradients=partial(self._gradients, weights, examples, own),
            )
            with np.errstate(all="ignore"):  # a client that diverges is left out later
                trained = self._run_client_half(clients, examples, own)
            if self.states:
                self.states.save(own.ids, clients.state, trained.finite, self.number)
            yield trained

    def _run_client_half(
        self, clients: Clients, examples: Examples, cohort: Cohort
    ) -> TrainedClients:
        layout = clients.layout
        shape = len(cohort), layout.size
        start = self.strategy.start(clients)
        if np.shape(start) != (layout.size,):
            _check_shape("start", start, shape)
        start = np.asarray(start, np.float32)
        corrections = self.strategy.correction(clients)
        if corrections is not None:
            _check_shape("correction", corrections, shape)
            corrections = np.asarray(corrections[:, : layout.trainable], np.float32)

        rows = clients.rows
        if self._client.mods:
            updates, losses, rows = self._through_mods(start, examples, cohort, corrections, rows)
        else:
            updates, losses = _gather(self._train(start, examples, cohort, corrections), shape)
        if start is not clients.weights:
            updates += start - clients.weights

        report = self.strategy.report(clients, updates)
        declared = self.strategy.sums(layout)
        for name, own_shape in {"update": (layout.size,), **declared}.items():
            _check_shape(f'report["{name}"]', report.get(name), (len(cohort), *own_shape))
        sent = Dense(slice(None), np.asarray(report["update"], np.float32))
        sums = {name: np.asarray(report[name]) for name in declared}
        members = np.arange(len(cohort))
        return self._trained(cohort.ids, Updates(members, losses, layout.size, [sent]), rows, sums)

    def _through_mods(
        self,
        start: np.ndarray,
        examples: Examples,
        cohort: Cohort,
        corrections: np.ndarray | None,
        rows: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each client's change from its start, its loss and its rows, as the mods leave them."""
        layout = self.trainer.layout
        starts = np.broadcast_to(start, (len(cohort), layout.size))
        config = {name: value.item() for name, value in self.broadcast.items() if not value.ndim}
        config["server-round"] = self.number

        def train(member: int, weights: np.ndarray) -> Trained:
            one = slice(member, member + 1)
            correction = None if corrections is None else corrections[one]
            (updates,) = self._train(weights, examples, cohort[one], correction)
            return Trained(weights + updates.dense()[0], rows[member], updates.losses[0])

        results = []
        for member, client in enumerate(cohort.ids.tolist()):
            own = partial(train, member)
            mods = self._client.mods
            results.append(through_mods(mods, own, starts[member], layout, config, client))
        trained, rows, losses = map(np.array, zip(*results, strict=True))
        return trained - starts, losses, rows

    def _gradients(self, weights: np.ndarray, examples: Examples, cohort: Cohort) -> np.ndarray:
        seed = self.shard.plan.settings.seed
        chunks = self.trainer.gradients(
            weights, examples, cohort, seed=seed, round=self.number, loss=self._client.loss
        )
        return _gather(chunks, (len(cohort), len(weights)))[0]


def _gather(chunks: Iterator[Updates], shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The (C, size) vectors and (C,) losses of all the chunks, in the cohort's order."""
    vectors = np.empty(shape, np.float32)
    losses = np.empty(len(vectors))
    for chunk in chunks:
        vectors[chunk.members] = chunk.dense()
        losses[chunk.members] = chunk.losses
    return vectors, losses


def _check_shape(what: str, array: np.ndarray | None, shape: tuple[int, ...]) -> None:
    if array is None or np.shape(array) != shape:
        found = "nothing" if array is None else np.shape(array)
        raise UserError(
            f"The strategy's {what} must have the shape {shape}, with a row for each client, but "
            f"gave {found}."
        )
