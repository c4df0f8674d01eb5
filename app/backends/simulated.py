"""Clients that live in this process, and train their lanes together."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedpareto.core.names import client_folders
from fedpareto.core.protocol.messages import Finish, Reply, Request, Train
from fedpareto.core.protocol.nodes import OwnNodes
from fedpareto.core.settings import Experiment
from fedpareto.data.sources import Access
from fedpareto.federation.answering import answer
from fedpareto.federation.federation import Federation
from fedpareto.federation.participant import Participant
from fedpareto.federation.protected_rounds import rounds_of
from fedpareto.federation.rounds import Rounds
from fedpareto.federation.sum_journal import SumJournal
from fedpareto.training.answering import ClientWave
from fedpareto.training.client import Client
from fedpareto.training.simulation.buffered_state import BufferedState, SharedState
from fedpareto.training.simulation.population import Population
from fedpareto.training.simulation.requests import WAVE_BYTES
from fedpareto.training.site import Host, Permissions

from .population_trainer import PopulationTrainer
from .roster import Roster
from .wave_cohort import WaveRounds, names_for_waves

FIRST_NODE = 2  # Flower keeps 1 for the server


class SimulatedClients(OwnNodes):
    """A run's clients, which share one copy of the data and of the model."""

    def __init__(
        self,
        experiment: Experiment,
        folder: Path,
        access: Access | None = None,
        *,
        subfolders: Mapping[str, str] | None = None,
    ) -> None:
        """With `subfolders`, hold only the clients that it gives a state folder in `folder`."""
        super().__init__()
        granted = Permissions.granted_by(experiment)
        self.host = Host(replace(granted, access=access or granted.access))
        if subfolders is None:
            folders = client_folders(folder, experiment.client_names or ())
        else:
            folders = {name: folder / subfolder for name, subfolder in subfolders.items()}
        self._shared = SharedState(len(folders))
        self._states = {
            name: BufferedState(path, name, shared=self._shared, place=place)
            for place, (name, path) in enumerate(folders.items())
        }
        self._participants = {
            node: Participant(name, self.host, state)
            for node, (name, state) in enumerate(self._states.items(), FIRST_NODE)
        }
        self._stashing: list[BufferedState] = []

    def get_node_ids(self) -> Iterable[int]:
        return self._participants.keys()

    def name_of(self, node_id: int) -> str:
        return self._participants[node_id].name

    def rounds(self, federation: Federation, journal: SumJournal) -> Rounds:
        """Play the rounds on whole waves where that can be, and else client by client."""
        names = names_for_waves(federation)
        population = self.population(names) if names else None
        if population is None:
            return rounds_of(federation, journal)
        roster = Roster.of(federation.setup, names)
        trainer = PopulationTrainer(population, roster)
        return WaveRounds(federation, journal, roster=roster, trainer=trainer)

    def population(self, names: Sequence[str]) -> Population | None:
        """Return these joined clients as arrays, unless their model or their rows forbid that."""
        joined = {
            participant.name: participant.joined for participant in self._participants.values()
        }
        clients = list(filter(None, map(joined.get, names)))
        if not Population.can_hold(clients):
            return None
        return Population(clients, self._shared, [self._states[name].place for name in names])

    def flush(self, accepted: Sequence[Mapping[str, int]]) -> None:
        """Save what the clients keep, for some of the run's states."""
        for name in accepted[0]:
            self._states[name].flush([rounds.get(name, 0) for rounds in accepted])

    def answers(self, requests: Mapping[int, Request]) -> Iterator[tuple[int, Reply]]:
        if any(isinstance(request, Train) for request in requests.values()):
            while self._stashing:
                self._stashing.pop().drop_stash()
        wave: dict[int, Train] = {}
        size = 0
        for node, request in requests.items():
            participant = self._participants[node]
            if not isinstance(request, Train) or participant.guard:
                reply = answer(participant, request)
                if participant.guard and isinstance(request, Finish):  # only the sites have these
                    participant.write_scores(request)
                yield node, reply
                continue
            wave[node] = request
            size += _lane_count(participant.client(request), request) * request.parameters.nbytes
            if size >= WAVE_BYTES:
                yield from self._train(wave)
                wave = {}
                size = 0
        if wave:
            yield from self._train(wave)

    def _train(self, wave: Mapping[int, Train]) -> Iterator[tuple[int, Reply]]:
        clients = [self._participants[node].client(request) for node, request in wave.items()]
        requests = list(wave.values())
        if requests[0].sketch:
            self._stashing += [self._states[client.name] for client in clients]
        return zip(wave, ClientWave(clients, requests).messages(), strict=True)


def _lane_count(client: Client, request: Train) -> int:
    """Return the most lanes that a client trains for a request."""
    lanes = len(client.splits.objectives) if request.by_objective else 1
    return lanes + len(client.splits.lambdas) if request.personal else lanes
