"""Ed25519 signatures, by which sites know each other without trusting the server."""

import base64
import hashlib
import json
import textwrap
from collections.abc import Mapping
from functools import lru_cache

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_FINGERPRINT_BYTES = 10  # finding a second key with the same 80 bits is out of reach
# A server could search for two rosters with one code, which halves the bits. So the hash is slow.
_ROSTER_LETTERS, _ROSTER_ITERATIONS = 20, 100_000


def new_key() -> bytes:
    """A private key."""
    return Ed25519PrivateKey.generate().private_bytes_raw()


def public_key(key: bytes) -> str:
    """In hex."""
    return Ed25519PrivateKey.from_private_bytes(key).public_key().public_bytes_raw().hex()


def sign(key: bytes, content: bytes) -> str:
    """The signature, in hex."""
    return Ed25519PrivateKey.from_private_bytes(key).sign(content).hex()


@lru_cache(maxsize=1024)
def is_signed(public: str, signature: str, content: bytes) -> bool:
    """Whether the holder of this public key has signed the content."""
    try:
        signer = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public))
        signer.verify(bytes.fromhex(signature), content)
    except (InvalidSignature, ValueError):
        return False
    return True


def fingerprint(text: str, size: int = _FINGERPRINT_BYTES) -> str:
    """Of `size` bytes; by default short enough to read out, such as K7Q2-MZ4A-B3XD-PL6E."""
    digest = hashlib.sha256(text.encode()).digest()[:size]
    return "-".join(textwrap.wrap(base64.b32encode(digest).decode(), 4))


def roster_code(peers: Mapping[str, str]) -> str:
    """One code for all the sites' names and public keys, which their owners compare."""
    return _slow_code(json.dumps(sorted(peers.items())))


@lru_cache(maxsize=4)
def _slow_code(text: str) -> str:
    digest = hashlib.pbkdf2_hmac("sha256", text.encode(), b"fl-app roster", _ROSTER_ITERATIONS)
    return "-".join(textwrap.wrap(base64.b32encode(digest).decode()[:_ROSTER_LETTERS], 4))
