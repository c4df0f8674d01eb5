"""`demo`, `run` and `predict`."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fedpareto.backends.stopping import Stopped
from fedpareto.core.imports import importing_only
from fedpareto.report.terminal import say

from .options import Allow, Cluster, ExperimentFile, Out, Resume, Set
from .preparing import TEMPLATES

TrainedRun = Annotated[Path, typer.Argument(help="A run folder, or a client's state folder.")]
Client = Annotated[
    str | None, typer.Option(metavar="NAME", help="Use this client's personal model.")
]


def demo(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default runs/demo.")] = None,
) -> None:
    """Train on embedded data, with client processes over gRPC."""
    if out is None:
        folders = (Path("runs", f"demo-{n}" if n > 1 else "demo") for n in itertools.count(1))
        out = next(folder for folder in folders if not folder.exists())
    say("Four client processes learn to read two overlapping digits, with FSMGDA over gRPC.")
    run(
        Path(str(TEMPLATES["fsmgda"])),
        out,
        "grpc",
        set_=[f"base_dir={json.dumps(str(Path.cwd()), ensure_ascii=False)}"],
    )


def run(
    experiment: ExperimentFile,
    out: Out,
    backend: Annotated[str, typer.Option(metavar="memory|grpc|flower|ray")] = "memory",
    resume: Resume = False,
    set_: Set = None,
    cluster: Cluster = None,
) -> None:
    """Run an experiment on this machine, or on a cluster."""
    from fedpareto.core.settings.experiment import load_experiment

    settings = load_experiment(experiment, set_ or [])
    from fedpareto import running

    with concluding(out):
        running.run(settings, out, backend=backend, cluster=cluster, resume=resume)


def predict(
    run: TrainedRun,
    file: Annotated[Path, typer.Argument(help="A table with the run's feature columns.")],
    out: Annotated[Path, typer.Option(metavar="CSV")],
    client: Client = None,
    use_global: Annotated[
        bool, typer.Option("--global", help="In a state folder, use the global model.")
    ] = False,
    allow: Allow = None,
    force: Annotated[
        bool, typer.Option("--force", help="Go on though a column seems to be in another unit.")
    ] = False,
) -> None:
    """Add a run's predictions to a table."""
    from fedpareto.loading import predict_file

    with importing_only(allow or ()):
        model = predict_file(run, file, out, client, use_global=use_global, force=force)
    say(f"Wrote {out}, with {model}.")


@contextmanager
def concluding(out: Path) -> Iterator[None]:
    """After a run, show its results; after a stop, say how to go on."""
    from fedpareto.report.conclusion import show_conclusion

    try:
        yield
    except Stopped:
        say(f"Stopped. To go on from the last whole round in {out}, add --resume.")
        raise
    show_conclusion(out)
    say(f"The report is {out / 'report.html'}")
