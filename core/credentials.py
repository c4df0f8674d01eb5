"""One party's folder of credentials, as `fedpareto provision` writes it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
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
DAMAGED = (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion)
"""What reading a damaged key or certificate may raise."""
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
        except OSError as error:
            raise unreadable(Path(error.filename or folder), error) from error
        keys._require_sound()
        keys._require_current()
        return keys

    def _require_sound(self) -> None:
        if b"ENCRYPTED" in self.key:
            raise UserError(
                f"{self.folder / KEY} has a password, which a service cannot type. Store it "
                f"without one: openssl pkey -in {KEY} -out NEW.pem"
            )
        with self._blaming(AUTHORITY, "its own signature is wrong"):
            authority = x509.load_pem_x509_certificate(self.authority)
            authority.verify_directly_issued_by(authority)
        with self._blaming(CERTIFICATE, "the certificate is from another authority"):
            self.parsed.verify_directly_issued_by(authority)
        with self._blaming(KEY, "it is no key"):
            if load_pem_private_key(self.key, None).public_key() != self.parsed.public_key():
                raise ValueError("the key is not the certificate's")

    @contextmanager
    def _blaming(self, file: str, reason: str) -> Iterator[None]:
        try:
            yield
        except DAMAGED as error:
            raise UserError(
                f"The credentials in {self.folder} cannot be used ({file}: "
                f"{str(error) or reason}). Copy the whole folder again."
            ) from error

    def _require_current(self) -> None:
        if has_expired(self.parsed):
            raise UserError(f"The certificate in {self.folder} has expired. {RENEW}")
        start, now = self.parsed.not_valid_before_utc, datetime.now(UTC)
        if now < start:
            raise UserError(
                f"The certificate in {self.folder} is not yet valid. It starts at "
                f"{start:%Y-%m-%d %H:%M} UTC, and this machine's clock says {now:%Y-%m-%d %H:%M}. "
                "Set the clock right, here or where the certificate was made."
            )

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
