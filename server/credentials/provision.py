"""The folders of credentials: one for the authority, one for the server, one for each client."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from fedpareto.core import migrations
from fedpareto.core.credentials import AUTHORITY, CERTIFICATE, DAMAGED, KEY, MANIFEST
from fedpareto.core.errors import UserError
from fedpareto.core.names import client_folders, valid_name
from fedpareto.core.storage import blaming, read_json, write_atomic, write_json

from .authority import (
    Identity,
    certify_client,
    certify_server,
    key_pem,
    new_authority,
    new_key,
    parse_key,
)
from .enrolment import SigningRequest
from .manifest import Manifest
from .pinning import keys_of, pin, sites_to_pin

DEFAULT_DAYS = 365


@dataclass(frozen=True)
class _Contents:
    """What goes into one party's folder. An enrolled site's has no key."""

    key: ec.EllipticCurvePrivateKey | None
    certificate: x509.Certificate
    manifest: dict[str, Any]

    def write(self, folder: Path, authority: Identity) -> None:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if self.key:
            write_atomic(folder / KEY, key_pem(self.key), secret=True)
        write_atomic(folder / CERTIFICATE, self.certificate.public_bytes(Encoding.PEM))
        write_atomic(folder / AUTHORITY, authority.certificate.public_bytes(Encoding.PEM))
        write_json(folder / MANIFEST, self.manifest)


def provision(
    out: Path,
    hosts: Sequence[str],
    clients: Sequence[str],
    *,
    sign: Sequence[SigningRequest] = (),
    remove: Sequence[str] = (),
    renew: bool = False,
    days: int = DEFAULT_DAYS,
    experiment: Path | None = None,
) -> list[Path]:
    """Create whatever is missing, and return the folders that changed.

    With `renew`, the named clients get new certificates, or everybody if none is named. An
    `experiment` with a secure sum gets its sites' keys pinned.
    """
    _check_names(hosts, clients)
    manifest, authority = _open_authority(out, hosts)
    for name in remove:
        manifest.remove(name)
    for request in sign:
        manifest.enrol(request)
    peers = keys_of(sites_to_pin(experiment), manifest) if experiment else {}
    named = [*clients, *(request.name for request in sign)]
    everybody = renew and not named

    due: dict[Path, _Contents] = {}
    before, manifest.removed = (
        manifest.removed,
        [name for name in manifest.removed if name not in named],
    )
    server = {"role": "server", "revoked": manifest.revoked, "removed": manifest.removed}
    if everybody or set(hosts) - set(manifest.hosts) or not (out / "server" / KEY).exists():
        manifest.hosts = list(dict.fromkeys([*manifest.hosts, *hosts]))
        key = new_key()
        certificate = certify_server(authority, key.public_key(), manifest.hosts, days)
        due[out / "server"] = _Contents(key, certificate, server)
    folders = client_folders(out / "clients", list(manifest.clients) if everybody else named)
    for name, folder in folders.items():
        enrolled = manifest.key_of(name)
        serials = manifest.clients.setdefault(name, [])
        if renew or not serials or not (folder / (CERTIFICATE if enrolled else KEY)).exists():
            key = new_key()
            certificate = certify_client(authority, enrolled or key.public_key(), name, days)
            due[folder] = _Contents(None if enrolled else key, certificate, {"role": "client"})
            serials.append(str(certificate.serial_number))
            if enrolled and (folder / KEY).exists():
                raise UserError(
                    f"{name} makes its own key, so {folder / KEY} must not be there. Copied to "
                    "the site, it could overwrite the site's key. Move it away, and try again."
                )

    # The ledger comes first, so that no certificate exists which could not be revoked.
    home = _Contents(
        authority.key, authority.certificate, {"role": "authority", **asdict(manifest)}
    )
    for folder, contents in {out / "authority": home, **due}.items():
        contents.write(folder, authority)
    if changed := bool(remove) or before != manifest.removed:
        write_json(out / "server" / MANIFEST, server)
    if experiment and peers:
        pin(experiment, peers)
    return sorted({*due, *([out / "server"] if changed else [])})


def _check_names(hosts: Sequence[str], clients: Sequence[str]) -> None:
    for host in hosts:
        try:
            ipaddress.ip_address(host)
        except ValueError:
            if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", host, re.ASCII):
                raise UserError(
                    f"--host {host!r} should be a host name or an address, with no port."
                ) from None
    for name in clients:
        try:
            valid_name(name)
        except ValueError as error:
            raise UserError(f"--client {name!r}: {error}.") from error


def _open_authority(out: Path, hosts: Sequence[str]) -> tuple[Manifest, Identity]:
    """Read the authority in `out`, or make one if `out` holds no credentials yet."""
    home = out / "authority"
    if (home / MANIFEST).exists():
        stored = migrations.authority(read_json(home / MANIFEST))
        with blaming(home / MANIFEST):
            manifest = Manifest(**{field.name: stored[field.name] for field in fields(Manifest)})
        try:
            certificate = x509.load_pem_x509_certificate((home / CERTIFICATE).read_bytes())
            certificate.verify_directly_issued_by(certificate)
            key = parse_key((home / KEY).read_bytes())
            if key.public_key() != certificate.public_key():
                raise ValueError("the key is not the certificate's")
        except (OSError, *DAMAGED) as error:
            raise UserError(
                f"{home / CERTIFICATE} or {home / KEY} cannot be used "
                f"({str(error) or 'its signature is wrong'}). Restore them from a copy."
            ) from error
        return manifest, Identity(key, certificate)
    if any(
        path.is_file()
        for part in ("authority", "server", "clients")
        for path in (out / part).rglob("*")
    ):
        raise UserError(f"{out} holds credentials but not their authority. Choose another --out.")
    if not hosts:
        raise UserError("Give --host: the name or address by which clients will reach the server.")
    return Manifest(), new_authority()
