"""`compare`, `front`, `pick`, `search` and `report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedpareto.core.imports import importing_only
from fedpareto.report.terminal import say

from .options import Allow, Cluster, ExperimentFile, Folder, Insecure, Out, Set, listener_of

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
    tune: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY[=A,B|=LOW:HIGH]", help="Each run first chooses this on validation rows."
        ),
    ] = None,
    set_: Set = None,
    cluster: Cluster = None,
    listen: Listen = None,
    credentials: Folder = None,
    insecure: Insecure = False,
) -> None:
    """Run a grid of settings times seeds on all cores, and tabulate the results."""
    listener = listener_of(listen, credentials, insecure, cluster=cluster)
    from fedpareto.studies import batch, comparison, template

    settings = template.Template.of(experiment, set_)
    with batch.venue_at(listener, cluster, on_all_cores=True) as venue:
        comparison.compare(settings, out, venue, vary=vary, seeds=seeds, tune=tune)


def front(
    experiment: ExperimentFile,
    out: StudyOut,
    points: Annotated[
        int, typer.Option(min=2, max=1000, metavar="N", help="Preferences to try.")
    ] = 11,
    one_run: Annotated[
        bool, typer.Option("--one-run", help="Learn them all in one run of twice the rounds.")
    ] = False,
    reference: Annotated[
        list[str] | None,
        typer.Option(metavar="OBJECTIVE=LOSS", help="The hypervolume's corner; repeatable."),
    ] = None,
    set_: Set = None,
    cluster: Cluster = None,
    listen: Listen = None,
    credentials: Folder = None,
    insecure: Insecure = False,
) -> None:
    """Sweep preferences along the Pareto front, and keep every point's model."""
    from fedpareto.core.settings.experiment import load_experiment

    settings = load_experiment(experiment, set_ or [])
    listener = listener_of(listen, credentials, insecure, cluster=cluster)
    from fedpareto.studies import batch, sweep

    with batch.venue_at(listener, cluster, on_all_cores=True) as venue:
        sweep.front(settings, out, venue, points=points, reference=reference, one_run=one_run)


def pick(
    folder: Annotated[Path, typer.Argument(metavar="FRONT", help="The folder of a front.")],
    preference: Annotated[
        str, typer.Option(metavar="NAME=W,...", help="A weight for each objective.")
    ],
    out: Out,
    allow: Allow = None,
) -> None:
    """Write a front's model for one preference, as an ordinary run folder."""
    from fedpareto.report.conclusion import show_conclusion
    from fedpareto.studies import picking

    with importing_only(allow or ()):
        picking.pick(folder, preference, out)
    show_conclusion(out)
    say(f"The report is {out / 'report.html'}")


def search(
    experiment: ExperimentFile,
    out: StudyOut,
    space: Annotated[
        list[str], typer.Option(metavar="KEY=LOW:HIGH|KEY=A,B", help="What to search; repeatable.")
    ],
    trials: Annotated[int, typer.Option(min=1, metavar="N", help="Runs to try in all.")],
    sampler: Annotated[str | None, typer.Option(metavar="gp|nsga2")] = None,
    set_: Set = None,
    cluster: Cluster = None,
    listen: Listen = None,
    credentials: Folder = None,
    insecure: Insecure = False,
) -> None:
    """Search for the settings whose validation losses no others dominate."""
    listener = listener_of(listen, credentials, insecure, cluster=cluster)
    from fedpareto.studies import batch, searching, template

    settings = template.Template.of(experiment, set_)
    with batch.venue_at(listener, cluster) as venue:
        searching.search(settings, out, venue, space=space, trials=trials, sampler=sampler)


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run, a study, or a site's run.")],
    allow: Allow = None,
) -> None:
    """Rebuild report.html, also for a run in progress."""
    from fedpareto.report import write_report

    with importing_only(allow or ()):
        say(f"The report is {write_report(folder)}")
