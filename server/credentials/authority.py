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


@dataclass(frozen=True)
class Identity:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def parse(cls, key: bytes, certificate: bytes) -> "Identity":
        private = serialization.load_pem_private_key(key, None)
        if not isinstance(private, ec.EllipticCurvePrivateKey):
            raise ValueError("the key is of another kind")
        return cls(private, x509.load_pem_x509_certificate(certificate))

    def key_pem(self) -> bytes:
        return self.key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)


def new_authority() -> Identity:
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    name = f"fedpareto authority {x509.random_serial_number() % 16**8:08x}"
    return _issue(None, name, AUTHORITY_DAYS, [signs_certificates])


def new_server(authority: Identity, hosts: Sequence[str], days: int) -> Identity:
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    names = x509.SubjectAlternativeName(map(_host, hosts))
    return _issue(authority, "the server", days, [usage, names])


def new_client(authority: Identity, name: str, days: int) -> Identity:
    """The certificate is good for a client only, so its holder cannot pose as the server."""
    return _issue(authority, name, days, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _issue(
    issuer: Identity | None, name: str, days: int, extensions: Sequence[x509.ExtensionType]
) -> Identity:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    signer = issuer.key if issuer else key
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    builder = x509.CertificateBuilder(
        issuer_name=issuer.certificate.subject if issuer else subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - CLOCK_SKEW,
        not_valid_after=now + timedelta(days=days),
    ).add_extension(x509.BasicConstraints(not issuer, None if issuer else 0), critical=True)
    for extension in (
        *extensions,
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        builder = builder.add_extension(extension, critical=isinstance(extension, x509.KeyUsage))
    return Identity(key, builder.sign(signer, hashes.SHA256()))
