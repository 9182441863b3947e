"""The keys of a deployment: the server's TLS certificate and the sites' node keys."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fl_app.errors import UserError

VALID_DAYS = 1826
_PLAIN = serialization.NoEncryption()
_KEYGEN = 'make one with: ssh-keygen -t ecdsa -b 384 -N "" -f site.key'


def certify(host: str) -> tuple[bytes, bytes, bytes]:
    """A new authority's certificate, and the server's certificate and key.

    The authority's own key is not kept, so nobody can ever certify another server with it.
    """
    signer, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer, now = x509.Name.from_rfc4514_string("CN=fl-app authority"), datetime.now(UTC)

    def sign(
        subject: x509.Name, own: ec.EllipticCurvePrivateKey, *more: x509.ExtensionType
    ) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=issuer,
            subject_name=subject,
            public_key=own.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(days=VALID_DAYS),
        )
        for extension in (
            x509.BasicConstraints(ca=own is signer, path_length=None),
            x509.SubjectKeyIdentifier.from_public_key(own.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
            *more,
        ):
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical)
        return builder.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)

    only_signs = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    # The proxy and the SuperLink's own processes reach it on loopback.
    names = x509.SubjectAlternativeName(map(_name, dict.fromkeys([host, "localhost", "127.0.0.1"])))
    serves = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH])
    return (
        sign(issuer, signer, only_signs),
        sign(x509.Name.from_rfc4514_string("CN=fl-app server"), key, names, serves),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, _PLAIN),
    )


def new_node_key() -> tuple[bytes, ec.EllipticCurvePublicKey]:
    key = ec.generate_private_key(ec.SECP384R1())
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, _PLAIN), key.public_key()


def openssh(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_ssh_public_key(_read(path))
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise UserError(f"{path} is not the public half of an ECDSA key; {_KEYGEN}")
    return key


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_ssh_private_key(_read(path), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise UserError(f"{path} is not an ECDSA key without a passphrase; {_KEYGEN}")
    return key


def check_certificate(path: Path) -> None:
    try:
        end = x509.load_pem_x509_certificate(_read(path)).not_valid_after_utc
    except ValueError:
        raise UserError(f"{path} is not a certificate; copy it from the kit again.") from None
    if end < datetime.now(UTC):
        raise UserError(f"{path} expired on {end:%Y-%m-%d}; provision new kits.")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
