"""The ServerApp, for Flower's own runtimes."""

import os
from collections.abc import Sequence
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedpareto.core.callback import Callback
from fedpareto.core.settings import Experiment

from .folder import RunFolder
from .serving import serve


def server_app(
    experiment: Experiment, out: str | os.PathLike[str] | None = None, *, resume: bool = False
) -> ServerApp:
    """Return a ServerApp that runs the experiment with checkpoints, into the run folder `out`.

    The keys `out` and `resume` of Flower's run config take the place of the arguments.
    """
    return app_with_callbacks(experiment, out, resume, (), real_sites=True)


def app_with_callbacks(
    experiment: Experiment,
    out: str | os.PathLike[str] | None,
    resume: bool,
    callbacks: Sequence[Callback],
    *,
    real_sites: bool = False,
) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        path = Path(str(context.run_config.get("out", out or f"runs/{context.run_id}")))
        again = context.run_config.get("resume", resume) is True
        path = path.expanduser()
        settings = RunFolder(path).resumed(experiment) if again else experiment
        with RunFolder.claim(path, settings, resume=again) as folder:
            serve(settings, grid, folder, callbacks, real_sites=real_sites)

    return app
