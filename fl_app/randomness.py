"""Repeatable randomness: every draw is a function of the seed and of what it is drawn for.

Nothing that privacy rests on comes from here; see `fl_app.privacy.noise`.
"""

import zlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike


def generator(seed: int, purpose: str, *numbers: int) -> np.random.Generator:
    """An independent stream for each seed, purpose and (say) round."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *numbers])


def mix(first: ArrayLike, *others: ArrayLike) -> np.ndarray:
    """Hash broadcastable integer arrays into uint64, with the finaliser of SplitMix64.

    Stored schemas hold these hashes, so the function must never change.
    """
    state = np.zeros(1, np.uint64)
    for part in (first, *others):
        state = state + np.asarray(part).astype(np.uint64, copy=False)
        state += np.uint64(0x9E3779B97F4A7C15)
        state ^= state >> np.uint64(30)
        state *= np.uint64(0xBF58476D1CE4E5B9)
        state ^= state >> np.uint64(27)
        state *= np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    """(len(texts),) uint64 hashes that are the same on every machine."""
    return hash_bytes(text.encode(errors="replace") for text in texts)


def hash_bytes(strings: Iterable[bytes]) -> np.ndarray:
    """As `hash_texts`, for encoded texts."""
    checksums = np.fromiter(map(zlib.crc32, strings), np.uint64)
    return mix(checksums)


def uniform(hashes: np.ndarray) -> np.ndarray:
    """uint64 hashes as float64 numbers in [0, 1), from their top 53 bits."""
    return (hashes >> np.uint64(11)) * 2.0**-53
