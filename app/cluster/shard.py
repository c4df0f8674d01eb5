"""A worker's side of a simulation: some of its clients, with their rows and all that they keep."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fedpareto.backends.population_trainer import PopulationTrainer
from fedpareto.backends.roster import Roster
from fedpareto.backends.simulated import SimulatedClients
from fedpareto.backends.wave_trainer import CohortReply, CohortRequest, WaveTrainer
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Probe, Reply, Request
from fedpareto.data.rows import Index
from fedpareto.federation.cohorts.accumulators import Accumulator
from fedpareto.federation.state import RunSetup
from fedpareto.training.holdings import Floats

from .client_trainer import ClientTrainer
from .files import Changes, Files, Scratch, read_files, write_files
from .parcel import Parcel


class Shard:
    """Holds the clients of `subfolders`, whose state folders belong in the driver's `folder`.

    Replies and files leave in batches, so that no message grows with the number of clients.
    """

    _trainer: WaveTrainer

    def __init__(self, parcel: Parcel, folder: Path, subfolders: Mapping[str, str]) -> None:
        experiment = parcel.open(subfolders)
        self._job = ClientJob.of(experiment)
        self._scratch = Scratch(folder)
        self._changes = Changes(self._scratch.path)
        self._clients = SimulatedClients(experiment, self._scratch.path, subfolders=subfolders)
        self._nodes = {self._clients.name_of(node): node for node in self._clients.get_node_ids()}
        self._replies: Iterator[tuple[int, Reply]] = iter(())
        self._outgoing: Iterator[Files] = iter(())

    def ask(self, requests: Mapping[str, Request]) -> None:
        """Take requests by client. They are answered as `replies` is called."""
        by_node = {self._nodes[name]: request for name, request in requests.items()}
        self._replies = self._clients.answers(by_node)

    def replies(self, most: int) -> list[Reply]:
        return [reply for _, reply in itertools.islice(self._replies, most)]

    def prepare_training(self, setup: RunSetup) -> None:
        """Get ready to train the clients of a setup, which are this shard's holders."""
        names = list(setup.clients)
        roster = Roster.of(setup, names)
        population = self._clients.population(names)
        if population is None:
            self._trainer = ClientTrainer(self._clients, roster, setup=setup, job=self._job)
        else:
            self._trainer = PopulationTrainer(population, roster)

    def train(
        self, request: CohortRequest, updates: Accumulator, buffers: Accumulator
    ) -> tuple[CohortReply, Accumulator, Accumulator]:
        """Return the reply, and the two accumulators once they are filled."""
        return self._trainer.train(request, updates, buffers), updates, buffers

    def losses(self, clients: Index, model: Probe) -> Floats:
        return self._trainer.losses(clients, model)

    def flush(self, accepted: Sequence[Mapping[str, int]]) -> None:
        self._clients.flush(accepted)

    def take_files(self, files: Files) -> None:
        write_files(self._scratch.path, files)

    def find_changed_files(self) -> None:
        self._outgoing = read_files(self._scratch.path, self._changes.look())

    def changed_files(self) -> Files:
        """Return the next batch, which is empty after the last."""
        return next(self._outgoing, {})

    def confirm_files(self) -> None:
        """Note that the driver has the files as they were last found."""
        self._changes.confirm()
