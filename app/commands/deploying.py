"""`server` and `client`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..backends.stopping import Stopped, stop_with_stdin
from ..core.errors import UserError
from ..core.names import valid_name
from ..report.terminal import complain, progress, say
from .options import ExperimentFile, Out, Resume, Set
from .training import concluding

if TYPE_CHECKING:
    from ..core.credentials import Credentials

Folder = Annotated[Path | None, typer.Option(metavar="DIR", help="This side's credentials.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Plain text, and names unchecked.")]


def server(
    experiment: ExperimentFile,
    out: Out,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")],
    credentials: Folder = None,
    insecure: Insecure = False,
    resume: Resume = False,
    set_: Set = None,
) -> None:
    """Serve an experiment to clients on other machines."""
    from ..core.settings.experiment import load_experiment

    settings = load_experiment(experiment, set_ or [])
    _require_address("--listen", listen)
    keys = _credentials(credentials, insecure, "server")
    from ..report import reporting
    from ..server.callbacks import Display
    from ..server.folder import RunFolder
    from ..server.grpc.grid import GrpcGrid
    from ..server.loop import serve

    with (
        concluding(out),
        reporting(out),
        RunFolder.claim(out, settings, resume=resume) as folder,
        GrpcGrid(listen, keys) as grid,
        progress(settings.rounds) as show,
    ):
        say(f"Listening on {listen.rpartition(':')[0]}:{grid.port}.")
        serve(settings, grid, folder, [Display(show)])


def client(
    server: Annotated[str, typer.Option(metavar="HOST:PORT")],
    state: Annotated[Path, typer.Option(metavar="DIR", help="Where this client keeps its models.")],
    credentials: Folder = None,
    insecure: Insecure = False,
    name: Annotated[str | None, typer.Option(help="The client's name, with --insecure.")] = None,
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="This client's data.")] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:NAME", help="Code that the server may name; repeatable."),
    ] = None,
    allow_attack: Annotated[
        bool, typer.Option("--allow-attack", help="Take part in an experiment with an [attack].")
    ] = False,
    with_parent: Annotated[bool, typer.Option("--with-parent", hidden=True)] = False,
) -> None:
    """Take part in a server's run. The settings come from the server."""
    if with_parent:  # a one-machine run holds the other end of standard input
        stop_with_stdin()
    _require_address("--server", server)
    keys = _credentials(credentials, insecure, "client")
    if data is not None and not data.exists():
        raise UserError(f"--data: {data} does not exist.")
    name = _client_name(keys, name)
    from ..client.connection import take_part
    from ..client.handler import MessageHandler
    from ..client.site import Host, Permissions
    from ..client.state import MODEL, StateFolder
    from ..data.sources import Access

    folder = StateFolder(state, name)
    host = Host(Permissions(Access(data), allow or (), allow_attack=allow_attack))
    try:
        with folder.claim():
            if (state / MODEL).exists():
                say(f"{state} holds a finished run, and can only rejoin that one to add rounds.")
            take_part(server, MessageHandler(name, host, folder), keys)
    except Stopped:
        say("Stopped. The same command rejoins the run.")
        raise
    say(f"The run has finished, and its model is in {state}.")


def _require_address(option: str, address: str) -> None:
    found = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):(\d{1,5})", address, re.ASCII)
    if not found or int(found[2]) > 65535:
        raise UserError(
            f"{option} should be HOST:PORT, as in fl.example.org:9092, not {address!r}."
        )


def _credentials(folder: Path | None, insecure: bool, role: str) -> Credentials | None:
    from ..core.credentials import Credentials

    if (folder is not None) == insecure:
        raise UserError(
            "Give either --credentials DIR, which `fedpareto provision` writes, or --insecure."
        )
    if folder is None:
        complain("warning", "With --insecure nothing is encrypted, and no name is checked.")
        return None
    return Credentials.read(folder, role)


def _client_name(credentials: Credentials | None, given: str | None) -> str:
    from ..core.credentials import name_in

    name = name_in(credentials.parsed) if credentials else given
    if name is None:
        raise UserError("With --insecure, give the client a --name.")
    if given not in (None, name):
        raise UserError(f"These credentials belong to {name}, so --name cannot be {given}.")
    try:
        return valid_name(name)
    except ValueError as error:
        raise UserError(f"--name: {error}.") from error
