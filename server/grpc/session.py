"""One client's stream, from the server's side."""

import queue
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO

import grpc
from flwr.app import Message

from fedpareto.core.protocol import flower, framing

IN_MEMORY_BYTES = 2**20


@dataclass
class Call:
    """A request and its reply. A large reply waits its turn on disk, so that memory stays flat."""

    request: Message
    done: threading.Event = field(default_factory=threading.Event)
    payload: IO[bytes] | None = None
    failure: str = "its connection was lost"

    def reply(self) -> Message:
        """Rebuild the reply around our own request, so that nothing about its sender is trusted."""
        if self.payload is None:
            return flower.error_reply(self.request, self.failure)
        with self.payload as file:
            file.seek(0)
            try:
                message = flower.from_bytes(file.read())
            except ValueError as error:
                return flower.error_reply(self.request, f"its reply was dropped: {error}")
        if message.has_error():
            return Message(message.error, reply_to=self.request)
        return Message(message.content, reply_to=self.request)


class Session:
    """One client's stream: a queue of calls, which it answers in turn."""

    def __init__(self, name: str, serial: str | None) -> None:
        self.name = name
        self.serial = serial
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._latest: Call | None = None
        self._closed = False
        self._refusal: str | None = None

    @property
    def ready(self) -> bool:
        """A client that is still at work on an overdue request is not asked again."""
        return not self._closed and (self._latest is None or self._latest.done.is_set())

    def submit(self, call: Call) -> None:
        with self._lock:
            self._latest = call
            if self._closed:
                call.done.set()
            else:
                self._calls.put(call)

    def close(self, refusal: str | None = None) -> None:
        """End the stream. With a `refusal`, the client is told it and does not dial again."""
        with self._lock:
            if not self._closed:
                self._closed, self._refusal = True, refusal
                self._calls.put(None)

    def converse(
        self, incoming: Iterator[bytes], context: grpc.ServicerContext, limit: Callable[[], int]
    ) -> Iterator[bytes]:
        """Yield the frames of each request, and read its reply."""
        while call := self._calls.get():
            yield from framing.frames(flower.to_bytes(call.request))
            spool = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
            try:
                for chunk in framing.chunks(incoming, limit()):
                    spool.write(chunk)
                call.payload = spool
            except ValueError as error:
                call.failure = f"its reply was dropped: {error}"
                self.close(f"{error}.")
            except (EOFError, grpc.RpcError):
                self.close()
            finally:
                call.done.set()
            if call.payload is None:
                spool.close()
                break
        if self._refusal:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, self._refusal)

    def hang_up(self) -> None:
        """The stream is over, so nobody need wait for its reply."""
        self.close()
        if self._latest:
            self._latest.done.set()
