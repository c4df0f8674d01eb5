"""Enrolment: a site makes its own key, and sends the authority a certificate signing request."""

from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedpareto.core.credentials import CERTIFICATE, KEY, MANIFEST, REQUEST, name_in
from fedpareto.core.errors import UserError, printable
from fedpareto.core.names import valid_name
from fedpareto.core.storage import write_atomic

from .authority import CURVE, key_pem, new_key, parse_key, subject


@dataclass(frozen=True)
class SigningRequest:
    """A site's name and public key. Nothing else in a request reaches its certificate."""

    name: str
    key: ec.EllipticCurvePublicKey

    @classmethod
    def read(cls, file: Path) -> "SigningRequest":
        try:
            return cls._parse(file.read_bytes())
        except OSError as error:
            raise UserError(f"Cannot read the request {file}: {error.strerror}.") from error
        except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion) as error:
            raise UserError(
                f"The request {file} cannot be used: {printable(str(error), 100)}. "
                f"`fedpareto enrol` writes a site's {REQUEST}."
            ) from error

    @classmethod
    def _parse(cls, pem: bytes) -> "SigningRequest":
        try:
            request = x509.load_pem_x509_csr(pem)
            names = request.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
            key = request.public_key()
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError("it is damaged, or it is no signing request") from error
        if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != CURVE.name:
            raise ValueError("its key is not an ECDSA key on the curve P-256")
        if not request.is_signature_valid:
            raise ValueError("its signature is wrong, so it was changed after it was made")
        if len(names) != 1:
            raise ValueError("it must give exactly one common name")
        return cls(valid_name(name_in(request)), key)


def enrol(name: str, out: Path) -> SigningRequest:
    """Write a request into `out`, for the key that is there or else for a new one."""
    try:
        valid_name(name)
    except ValueError as error:
        raise UserError(f"--name: {error}.") from error
    if (out / REQUEST).exists() and (out / KEY).exists():
        if (earlier := SigningRequest.read(out / REQUEST).name) != name:
            raise UserError(f"{out} holds the key of {earlier}. Choose another --out.")
    elif (out / MANIFEST).exists() or (out / CERTIFICATE).exists():
        raise UserError(f"{out} already holds credentials. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True, mode=0o700)
    if not (out / KEY).exists():
        write_atomic(out / KEY, key_pem(new_key()), secret=True)
    try:
        key = parse_key((out / KEY).read_bytes())
    except ValueError as error:
        raise UserError(f"{out / KEY} is no key of fedpareto's. Choose another --out.") from error
    request = x509.CertificateSigningRequestBuilder(subject(name)).sign(key, hashes.SHA256())
    write_atomic(out / REQUEST, request.public_bytes(serialization.Encoding.PEM))
    return SigningRequest(name, key.public_key())
