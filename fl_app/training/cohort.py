"""The clients of a round, and which of its rows each one trains on at each step."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fl_app.randomness import mix

FEISTEL_ROUNDS = 2  # each changes both digits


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

    def keys(self, seed: int, round: int) -> np.ndarray:
        """(C,) hashes, the source of all that is random in a client's round."""
        return mix(seed, round, self.ids)

    def batches(
        self, keys: np.ndarray, batch_size: int, steps: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the given steps, and whether each is real or only fills a short batch.

        Both have shape (steps, C, width), where width is that of the fullest batch.
        """
        sizes = self.sizes[:, None]
        epoch, batch = np.divmod(steps[:, None, None], -(-sizes // batch_size))
        places = batch * batch_size + np.arange(min(batch_size, sizes.max()))
        real = places < sizes
        places *= real
        # The order within a client's only batch makes no difference.
        if (moved := real & (sizes > batch_size)).any():
            epoch_keys = mix(keys[:, None], epoch)
            places[moved] = _shuffle(
                *(array[moved] for array in np.broadcast_arrays(places, sizes, epoch_keys))
            )
        return self.starts[:, None] + places, real


def _shuffle(places: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each place goes under the permutation of range(size) that its key chooses.

    A Feistel network with cycle walking (Black and Rogaway, "Ciphers with Arbitrary Finite
    Domains", 2002) permutes without ever holding a client's whole order.
    """
    base = np.ceil(np.sqrt(sizes)).astype(np.int64)
    high, low = np.divmod(places, base)
    for turn in range(2 * FEISTEL_ROUNDS):
        offsets = mix(keys + (low + (turn << 32)).view(np.uint64)) >> np.uint64(2)
        high, low = low, (high + offsets.view(np.int64)) % base
    places = high * base + low
    if (outside := places >= sizes).any():
        places[outside] = _shuffle(places[outside], sizes[outside], keys[outside])
    return places
