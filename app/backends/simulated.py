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

from .wave_cohort import WaveRounds

FIRST_NODE = 2  # Flower keeps 1 for the server


class SimulatedClients(OwnNodes):
    """All of a run's clients, which share one copy of the data and of the model."""

    def __init__(self, experiment: Experiment, folder: Path, access: Access | None = None) -> None:
        super().__init__()
        granted = Permissions.granted_by(experiment)
        self.host = Host(replace(granted, access=access or granted.access))
        folders = client_folders(folder, experiment.client_names or ())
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
        names, absent = federation.gather(0)
        trains_lanes = federation.job.work.returns != "sums"
        if trains_lanes and not (federation.protection.is_binding or absent):
            joined = {
                participant.name: participant.joined for participant in self._participants.values()
            }
            clients = list(filter(None, map(joined.get, names)))
            if Population.can_hold(clients):
                places = [self._states[name].place for name in names]
                return WaveRounds(federation, journal, Population(clients, self._shared, places))
        return rounds_of(federation, journal)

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
