"""One exchange over a Flower Grid: typed requests out, checked replies back."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from flwr.app import DEFAULT_TTL, Array, Message
from flwr.serverapp import Grid

from fedpareto.core.errors import printable
from fedpareto.core.protocol import encoding
from fedpareto.core.protocol.flower import NamedGrid
from fedpareto.core.protocol.messages import Reply, Request

from .checks import check
from .setup import RunSetup

ReplyT = TypeVar("ReplyT", bound=Reply)

NO_ANSWER = "it did not answer in time"


@dataclass
class Exchange:
    """Requests by node, in the order in which their replies are wanted.

    `failures` says why a node's reply was not yielded.
    """

    grid: Grid
    requests: Mapping[int, Request]
    names: Mapping[int, str]
    setup: RunSetup | None
    timeout: float
    failures: dict[int, str] = field(default_factory=dict)
    received_bytes: int = 0

    def messages(self) -> list[Message]:
        shared: dict[int, Array] = {}
        ttl = max(DEFAULT_TTL, self.timeout)
        return [
            Message(encoding.encode(request, shared), node, encoding.message_type(request), ttl=ttl)
            for node, request in self.requests.items()
        ]

    def replies(
        self, kind: type[ReplyT], arrived: Iterable[Message] | None = None
    ) -> Iterator[tuple[int, ReplyT]]:
        """Yield the good replies lazily. The requests are sent unless replies have `arrived`."""
        if arrived is None:
            arrived = self.grid.send_and_receive(self.messages(), timeout=self.timeout)
        if not isinstance(self.grid, NamedGrid):
            places = {node: place for place, node in enumerate(self.requests)}
            arrived = sorted(arrived, key=lambda reply: places.get(reply.metadata.src_node_id, -1))
        due = set(self.requests)
        for message in arrived:
            node = message.metadata.src_node_id
            if node not in due:
                continue
            due.remove(node)
            if message.has_error():
                self.failures[node] = printable(message.error.reason or "it failed").rstrip(".")
                continue
            try:
                reply = encoding.decode(message.content, kind)
                check(self.names.get(node, ""), self.requests[node], reply, self.setup)
            except encoding.BadMessage as error:
                self.failures[node] = f"its reply was dropped: {error}"
                continue
            self.received_bytes += encoding.size_of(message.content)
            yield node, reply
        self.failures |= dict.fromkeys(due, NO_ANSWER)
