"""Running an experiment on one machine, or on a cluster."""

import os
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from fedpareto.backends.inspection import with_clients
from fedpareto.cluster.connecting import connected
from fedpareto.cluster.simulation import run_on_cluster
from fedpareto.core import registry
from fedpareto.core.errors import UserError, suggest
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.private import opening_conflicts
from fedpareto.report.terminal import progress, speaking
from fedpareto.server.callbacks import Display, OnRound
from fedpareto.server.folder import RunFolder

from .loading import Run
from .report import reporting

BACKENDS = {
    "memory": "backends.memory:run_in_memory",
    "grpc": "backends.processes:run_over_grpc",
    "flower": "backends.flower:run_on_flower",
    "ray": "backends.flower:run_on_ray",
}
"""By import path, so that a run imports only its own."""


def run(
    experiment: Experiment | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    backend: str = "memory",
    cluster: str | None = None,
    resume: bool = False,
    quiet: bool = False,
    on_round: Callable[[dict[str, Any]], object] | None = None,
) -> Run:
    """Train, and return the run with its `summary`, `history` and `model`.

    Args:
        experiment: An Experiment, or the path of its file.
        out: The run folder, which must be new. Without one, nothing is kept on disk.
        backend: "memory", "grpc", "flower" or "ray".
        cluster: HOST:PORT of a Ray cluster's head, to shard the simulated clients over its nodes.
        resume: Go on with the run that is in `out`.
        quiet: Show neither progress nor warnings; the summary still lists the warnings.
        on_round: Gets each round's line of metrics. Returning True ends the run there.

    Returns:
        The finished `Run`. Without `out`, its files last as long as that object does.

    Raises:
        UserError: If the settings, the data or `out` cannot be used. The message names the mend.
    """
    if backend not in BACKENDS:
        raise UserError(f"There is no back end {backend!r}.{suggest(backend, BACKENDS)}")
    if cluster is not None and backend != "memory":
        raise UserError(f"--cluster shards the memory back end. Leave out --backend {backend}.")
    if not isinstance(experiment, Experiment):
        experiment = Experiment(experiment)
    scratch = tempfile.TemporaryDirectory() if out is None else None
    path = Path(scratch.name if scratch else out or "")
    if resume:
        experiment = RunFolder(path).resumed(experiment)
    if backend != "memory":  # before any process is started
        for conflict in opening_conflicts(experiment, simulated=False, real_sites=False):
            raise UserError(conflict)
        experiment = with_clients(experiment)
    with (
        speaking(quiet),
        connected(cluster) as machines,
        reporting(path) if scratch is None else nullcontext(),
        progress(experiment.rounds, quiet) as show,
    ):
        callbacks = [Display(show), *([OnRound(on_round)] if on_round else [])]
        if machines is None:
            registry.load(BACKENDS[backend])(experiment, path, resume, callbacks)
        else:
            run_on_cluster(machines, experiment, path, resume=resume, callbacks=callbacks)
    return Run(path, experiment, scratch)
