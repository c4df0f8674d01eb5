"""Arguments that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedpareto.addresses import require_address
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
Cluster = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Simulate on the Ray cluster with this head."),
]
Folder = Annotated[Path | None, typer.Option(metavar="DIR", help="This side's credentials.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Plain text, and names unchecked.")]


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


def listener_of(
    address: str | None, folder: Path | None, insecure: bool, *, cluster: str | None = None
) -> Listener | None:
    if address is not None and cluster is not None:
        raise UserError(
            "--cluster simulates the clients, and --listen waits for real ones. Give one."
        )
    if address is None:
        if folder or insecure:
            raise UserError("--credentials and --insecure go with --listen HOST:PORT.")
        return None
    require_address("--listen", address)
    credentials = credentials_of(folder, insecure, "server")
    from fedpareto.backends.remote import Listener

    return Listener(address, credentials, say)
