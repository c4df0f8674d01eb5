"""The memory back end."""

from collections.abc import Sequence
from pathlib import Path

from ..core.callback import Callback
from ..core.settings import Experiment
from ..server.folder import CLIENTS, RunFolder
from ..server.loop import serve
from .simulated import SimulatedClients


def run_in_memory(
    experiment: Experiment, out: Path, resume: bool, callbacks: Sequence[Callback]
) -> None:
    with RunFolder.claim(out, experiment, resume=resume) as folder:
        clients = SimulatedClients(experiment, out / CLIENTS)
        serve(experiment, clients, folder, callbacks, clients.flush, clients.rounds)
