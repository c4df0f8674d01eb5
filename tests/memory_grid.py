"""Simulated clients behind a Flower Grid, for a strategy that runs in Flower's own loop."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from flwr.app import Message

from fedpareto.backends.simulated import SimulatedClients
from fedpareto.core.protocol import encoding
from fedpareto.core.protocol.flower import NamedGrid
from fedpareto.core.settings import Experiment


class MemoryGrid(NamedGrid):
    """A Grid whose clients are the caller's own, so their failures are raised here and now."""

    in_process = True

    def __init__(self, experiment: Experiment, folder: Path) -> None:
        super().__init__()
        self._clients = SimulatedClients(experiment, folder)
        self.host, self.flush = self._clients.host, self._clients.flush

    def get_node_ids(self) -> Iterable[int]:
        return self._clients.get_node_ids()

    def name_of(self, node_id: int) -> str:
        return self._clients.name_of(node_id)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        by_node = {message.metadata.dst_node_id: message for message in messages}
        requests = {node: encoding.decode_request(sent.content) for node, sent in by_node.items()}
        for node, reply in self._clients.answers(requests):
            yield Message(encoding.encode(reply), reply_to=by_node[node])
