"""The memory back end."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from fedpareto.core.callback import Callback
from fedpareto.core.settings import Experiment
from fedpareto.data.sources import Access
from fedpareto.federation.federation import Federation
from fedpareto.federation.rounds import Rounds
from fedpareto.federation.sum_journal import SumJournal
from fedpareto.server.folder import CLIENTS, RunFolder
from fedpareto.server.hosting import Hosting
from fedpareto.server.serving import serve

from .inspection import with_clients
from .simulated import SimulatedClients

CHECKPOINT_SECONDS = 30


class Clients(Protocol):
    """A simulation's clients, in this process or on a cluster."""

    def rounds(self, federation: Federation, journal: SumJournal) -> Rounds: ...

    def flush(self, accepted: Sequence[Mapping[str, int]]) -> None: ...


class Simulation(Hosting):
    """The clients end with the server and are saved with it, so checkpoints can be rare."""

    is_simulated = True

    def __init__(self, clients: Clients) -> None:
        self.checkpoint_seconds = CHECKPOINT_SECONDS
        self._clients = clients

    def journal(self, folder: RunFolder) -> SumJournal:
        return SumJournal()

    def rounds(self, federation: Federation, journal: SumJournal) -> Rounds:
        return self._clients.rounds(federation, journal)

    def save_clients(self, accepted: Sequence[Mapping[str, int]]) -> None:
        self._clients.flush(accepted)


def run_in_memory(
    experiment: Experiment, out: Path, resume: bool, callbacks: Sequence[Callback]
) -> None:
    access = Access.granted_by(experiment)
    experiment = with_clients(experiment, access)
    with RunFolder.claim(out, experiment, resume=resume) as folder:
        clients = SimulatedClients(experiment, out / CLIENTS, access)
        serve(experiment, clients, folder, callbacks, hosting=Simulation(clients))
