"""All that touches private parts of Flower, so that a Grid can exist outside its runtime."""

import copy
import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator

from flwr.app import ArrayRecord, Error, Message, RecordDict
from flwr.common import serde
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from .nodes import NamedNodes

REFUSAL = 1000
"""The code of a client's own error, as against one of the transport's."""


def to_bytes(message: Message) -> bytes:
    return bytes(serde.message_to_proto(message).SerializeToString())


def to_parts(request: Message, made: dict[object, bytes]) -> list[bytes]:
    """Serialise a request in parts. `made` lets requests share the bytes of the same arrays.

    Protobuf reads messages that are joined end to end as one, with the records of them all.
    """
    arrays = {k: record for k, record in request.content.items() if isinstance(record, ArrayRecord)}
    key = tuple((k, name, id(array)) for k in arrays for name, array in arrays[k].items()), *arrays
    if key not in made:
        content = serde.recorddict_to_proto(RecordDict(dict(arrays)))
        made[key] = ProtoMessage(content=content).SerializeToString()
    rest = RecordDict({k: record for k, record in request.content.items() if k not in arrays})
    return [to_bytes(with_content(request, rest)), made[key]]


def with_content(message: Message, content: RecordDict) -> Message:
    changed = copy.copy(message)
    changed.content = content
    return changed


def from_bytes(payload: bytes) -> Message:
    """Parse a message from untrusted bytes; raise ValueError if they hold none."""
    try:
        return serde.message_from_proto(ProtoMessage.FromString(payload))
    except Exception as error:  # protobuf and Flower's records each raise several kinds
        raise ValueError(f"it is no Flower message ({type(error).__name__})") from error


def error_reply(request: Message, reason: str, code: int = 0) -> Message:
    return Message(Error(code=code, reason=reason), reply_to=request)


class NamedGrid(NamedNodes, Grid):
    """A Grid that vouches for its nodes' names, and yields replies in the requests' order."""

    def __init__(self) -> None:
        try:
            _ = TaskIdentity.run_id
        except RuntimeError:
            TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        super().__init__()
        self._run = Run.create_empty(TaskIdentity.run_id)
        self._message_ids = map(str, itertools.count(1))
        self._pushed: dict[str, Message] = {}

    @abstractmethod
    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """Yield the replies lazily, in the order of the messages."""

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Queue messages; they are delivered when their replies are pulled."""
        pushed = dict(zip(self._message_ids, messages, strict=False))
        for message_id, message in pushed.items():
            message.metadata.__dict__["_message_id"] = message_id
        self._pushed |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        due = [self._pushed.pop(key) for key in message_ids if key in self._pushed]
        return list(self.send_and_receive(due))
