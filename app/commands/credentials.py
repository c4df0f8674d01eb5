"""`provision` and `enrol`."""

from pathlib import Path
from typing import Annotated

import typer

from fedpareto.report.terminal import say


def provision(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Writes DIR/server, DIR/clients/NAME.")],
    host: Annotated[
        list[str] | None, typer.Option(help="A name or address of the server; repeatable.")
    ] = None,
    client: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A client to add; repeatable.")
    ] = None,
    sign: Annotated[
        list[Path] | None,
        typer.Option(metavar="REQUEST", help="Add the site that wrote this file; repeatable."),
    ] = None,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Revoke a client's certificates.")
    ] = None,
    renew: Annotated[
        bool, typer.Option("--renew", help="Reissue for the named clients, or for everybody.")
    ] = False,
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long certificates last.")] = 365,
    experiment: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Pin the enrolled sites' keys in this file.")
    ] = None,
) -> None:
    """Write credentials for mutual TLS."""
    from fedpareto.core.credentials import fingerprint
    from fedpareto.server.credentials import provision as folders
    from fedpareto.server.credentials.enrolment import SigningRequest
    from fedpareto.server.credentials.pinning import sites_to_pin

    requests = [SigningRequest.read(file) for file in sign or []]
    changed = folders.provision(
        out,
        host or [],
        client or [],
        sign=requests,
        remove=remove or [],
        renew=renew,
        days=days,
        experiment=experiment,
    )
    for name in remove or []:
        say(f"Removed {name}. The server cuts it off once it has its new folder.")
    for request in requests:
        say(f"The key of {request.name} is {fingerprint(request.key)}")
    if requests:
        say("Check with each site that `fedpareto enrol` printed the same.")
    for folder in changed:
        say(f"Wrote {folder}")
    if changed:
        say(f"Copy each of these folders to its own machine, and keep {out / 'authority'} private.")
    else:
        say("These credentials exist already; --renew reissues them.")
    if experiment and sites_to_pin(experiment):
        say(f"Pinned the sites' keys in {experiment}. Send it to each site, which runs `check`.")
    elif experiment:
        say(f"{experiment} has no secure sum, so it needs no pinned keys.")


def enrol(
    name: Annotated[str, typer.Option(help="This site's name in the experiment.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="This site's folder of credentials.")],
) -> None:
    """At a site: make its key, and a request for its certificate."""
    from fedpareto.core.credentials import KEY, REQUEST, fingerprint
    from fedpareto.server.credentials import enrolment

    say(f"The key of {name} is {fingerprint(enrolment.enrol(name, out).key)}")
    say(f"Send {out / REQUEST} to whoever runs `fedpareto provision`. {out / KEY} stays here.")
    say(f"Copy the files that come back into {out}.")
