"""The folders of credentials: one for the authority, one for the server, one for each client."""

import ipaddress
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedpareto.core.credentials import AUTHORITY, CERTIFICATE, KEY, MANIFEST
from fedpareto.core.errors import UserError, suggest
from fedpareto.core.names import folder_name, valid_name
from fedpareto.core.storage import read_json, write_atomic, write_json

from .authority import Identity, new_authority, new_client, new_server

DEFAULT_DAYS = 365


def provision(
    out: Path,
    hosts: Sequence[str],
    clients: Sequence[str],
    *,
    remove: Sequence[str] = (),
    renew: bool = False,
    days: int = DEFAULT_DAYS,
) -> list[Path]:
    """Create whatever is missing, and return the folders that changed.

    With `renew`, the named clients get new certificates, or everybody if none is named.
    """
    _check_names(hosts, clients)
    home = out / "authority"
    if (home / MANIFEST).exists():
        ledger, authority = read_json(home / MANIFEST), _read_authority(home)
    elif any(
        path.is_file()
        for part in ("authority", "server", "clients")
        for path in (out / part).rglob("*")
    ):
        raise UserError(f"{out} holds credentials but not their authority. Choose another --out.")
    elif not hosts:
        raise UserError("Give --host: the name or address by which clients will reach the server.")
    else:
        ledger = {"role": "authority", "hosts": [], "clients": {}, "revoked": []}
        authority = new_authority()
    issued: dict[str, list[str]] = ledger["clients"]
    for name in remove:
        if name not in issued:
            raise UserError(f"There is no client {name!r} to remove.{suggest(name, issued)}")
        ledger["revoked"] += issued.pop(name)

    identities: dict[Path, Identity] = {}
    everybody = renew and not clients
    if everybody or set(hosts) - set(ledger["hosts"]) or not (out / "server" / KEY).exists():
        ledger["hosts"] = list(dict.fromkeys([*ledger["hosts"], *hosts]))
        identities[out / "server"] = new_server(authority, ledger["hosts"], days)
    for name in list(issued) if everybody else dict.fromkeys(clients):
        folder = out / "clients" / folder_name(name)
        if renew or name not in issued or not (folder / KEY).exists():
            identities[folder] = new_client(authority, name, days)
            issued.setdefault(name, []).append(str(identities[folder].certificate.serial_number))

    # The ledger comes first, so that no certificate exists which could not be revoked.
    _write(home, authority, authority, ledger)
    server = {"role": "server", "revoked": ledger["revoked"]}
    for folder, identity in identities.items():
        _write(
            folder, identity, authority, server if folder == out / "server" else {"role": "client"}
        )
    if remove:
        write_json(out / "server" / MANIFEST, server)
    return sorted({*identities, *([out / "server"] if remove else [])})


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


def _read_authority(home: Path) -> Identity:
    try:
        return Identity.parse((home / KEY).read_bytes(), (home / CERTIFICATE).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"The authority in {home} cannot be read: {error}") from error


def _write(folder: Path, identity: Identity, authority: Identity, manifest: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    write_atomic(folder / KEY, identity.key_pem(), mode=0o600)
    write_atomic(folder / CERTIFICATE, identity.certificate_pem())
    write_atomic(folder / AUTHORITY, authority.certificate_pem())
    write_json(folder / MANIFEST, manifest)
