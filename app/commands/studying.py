"""`compare`, `front` and `report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedpareto.core.imports import importing_only
from fedpareto.report.terminal import say

from .options import Allow, ExperimentFile, Folder, Insecure, Set, listener_of

Listen = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Run on the real sites, which dial this.")
]
StudyOut = Annotated[
    Path, typer.Option(metavar="DIR", help="A new folder, or that of a study to go on with.")
]


def compare(
    experiment: ExperimentFile,
    out: StudyOut,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="A setting's values; repeatable.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, metavar="N", help="Runs for each setting.")] = 1,
    set_: Set = None,
    listen: Listen = None,
    credentials: Folder = None,
    insecure: Insecure = False,
) -> None:
    """Run a grid of settings times seeds on all cores, and tabulate the results."""
    listener = listener_of(listen, credentials, insecure)
    from fedpareto.studies import comparison

    comparison.compare(experiment, set_ or [], out, vary or [], seeds, listener)


def front(
    experiment: ExperimentFile,
    out: StudyOut,
    points: Annotated[int, typer.Option(min=2, max=1000, metavar="N", help="Preferences to try.")],
    reference: Annotated[
        list[str] | None,
        typer.Option(metavar="OBJECTIVE=LOSS", help="The hypervolume's corner; repeatable."),
    ] = None,
    set_: Set = None,
    listen: Listen = None,
    credentials: Folder = None,
    insecure: Insecure = False,
) -> None:
    """Sweep preferences along the Pareto front, and keep every point's model."""
    from fedpareto.core.settings.experiment import load_experiment

    settings = load_experiment(experiment, set_ or [])
    listener = listener_of(listen, credentials, insecure)
    from fedpareto.studies import sweep

    sweep.front(settings, out, points, reference or [], listener)


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run, a study, or a site's run.")],
    allow: Allow = None,
) -> None:
    """Rebuild report.html, also for a run in progress."""
    from fedpareto.report import write_report

    with importing_only(allow or ()):
        say(f"The report is {write_report(folder)}")
