"""One run whose server is this process, and whose clients are sharded over a cluster."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fedpareto.backends.memory import Simulation
from fedpareto.core.callback import Callback
from fedpareto.core.settings import Experiment
from fedpareto.server.folder import CLIENTS, RunFolder
from fedpareto.server.serving import serve

from .base import MOST_TRIES, Cluster, WorkerDied, died_too_often
from .parcel import Parcel
from .replay import EachRoundOnce
from .sharded_clients import ShardedClients
from .tasks import with_clients_on

log = logging.getLogger(__name__)


def run_on_cluster(
    cluster: Cluster,
    experiment: Experiment,
    out: Path,
    *,
    resume: bool,
    callbacks: Sequence[Callback],
) -> None:
    """When a worker dies, go back to the last checkpoint with new workers."""
    experiment = with_clients_on(cluster, experiment)
    parcel = Parcel.of(experiment, whole_run=False)  # once, for the user may edit her files
    callbacks = [EachRoundOnce(callback) for callback in callbacks]
    rounds_gone_back_to: list[int] = []
    with RunFolder.claim(out, experiment, resume=resume) as folder:
        while True:
            try:
                return _serve_once(cluster, experiment, parcel, folder, callbacks)
            except WorkerDied as error:
                _raise_any_stop_behind(error)
                round = folder.saved_round()
                rounds_gone_back_to.append(round)
                if rounds_gone_back_to.count(round) >= MOST_TRIES:
                    mend = f"To go on from round {round}, add --resume."
                    raise died_too_often(error, mend) from error
                log.warning("A worker died, so the run goes back to round %d. %s", round, error)


def _serve_once(
    cluster: Cluster,
    experiment: Experiment,
    parcel: Parcel,
    folder: RunFolder,
    callbacks: Sequence[Callback],
) -> None:
    with cluster.workers(experiment.client_count or 1, experiment.device) as workers:
        clients = ShardedClients(experiment, parcel, folder.path / CLIENTS, workers)
        serve(experiment, clients, folder, callbacks, hosting=Simulation(clients))


def _raise_any_stop_behind(error: BaseException) -> None:
    """Saving a run after Ctrl-C may find a worker dead. The run must then stop all the same."""
    earlier = error.__context__
    while isinstance(earlier, Exception):
        earlier = earlier.__context__
    if earlier is not None:
        raise earlier from None
