"""Arguments that several commands share."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedpareto.core.errors import UserError
from fedpareto.report.terminal import complain, say

if TYPE_CHECKING:
    from fedpareto.backends.remote import Listener
    from fedpareto.core.credentials import Credentials

ExperimentFile = Annotated[Path, typer.Argument(metavar="EXPERIMENT", help="The experiment file.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the results.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in local.lr=0.05."),
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with the run that is in --out.")]
Allow = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE", help="Import this code, if the folder names it; repeatable."),
]
Folder = Annotated[Path | None, typer.Option(metavar="DIR", help="This side's credentials.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Plain text, and names unchecked.")]


def require_address(option: str, address: str) -> None:
    found = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):(\d{1,5})", address, re.ASCII)
    if not found or int(found[2]) > 65535:
        raise UserError(
            f"{option} should be HOST:PORT, as in fl.example.org:9092, not {address!r}."
        )


def credentials_of(folder: Path | None, insecure: bool, role: str) -> Credentials | None:
    from fedpareto.core.credentials import Credentials

    if (folder is not None) == insecure:
        raise UserError(
            "Give either --credentials DIR, which `fedpareto provision` writes, or --insecure."
        )
    if folder is None:
        complain("warning", "With --insecure nothing is encrypted, and no name is checked.")
        return None
    return Credentials.read(folder, role)


def listener_of(address: str | None, folder: Path | None, insecure: bool) -> Listener | None:
    if address is None:
        if folder or insecure:
            raise UserError("--credentials and --insecure go with --listen HOST:PORT.")
        return None
    require_address("--listen", address)
    credentials = credentials_of(folder, insecure, "server")
    from fedpareto.backends.remote import Listener

    return Listener(address, credentials, say)
