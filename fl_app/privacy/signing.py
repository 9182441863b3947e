"""Ed25519 signatures, by which sites know each other without trusting the server."""

import base64
import hashlib
import textwrap
from functools import lru_cache

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_FINGERPRINT_BYTES = 10  # finding a second key with the same 80 bits is out of reach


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
