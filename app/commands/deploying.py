"""`server`."""

from typing import Annotated

import typer

from fedpareto.report.terminal import progress

from .options import ExperimentFile, Folder, Insecure, Out, Resume, Set, listener_of
from .training import concluding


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
    from fedpareto.core.settings.experiment import load_experiment
    from fedpareto.server.callbacks import Display
    from fedpareto.server.folder import RunFolder

    settings = load_experiment(experiment, set_ or [])
    if resume:
        settings = RunFolder(out).resumed(settings)
    listener = listener_of(listen, credentials, insecure)
    assert listener is not None
    with concluding(out), progress(settings.rounds) as show:
        listener.run(settings, out, resume, [Display(show)])
