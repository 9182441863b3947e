"""The clients of a round, and which of its rows each one trains on at each step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from fl_app.randomness import mix

FEISTEL_ROUNDS = 4


@dataclass(frozen=True)
class Batches:
    """Some consecutive steps of the first C clients. Short batches are filled with spare rows."""

    rows: np.ndarray  # (steps, C, width) indices into the examples
    real: np.ndarray  # (steps, C, width) False for a spare row
    noise: np.ndarray  # (steps, C, width) uint32 hashes, from which dropout masks are made
    active: list[int]  # for each step, how many of the clients still train


@dataclass(frozen=True)
class Cohort:
    """C clients. Client c owns the `sizes[c]` rows from `starts[c]` on, and at least one."""

    ids: np.ndarray  # all (C,) int64
    starts: np.ndarray
    sizes: np.ndarray
    epochs: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, members: np.ndarray | slice) -> Self:
        return type(self)(
            self.ids[members], self.starts[members], self.sizes[members], self.epochs[members]
        )

    def steps(self, batch_size: int) -> np.ndarray:
        return self.epochs * -(-self.sizes // batch_size)

    def widths(self, batch_size: int) -> np.ndarray:
        """The rows in each one's batches. BLAS multiplies eight rows faster than it does seven."""
        return np.minimum(batch_size, np.where(self.sizes > 2, -(-self.sizes // 4) * 4, self.sizes))

    def keys(self, seed: int, round: int) -> np.ndarray:
        """(C,) hashes, the source of all that is random in a client's round."""
        return mix(seed, round, self.ids)

    def rows(self, block: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each row's client and index, `block` rows at a time."""
        ends, total = self.sizes.cumsum(), self.sizes.sum()
        for first in range(0, total, block):
            places = np.arange(first, min(first + block, total))
            owners = ends.searchsorted(places, side="right")
            yield owners, places + (self.starts + self.sizes - ends)[owners]

    def schedule(self, keys: np.ndarray, batch_size: int, block: int) -> Iterator[Batches]:
        """The round, about `block` rows at a time. Clients with more steps must come first."""
        steps = self.steps(batch_size)
        width = self.widths(batch_size).max()
        first = 0
        while count := np.count_nonzero(steps > first):
            # Stopping once half have finished keeps spare rows from outnumbering the real ones.
            last = int(min(steps[count // 2], first + max(1, block // (count * width))))
            yield self[:count].batches(keys[:count], batch_size, np.arange(first, last))
            first = last

    def batches(self, keys: np.ndarray, batch_size: int, steps: np.ndarray) -> Batches:
        sizes, steps = self.sizes[:, None], steps[:, None, None]
        slots = np.arange(self.widths(batch_size).max())
        epoch, batch = np.divmod(steps, -(-sizes // batch_size))  # (steps, C, 1)
        running = epoch < self.epochs[:, None]
        places = batch * batch_size + slots
        real = running & (places < sizes)
        places *= real
        # The order within a client's only batch makes no difference.
        if (moved := real & (sizes > batch_size)).any():
            arguments = np.broadcast_arrays(places, sizes, mix(keys[:, None], epoch))
            places[moved] = _shuffle(*(argument[moved] for argument in arguments))
        noise = mix(keys[:, None], steps * batch_size + slots).astype(np.uint32)
        return Batches(self.starts[:, None] + places, real, noise, running.sum((1, 2)).tolist())


def _shuffle(places: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each place goes under the permutation of range(size) that its key chooses.

    A Feistel network with cycle walking (Black and Rogaway, "Ciphers with Arbitrary Finite
    Domains", 2002) permutes without ever holding a client's whole order.
    """
    base = np.ceil(np.sqrt(sizes)).astype(np.int64)
    high, low = np.divmod(places, base)
    for turn in range(FEISTEL_ROUNDS):
        offsets = mix(keys + (low + (turn << 32)).view(np.uint64)) >> np.uint64(32)
        high, low = low, (high + offsets.view(np.int64)) % base
    places = high * base + low
    if (outside := places >= sizes).any():
        places[outside] = _shuffle(places[outside], sizes[outside], keys[outside])
    return places
