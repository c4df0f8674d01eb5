"""What a site's operator runs: `client` and `runs`."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedpareto.addresses import require_address
from fedpareto.backends.stopping import Stopped, stop_with_stdin
from fedpareto.core.errors import UserError, suggest
from fedpareto.core.names import valid_name
from fedpareto.report.terminal import complain, say, show_table

from .options import Folder, Insecure, credentials_of

if TYPE_CHECKING:
    from fedpareto.core.credentials import Credentials

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0
"""A client that stays waits this long after a refusal, and twice as long after each further one."""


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
    earlier: Annotated[list[Path] | None, typer.Option(hidden=True)] = None,
    agreed: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Take only this experiment, or those in this folder."),
    ] = None,
    stay: Annotated[
        bool, typer.Option("--stay", help="Serve run after run; needs --agreed.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Train here, whatever the server says.")
    ] = None,
    budget: Annotated[
        float | None,
        typer.Option(
            metavar="EPSILON", help="The most ε that all runs may spend; by default the first's."
        ),
    ] = None,
    ledger: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The account of ε, if not the one under XDG_STATE_HOME."),
    ] = None,
) -> None:
    """Take part in a server's run."""
    if with_parent:  # a one-machine run holds the other end of standard input
        stop_with_stdin()
    require_address("--server", server)
    name = _client_name(credentials_of(credentials, insecure, "client"), name)
    for option, path in (("--data", data), ("--agreed", agreed)):
        if path is not None and not path.exists():
            raise UserError(f"{option}: {path} does not exist.")
    if stay and agreed is None:
        raise UserError("--stay needs --agreed, so that the site takes only jobs that it knows.")
    from fedpareto.client.agreement import Agreement
    from fedpareto.client.connection import take_part
    from fedpareto.client.home import SiteFolder
    from fedpareto.client.site_handler import SiteHandler
    from fedpareto.core.credentials import Credentials
    from fedpareto.core.settings import Experiment
    from fedpareto.data.sources import Access
    from fedpareto.privacy.dp.ledger import Ledger
    from fedpareto.privacy.safeguards import Safeguards
    from fedpareto.training.engine.runtime import choose_device
    from fedpareto.training.site import Host, Permissions
    from fedpareto.training.state import MODEL

    if device is not None:
        choose_device(Experiment(device=device).device)
    agreement = Agreement(agreed) if agreed else None
    if agreement and not agreement.experiments() and not stay:
        raise UserError(f"--agreed: {agreed} holds no experiment file that can be read.")
    if agreement and credentials and not stay:
        own = Safeguards(Credentials.read(credentials, "client"))
        for experiment in agreement.experiments().values():
            own.require_own_key(experiment)
    folder = SiteFolder(state, name)
    access = Access(data, reader="owner" if with_parent else "site", earlier=earlier or ())
    permissions = Permissions(access, allow or (), allow_attack=allow_attack, device=device)
    openings: dict[str, set[str]] = {}
    account = None if with_parent else Ledger.of_site(name, state, ledger, budget)
    if account and (balance := account.balance()):
        say(balance)

    def one_run() -> None:
        keys, host = (
            Credentials.read(credentials, "client") if credentials else None,
            Host(permissions),
        )
        handler = SiteHandler(
            folder,
            host,
            agreement,
            stay,
            not stay,
            openings,
            Safeguards(keys, account, with_parent),
        )
        take_part(server, handler, keys)
        say(f"The run has finished, and its model is in {state}.")
        if handler.shortfall:
            say(handler.shortfall)
        if handler.keeps_scores or not with_parent:
            in_terminal = handler.keeps_scores and not with_parent
            handler.write_scores(partial(_report, in_terminal=in_terminal))

    try:
        with folder.claim():
            if stay:
                _serve_for_ever(one_run)
            if (state / MODEL).exists():
                say(f"{state} holds a finished run, and can only rejoin that one to add rounds.")
            one_run()
    except Stopped:
        say("Stopped. The same command rejoins the run.")
        raise


def runs(
    state: Annotated[Path, typer.Argument(metavar="STATE", help="A client's state folder.")],
    forget: Annotated[
        str | None, typer.Option(metavar="RUN", help="Delete what is stored of this run.")
    ] = None,
) -> None:
    """List the runs that this site took part in, and what left it for each."""
    from fedpareto.client.home import SiteFolder
    from fedpareto.report.site_runs import runs_table

    folder = SiteFolder(state)
    header, rows = runs_table(folder)
    if not rows:
        raise UserError(f"{state} is no state folder of a client, or it has seen no run.")
    if forget is None:
        show_table(header, rows, text_columns=len(header) - 2)
        return
    stored = folder.runs()
    if len(chosen := [run for run in stored if forget and run.startswith(forget)]) != 1:
        hint = suggest(forget, stored) if stored else ""
        raise UserError(
            f"{state} stores {len(chosen) or 'no'} runs whose id starts with {forget!r}.{hint}"
        )
    folder.forget(chosen[0])
    say(f"Deleted the models and results of run {chosen[0]}. The audit log stays.")


def _report(folder: Path, *, in_terminal: bool) -> None:
    from fedpareto.report import write_report
    from fedpareto.report.site import show_own_results

    if in_terminal:
        show_own_results(folder)
    say(f"The report is {write_report(folder)}")


def _serve_for_ever(one_run: Callable[[], None]) -> None:
    from fedpareto.client.connection import Replaced

    pause = FIRST_PAUSE
    while True:
        try:
            one_run()
            pause = FIRST_PAUSE
        except Replaced:
            raise
        except UserError as refusal:
            complain("warning", f"{refusal} Trying again in {pause:g} s.")
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)


def _client_name(credentials: Credentials | None, given: str | None) -> str:
    from fedpareto.core.credentials import name_in

    name = name_in(credentials.parsed) if credentials else given
    if name is None:
        raise UserError("With --insecure, give the client a --name.")
    if given not in (None, name):
        raise UserError(f"These credentials belong to {name}, so --name cannot be {given}.")
    try:
        return valid_name(name)
    except ValueError as error:
        raise UserError(f"--name: {error}.") from error
