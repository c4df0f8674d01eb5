"""One party's folder of credentials, as `fedpareto provision` writes it."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    PublicFormat,
    load_pem_private_key,
)

from .errors import UserError
from .storage import read_json, unreadable

AUTHORITY, CERTIFICATE, KEY, MANIFEST = "ca.pem", "cert.pem", "key.pem", "credentials.json"
REQUEST = "request.pem"
NOTICE = timedelta(days=60)
RENEW = "Renew it with `fedpareto provision --renew`."


@dataclass(frozen=True)
class Credentials:
    folder: Path
    authority: bytes
    certificate: bytes
    key: bytes

    @classmethod
    def read(cls, folder: Path, role: str) -> "Credentials":
        """Read and check a server's or a client's folder."""
        if not (folder / MANIFEST).is_file():
            if (folder / REQUEST).is_file():
                raise UserError(
                    f"{folder} holds no certificate yet. Have its {REQUEST} signed with "
                    f"`fedpareto provision --sign`, and copy the files that come back into it."
                )
            raise UserError(
                f"{folder} holds no credentials. `fedpareto provision --out DIR` writes them to "
                "DIR/server and DIR/clients/NAME."
            )
        if (found := read_json(folder / MANIFEST).get("role")) != role:
            raise UserError(f"{folder} holds the {found}'s credentials, and a {role}'s are needed.")
        if role == "client" and not (folder / KEY).exists():
            raise UserError(
                f"{folder} holds no {KEY}. If this site made its key with `fedpareto enrol`, copy "
                "these files into the folder that enrol wrote, and use that one."
            )
        try:
            keys = cls(folder, *((folder / f).read_bytes() for f in (AUTHORITY, CERTIFICATE, KEY)))
            keys.parsed.verify_directly_issued_by(x509.load_pem_x509_certificate(keys.authority))
            if load_pem_private_key(keys.key, None).public_key() != keys.parsed.public_key():
                raise ValueError("the key is not the certificate's")
        except OSError as error:
            raise unreadable(Path(error.filename or folder), error) from error
        except (ValueError, InvalidSignature) as error:
            raise UserError(
                f"The credentials in {folder} cannot be used "
                f"({str(error) or 'the certificate is from another authority'}). "
                "Copy the whole folder again."
            ) from error
        if has_expired(keys.parsed):
            raise UserError(f"The certificate in {folder} has expired. {RENEW}")
        return keys

    @property
    def parsed(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.certificate)

    def revoked(self) -> tuple[set[str], set[str]]:
        """Read the serial numbers that the server refuses, and the names of removed clients."""
        manifest = read_json(self.folder / MANIFEST)
        return set(manifest.get("revoked", ())), set(manifest.get("removed", ()))


def fingerprint(key: PublicKeyTypes) -> str:
    """Name a public key by the SHA-256 of its SubjectPublicKeyInfo, in DER."""
    encoded = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return f"sha256:{hashlib.sha256(encoded).hexdigest()}"


def name_in(certificate: x509.Certificate | x509.CertificateSigningRequest) -> str:
    return str(certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)[0].value)


def has_expired(certificate: x509.Certificate) -> bool:
    return certificate.not_valid_after_utc < datetime.now(UTC)


def expiry_warnings(certificate: x509.Certificate) -> list[str]:
    end = certificate.not_valid_after_utc
    verb = "expired" if has_expired(certificate) else "expires"
    text = f"The certificate of {name_in(certificate)} {verb} on {end.date()}. {RENEW}"
    return [text] * (end - datetime.now(UTC) < NOTICE)
