"""Pairwise masks that cancel in a sum, over 64-bit fixed point.

Bonawitz et al., Practical Secure Aggregation for Privacy-Preserving Machine Learning (CCS 2017),
without its recovery from drop-outs: a sum covers the whole roster or is repeated.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fl_app.errors import UserError

SCALE = 2.0**26  # rounding errors of 100 nodes stay below 1e-6


def new_key() -> bytes:
    """A private X25519 key."""
    return X25519PrivateKey.generate().private_bytes_raw()


@lru_cache(maxsize=128)
def public_key(key: bytes) -> bytes:
    """The public half of a key."""
    return X25519PrivateKey.from_private_bytes(key).public_key().public_bytes_raw()


def limit(nodes: int) -> float:
    """The largest value that every node can send without the total wrapping round."""
    return 2.0**63 / SCALE / nodes * (1 - 1e-9)


def mask(values: np.ndarray, key: bytes, roster: Sequence[bytes], context: bytes) -> np.ndarray:
    """`values` as uint64 under this node's masks. Never use a key and a context twice.

    The masks cancel only if all nodes have the same `context`.
    """
    own = public_key(key)
    if own not in roster or len(set(roster)) != len(roster) or len(roster) < 2:
        raise UserError("A secure sum needs this node and at least one other, each listed once.")
    if not (np.abs(values) < limit(len(roster))).all():
        raise UserError(
            f"A value is beyond the secure sum's range of ±{limit(len(roster)):.3g}; scale "
            "down large inputs or weights (task.scale=true scales a table's columns) or, if "
            "training has diverged, lower the learning rate."
        )
    masked = np.rint(values * SCALE).astype(np.int64).view(np.uint64)
    zeros = bytes(masked.nbytes)
    info = b"fl-app secure sum" + context + b"".join(sorted(roster))
    for other in set(roster) - {own}:
        stream_key = HKDF(SHA256(), 32, salt=None, info=info).derive(_shared_secret(key, other))
        cipher = Cipher(algorithms.AES(stream_key), modes.CTR(bytes(16)))
        stream = np.frombuffer(cipher.encryptor().update(zeros), "<u8")
        if own < other:
            masked += stream
        else:
            masked -= stream
    return masked


def unmask(parts: Iterable[np.ndarray]) -> np.ndarray:
    """The total of every node's values."""
    return np.asarray(sum(parts)).view(np.int64) / SCALE


@lru_cache(maxsize=4096)  # every pair of the 64 nodes that one process may simulate
def _shared_secret(key: bytes, other: bytes) -> bytes:
    private = X25519PrivateKey.from_private_bytes(key)
    return private.exchange(X25519PublicKey.from_public_bytes(other))
