"""Clients that live in this process, and train their lanes together."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedpareto.core.names import client_folders
from fedpareto.core.protocol.messages import Finish, Reply, Request, Train
from fedpareto.core.protocol.nodes import OwnNodes
from fedpareto.core.settings import Experiment
from fedpareto.data.reader import Reader
from fedpareto.federation.federation import Federation
from fedpareto.federation.participant import MessageHandler
from fedpareto.federation.private_rounds import rounds_of
from fedpareto.federation.rounds import Rounds
from fedpareto.federation.sum_journal import SumJournal
from fedpareto.training.client import Plan, answer_together
from fedpareto.training.outgoing import released
from fedpareto.training.simulation import wave
from fedpareto.training.simulation.buffered_state import BufferedState
from fedpareto.training.simulation.personal_models import PersonalModels
from fedpareto.training.simulation.population import Population
from fedpareto.training.site import Host, Permissions

from .wave_cohort import WaveRounds

FIRST_NODE = 2  # Flower keeps 1 for the server


class SimulatedClients(OwnNodes):
    """All of a run's clients, which share one copy of the data and of the model."""

    def __init__(self, experiment: Experiment, folder: Path, reader: Reader = "owner") -> None:
        super().__init__()
        granted, originals = Permissions.granted_by(experiment), list[Path]()
        self.host = Host(replace(granted, access=replace(granted.access, reader=reader)))
        folders = client_folders(folder, experiment.client_names or ())
        self._models = PersonalModels(len(folders))
        self._states = {
            name: BufferedState(path, name, originals, self._models, shelf)
            for shelf, (name, path) in enumerate(folders.items())
        }
        self._handlers = {
            node: MessageHandler(name, self.host, state)
            for node, (name, state) in enumerate(self._states.items(), FIRST_NODE)
        }
        self._private = experiment.private
        self._stashing: list[BufferedState] = []

    def get_node_ids(self) -> Iterable[int]:
        return self._handlers.keys()

    def name_of(self, node_id: int) -> str:
        return self._handlers[node_id].name

    def rounds(self, federation: Federation, journal: SumJournal) -> Rounds:
        """Play the rounds on whole waves where that can be, and else client by client."""
        names, absent = federation.gather(0)
        if not (self._private or absent):
            joined = {handler.name: handler.joined for handler in self._handlers.values()}
            clients = list(filter(None, map(joined.get, names)))
            if Population.can_hold(clients):
                shelves = [self._states[name].shelf for name in names]
                return WaveRounds(federation, Population(clients, self._models, shelves))
        return rounds_of(federation, journal)

    def flush(self, accepted: Sequence[Mapping[str, int]]) -> None:
        """Save the personal models that go with some of the run's states."""
        for name in accepted[0]:
            self._states[name].flush([rounds.get(name, 0) for rounds in accepted])

    def answers(self, requests: Mapping[int, Request]) -> Iterator[tuple[int, Reply]]:
        plans: dict[int, Plan] = {}
        size, new_round = 0, True
        for node, request in requests.items():
            handler = self._handlers[node]
            if self._private or not isinstance(request, Train):
                reply = handler.answer(request)
                if self._private and isinstance(request, Finish):  # only the sites have these
                    handler.write_scores(request)
                yield node, reply
                continue
            while new_round and self._stashing:
                self._stashing.pop().drop_stash()
            new_round = False
            if request.sketch:
                self._stashing.append(self._states[handler.name])
            plans[node] = handler.client(request).plan(request)
            size += len(plans[node].lanes) * request.parameters.nbytes
            if size >= wave.WAVE_BYTES:
                yield from self._train(plans)
                plans, size = {}, 0
        yield from self._train(plans)

    def _train(self, plans: Mapping[int, Plan]) -> Iterator[tuple[int, Reply]]:
        clients = [self._handlers[n].client(p.request) for n, p in plans.items()]
        replies = answer_together(clients, list(plans.values()))
        for (node, plan), client, reply in zip(plans.items(), clients, replies, strict=True):
            yield node, released(reply, plan.request, client)
