"""Pairwise masks that cancel in a sum, over 64-bit fixed point.

Bonawitz et al., Practical Secure Aggregation for Privacy-Preserving Machine Learning (CCS 2017),
without its recovery from drop-outs: a sum covers the whole roster or is repeated.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fl_app.errors import UserError

SCALE = 2.0**26  # rounding errors of 100 nodes stay below 1e-6


def new_key() -> bytes:
    return X25519PrivateKey.generate().private_bytes_raw()


def public_key(key: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(key).public_key().public_bytes_raw()


def limit(nodes: int) -> float:
    """The largest value that every node can send without the total wrapping round."""
    return 2.0**63 / SCALE / nodes * (1 - 1e-9)


def mask(values: np.ndarray, key: bytes, roster: Sequence[bytes], counter: int) -> np.ndarray:
    """`values` as uint64 under this node's masks. Never use a key and a counter twice."""
    own = public_key(key)
    if own not in roster or len(set(roster)) != len(roster) or len(roster) < 2:
        raise UserError("A secure sum needs this node and at least one other, each listed once.")
    if not (np.abs(values) < limit(len(roster))).all():
        raise UserError(
            f"A value is beyond the secure sum's range of ±{limit(len(roster)):.3g}, so training "
            "has probably diverged; lower client.lr."
        )
    masked = np.rint(values * SCALE).astype(np.int64).view(np.uint64)
    private, zeros = X25519PrivateKey.from_private_bytes(key), bytes(masked.nbytes)
    context = b"fl-app secure sum" + counter.to_bytes(8) + b"".join(sorted(roster))
    for other in set(roster) - {own}:
        shared = private.exchange(X25519PublicKey.from_public_bytes(other))
        stream_key = HKDF(SHA256(), 32, salt=None, info=context).derive(shared)
        stream = Cipher(algorithms.AES(stream_key), modes.CTR(bytes(16))).encryptor().update(zeros)
        (np.add if own < other else np.subtract)(masked, np.frombuffer(stream, "<u8"), out=masked)
    return masked


def unmask(parts: Iterable[np.ndarray]) -> np.ndarray:
    """The total of every node's values."""
    return np.asarray(sum(parts)).view(np.int64) / SCALE
