"""A federation's own certificate authority."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

AUTHORITY_DAYS = 20 * 365
CLOCK_SKEW = timedelta(days=1)
CURVE = ec.SECP256R1()


@dataclass(frozen=True)
class Identity:
    """A certificate, with the private key that it certifies."""

    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(CURVE)


def parse_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_pem_private_key(pem, None)
    except TypeError as error:
        raise ValueError("the key has a password") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey) or key.curve.name != CURVE.name:
        raise ValueError("the key is of another kind")
    return key


def key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def new_authority() -> Identity:
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    key, name = new_key(), subject(f"fedpareto authority {x509.random_serial_number() % 16**8:08x}")
    extensions = [x509.BasicConstraints(True, 0), signs_certificates]
    return Identity(key, _sign(key, name, key.public_key(), name, AUTHORITY_DAYS, extensions))


def certify_server(
    authority: Identity, key: ec.EllipticCurvePublicKey, hosts: Sequence[str], days: int
) -> x509.Certificate:
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    names = x509.SubjectAlternativeName(map(_host, hosts))
    return _certify(authority, key, "the server", days, [usage, names])


def certify_client(
    authority: Identity, key: ec.EllipticCurvePublicKey, name: str, days: int
) -> x509.Certificate:
    """The certificate is good for a client only, so its holder cannot pose as the server."""
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
    return _certify(authority, key, name, days, [usage])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _certify(
    authority: Identity,
    key: ec.EllipticCurvePublicKey,
    name: str,
    days: int,
    extensions: Sequence[x509.ExtensionType],
) -> x509.Certificate:
    extensions = [x509.BasicConstraints(False, None), *extensions]
    return _sign(authority.key, authority.certificate.subject, key, subject(name), days, extensions)


def _sign(
    signer: ec.EllipticCurvePrivateKey,
    issuer: x509.Name,
    key: ec.EllipticCurvePublicKey,
    name: x509.Name,
    days: int,
    extensions: Sequence[x509.ExtensionType],
) -> x509.Certificate:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=name,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=now - CLOCK_SKEW,
        not_valid_after=now + timedelta(days=days),
    )
    for extension in (
        *extensions,
        x509.SubjectKeyIdentifier.from_public_key(key),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return builder.sign(signer, hashes.SHA256())
