"""The memory back end."""

from collections.abc import Sequence
from pathlib import Path

from fedpareto.core.callback import Callback
from fedpareto.core.settings import Experiment
from fedpareto.server.folder import CLIENTS, RunFolder
from fedpareto.server.loop import serve

from .simulated import SimulatedClients


def run_in_memory(
    experiment: Experiment, out: Path, resume: bool, callbacks: Sequence[Callback]
) -> None:
    with RunFolder.claim(out, experiment, resume=resume) as folder:
        clients = SimulatedClients(experiment, out / CLIENTS)
        serve(experiment, clients, folder, callbacks, clients.flush, clients.rounds)
