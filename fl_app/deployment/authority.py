"""The keys of a deployment: the server's TLS certificate and the sites' node keys."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fl_app.errors import UserError

VALID_DAYS = 1826
_AUTHORITY_NAME = "CN=fl-app authority"
_NO_PASSWORD = serialization.NoEncryption()
_HOW_TO_MAKE_A_KEY = 'make one with: ssh-keygen -t ecdsa -b 384 -N "" -f site.key'


def certify(host: str) -> tuple[bytes, bytes, bytes]:
    """A new authority's certificate, and the server's certificate and key.

    The authority's own key is not kept, so nobody can ever certify another server with it.
    """
    signer = ec.generate_private_key(ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())
    only_certifies = x509.KeyUsage(
        key_cert_sign=True,
        crl_sign=False,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    # The proxy and the SuperLink's own processes reach it on loopback.
    hosts = dict.fromkeys([host, "localhost", "127.0.0.1"])
    names = x509.SubjectAlternativeName(map(_name, hosts))
    serves = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH])
    return (
        _certificate(_AUTHORITY_NAME, signer, signer, [only_certifies]),
        _certificate("CN=fl-app server", key, signer, [names, serves]),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, _NO_PASSWORD),
    )


def new_node_key() -> tuple[bytes, ec.EllipticCurvePublicKey]:
    """The content of a new site.key, and its public half."""
    key = ec.generate_private_key(ec.SECP384R1())
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, _NO_PASSWORD), key.public_key()


def openssh(key: ec.EllipticCurvePublicKey) -> bytes:
    """A public key as a line of a .pub file."""
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    """A site's public key from a .pub file."""
    try:
        key = serialization.load_ssh_public_key(_read(path))
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise UserError(f"{path} is not the public half of an ECDSA key; {_HOW_TO_MAKE_A_KEY}")
    return key


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """A site's own key."""
    try:
        key = serialization.load_ssh_private_key(_read(path), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise UserError(f"{path} is not an ECDSA key without a passphrase; {_HOW_TO_MAKE_A_KEY}")
    return key


def check_certificate(path: Path) -> None:
    """Fail if a certificate is damaged or has expired."""
    try:
        end = x509.load_pem_x509_certificate(_read(path)).not_valid_after_utc
    except ValueError:
        raise UserError(f"{path} is not a certificate; copy it from the kit again.") from None
    if end < datetime.now(UTC):
        raise UserError(f"{path} expired on {end:%Y-%m-%d}; provision new kits.")


def check_server(kit: Path) -> None:
    """Check a server's certificates and key, before the SuperLink fails on them."""
    check_certificate(kit / "ca.crt")
    check_certificate(kit / "server.crt")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(kit / "server.crt", kit / "server.key", password="")
    except OSError:
        raise UserError(
            f"{kit / 'server.key'} is missing, damaged or not the key of server.crt; "
            "restore it, or provision new kits."
        ) from None


def _certificate(
    subject: str,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    purposes: list[x509.ExtensionType],
) -> bytes:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(_AUTHORITY_NAME),
        subject_name=x509.Name.from_rfc4514_string(subject),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=VALID_DAYS),
    )
    extensions = [
        x509.BasicConstraints(ca=key is signer, path_length=None),
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        *purposes,
    ]
    for extension in extensions:
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return builder.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)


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
