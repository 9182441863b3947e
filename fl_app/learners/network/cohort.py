"""The clients of a round: which rows each one trains on at each step, and from which weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fl_app.config import settings
from fl_app.randomness import mix
from fl_app.tasks.rows import Examples

FEISTEL_ROUNDS = 4


@dataclass(frozen=True)
class Batches:
    """Some consecutive steps of C clients. Short batches are padded to one width."""

    rows: np.ndarray  # (steps, C, width) indices into the examples
    mask: np.ndarray  # (steps, C, width) False for padding
    dropout_keys: np.ndarray  # (steps, C, width) uint32 hashes, from which dropout masks are made
    active: list[int]  # for each step, how many of the clients still train


@dataclass(frozen=True)
class Cohort:
    """C clients. Client c owns the `sizes[c]` rows from `starts[c]` on, and at least one."""

    ids: np.ndarray  # all (C,)
    starts: np.ndarray
    sizes: np.ndarray
    epochs: np.ndarray  # a fraction if a client stops within an epoch

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, members: np.ndarray | slice) -> Self:
        return type(self)(
            self.ids[members], self.starts[members], self.sizes[members], self.epochs[members]
        )

    def steps(self, batch_size: int) -> np.ndarray:
        """(C,) how many batches each client trains on in the round."""
        return np.rint(self.epochs * _divide_up(self.sizes, batch_size)).astype(np.int64)

    def stopping_after(self, steps: np.ndarray, batch_size: int) -> Self:
        """The same clients, which take at most (C,) steps."""
        epochs = steps / _divide_up(self.sizes, batch_size).clip(min=1)  # under DP, some lack rows
        return replace(self, epochs=np.minimum(self.epochs, epochs))

    def widths(self, batch_size: int) -> np.ndarray:
        """(C,) the rows in each client's batches, padding included."""
        # BLAS multiplies eight rows faster than it does seven.
        multiples_of_four = 4 * _divide_up(self.sizes, 4)
        padded = np.where(self.sizes > 2, multiples_of_four, self.sizes)
        return np.minimum(batch_size, padded)

    def keys(self, seed: int, round: int) -> np.ndarray:
        """(C,) hashes, the source of all that is random in a client's round."""
        return mix(seed, round, self.ids)

    def rows(self, block: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """All the clients' rows, `block` at a time: each row's member and its index."""
        ends = self.sizes.cumsum()
        shifts = self.starts - (ends - self.sizes)
        total = self.sizes.sum()
        for first in range(0, total, block):
            positions = np.arange(first, min(first + block, total))
            members = ends.searchsorted(positions, side="right")
            yield members, positions + shifts[members]

    def schedule(self, keys: np.ndarray, batch_size: int, block: int) -> Iterator[Batches]:
        """The whole round, about `block` rows at a time. Clients with more steps must be first."""
        steps = self.steps(batch_size)
        width = self.widths(batch_size).max()
        first = 0
        while (steps > first).any():
            active = np.count_nonzero(steps > first)
            block_is_full = first + max(1, block // (active * width))
            # Stopping once half have finished keeps padding from outnumbering the real rows.
            half_have_finished = steps[active // 2]
            stop = int(min(block_is_full, half_have_finished))
            yield self[:active].batches(keys[:active], batch_size, np.arange(first, stop))
            first = stop

    def batches(self, keys: np.ndarray, batch_size: int, steps: np.ndarray) -> Batches:
        """Every client's batch at each of these steps, which count on through the epochs."""
        # Everything below broadcasts to (steps, C, width).
        steps = steps[:, None, None]
        sizes = self.sizes[:, None]
        keys = keys[:, None]
        slots = np.arange(self.widths(batch_size).max())

        epoch, batch = np.divmod(steps, _divide_up(sizes, batch_size))
        running = steps < self.steps(batch_size)[:, None]
        positions = batch * batch_size + slots
        mask = running & (positions < sizes)
        positions *= mask  # padding repeats the client's first row

        # The order within a client's only batch makes no difference.
        shuffled = mask & (sizes > batch_size)
        if shuffled.any():
            _, row_sizes, epoch_keys = np.broadcast_arrays(positions, sizes, mix(keys, epoch))
            positions[shuffled] = _shuffle(
                positions[shuffled], row_sizes[shuffled], epoch_keys[shuffled]
            )
        return Batches(
            rows=self.starts[:, None] + positions,
            mask=mask,
            dropout_keys=mix(keys, steps * batch_size + slots).astype(np.uint32),
            active=running.sum((1, 2)).tolist(),
        )


def _divide_up(numbers: np.ndarray, divisor: int) -> np.ndarray:
    return (numbers + (divisor - 1)) // divisor


def _shuffle(positions: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each position goes under the permutation of range(size) that its key chooses.

    A Feistel network with cycle walking (Black and Rogaway, "Ciphers with Arbitrary Finite
    Domains", 2002) permutes without ever holding a client's whole order.
    """
    base = np.ceil(np.sqrt(sizes)).astype(np.int64)
    high, low = np.divmod(positions, base)
    for turn in range(FEISTEL_ROUNDS):
        tagged = (low + (turn << 32)).view(np.uint64)
        offsets = (mix(keys + tagged) >> np.uint64(32)).view(np.int64)
        high, low = low, (high + offsets) % base
    positions = high * base + low

    # The network permutes range(base ** 2). What lands beyond the size goes through it again.
    outside = positions >= sizes
    if outside.any():
        positions[outside] = _shuffle(positions[outside], sizes[outside], keys[outside])
    return positions


@dataclass(frozen=True)
class TrainingJob:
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
