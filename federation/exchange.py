"""One exchange with some nodes: typed requests out, checked replies back.

Nodes in this process need no messages, so Flower is imported only once there are some.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from fedpareto.core.errors import printable
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.limits import NotFinite
from fedpareto.core.protocol.messages import BadMessage, Reply, Request, size_of
from fedpareto.core.protocol.nodes import NamedNodes, OwnNodes
from fedpareto.federation.cohorts.base import Failure

from .queries.base import Sender
from .queries.table import check_reply
from .state import RunSetup

if TYPE_CHECKING:
    from flwr.app import Array, Message
    from flwr.serverapp import Grid

Nodes: TypeAlias = "Grid | OwnNodes"
ReplyT = TypeVar("ReplyT", bound=Reply)


def dropped(error: BadMessage) -> Failure:
    why = f"its reply was dropped: {error}"
    return Failure("not finite" if isinstance(error, NotFinite) else "malformed", why)


@dataclass
class Exchange:
    """Requests by node, in the order in which their replies are wanted."""

    grid: Nodes
    requests: Mapping[int, Request]
    names: Mapping[int, str]
    setup: RunSetup | None
    job: ClientJob
    timeout: float
    traffic: Counter[int]
    """Gains the bytes of every message that comes back, good or bad, by node."""
    received_bytes: int = 0
    """Counts the vectors of the good replies."""

    def messages(self, patience: float = 0) -> list[Message]:
        """On Flower a request expires when nobody waits for it, or a busy node would queue it."""
        from flwr.app import DEFAULT_TTL, Message

        from fedpareto.core.protocol import encoding

        shared: dict[int, Array] = {}
        ttl = max(self.timeout, patience, DEFAULT_TTL * isinstance(self.grid, NamedNodes))
        return [
            Message(encoding.encode(request, shared), node, encoding.message_type(request), ttl=ttl)
            for node, request in self.requests.items()
        ]

    def replies(
        self, kind: type[ReplyT], arrived: Iterable[Message] | None = None
    ) -> Iterator[tuple[int, ReplyT | Failure]]:
        """Yield each node's outcome lazily. The requests are sent unless replies have `arrived`."""
        if isinstance(self.grid, OwnNodes):
            for node, reply in self.grid.answers(self.requests):
                assert isinstance(reply, kind)
                yield node, self._checked(node, reply)
            return
        if arrived is None:
            arrived = self.grid.send_and_receive(self.messages(), timeout=self.timeout)
        if not isinstance(self.grid, NamedNodes):
            places = {node: place for place, node in enumerate(self.requests)}
            arrived = sorted(arrived, key=lambda reply: places.get(reply.metadata.src_node_id, -1))
        due = set(self.requests)
        for message in arrived:
            if (node := message.metadata.src_node_id) in due:
                due.remove(node)
                yield node, self.read(node, message, kind)
        for node in filter(due.__contains__, self.requests):
            yield node, Failure("timeout", "it did not answer in time")

    def read(self, node: int, message: Message, kind: type[ReplyT]) -> ReplyT | Failure:
        from fedpareto.core.protocol import encoding
        from fedpareto.core.protocol.flower import REFUSAL

        if message.has_error():
            self.traffic[node] += len((message.error.reason or "").encode(errors="replace"))
            reason = printable(message.error.reason or "it failed", 2000).rstrip(".")
            return Failure("refusal" if message.error.code == REFUSAL else "error", reason)
        try:
            self.traffic[node] += encoding.size_of(message.content)
            return self._checked(node, encoding.decode(message.content, kind))
        except BadMessage as error:
            return dropped(error)

    def _checked(self, node: int, reply: ReplyT) -> ReplyT | Failure:
        try:
            check_reply(
                self.requests[node], reply, Sender(self.names.get(node, ""), self.setup, self.job)
            )
        except BadMessage as error:
            return dropped(error)
        self.received_bytes += size_of(reply)
        return reply
