"""One client's stream, from the server's side."""

import queue
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO

import grpc
from cryptography import x509
from flwr.app import ConfigRecord, Message, RecordDict

from fedpareto.core.protocol import flower, framing
from fedpareto.core.protocol.messages import Finish

IN_MEMORY_BYTES = 2**20


@dataclass
class Call:
    """A request and its reply. A large reply waits its turn on disk, so that memory stays flat."""

    request: Message
    parts: list[bytes] = field(default_factory=list)
    """The request's bytes, until they are sent."""
    final: bool = False
    done: threading.Event = field(default_factory=threading.Event)
    payload: IO[bytes] | None = None
    failure: str = "its connection was lost"

    @classmethod
    def of(cls, request: Message, made: dict[object, bytes]) -> "Call":
        """Keep only the request's bytes, so that no call holds on to an old round's model."""
        header = request.content.get("header")
        final = isinstance(header, ConfigRecord) and header.get("kind") == Finish.__name__
        return cls(
            flower.with_content(request, RecordDict()), flower.to_parts(request, made), final
        )

    def frames(self) -> Iterator[bytes]:
        parts, self.parts = self.parts, []
        return framing.frames(*parts)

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

    def __init__(self, name: str, certificate: x509.Certificate | None) -> None:
        self.name = name
        self.certificate = certificate
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._latest: list[Call] = []
        """The last call, and any before it that were then unanswered."""
        self._closed = False
        self._mark: str | None = None
        self._refusal: str | None = None

    @property
    def ready(self) -> bool:
        """A client that is still at work on an overdue request is not asked again."""
        return not self._closed and all(call.done.is_set() for call in self._latest)

    def submit(self, call: Call) -> None:
        with self._lock:
            if self._closed:
                call.done.set()
            else:
                self._latest = [*(c for c in self._latest if not c.done.is_set()), call]
                self._calls.put(call)

    def close(self, refusal: str | None = None, *, mark: str | None = None) -> None:
        """End the stream now. With a `refusal`, the client is told it and does not dial again.

        The `mark` is a key of `framing.py` that says which kind of refusal it is.
        """
        with self._lock:
            if not self._closed:
                self._closed, self._refusal, self._mark = True, refusal, mark
                self._calls.put(None)
                for call in self._latest:
                    call.done.set()

    def conclude(self, reason: str) -> None:
        """A client that was sent the final model knows, and would take a refusal for a failure."""
        if not any(call.final for call in self._latest):
            self.close(reason, mark=framing.OVER_KEY)

    def converse(
        self, incoming: Iterator[bytes], context: grpc.ServicerContext, limit: Callable[[], int]
    ) -> Iterator[bytes]:
        """Yield the frames of each request.

        Only this thread can end the stream with a reason, so another one waits for the reply.
        """
        while (call := self._calls.get()) and not self._closed:
            yield from call.frames()
            threading.Thread(target=self._read, args=(call, incoming, limit()), daemon=True).start()
            call.done.wait()
        if self._refusal:
            context.set_trailing_metadata([(self._mark, "1")] if self._mark else [])
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, self._refusal)

    def _read(self, call: Call, incoming: Iterator[bytes], limit: int) -> None:
        spool = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        try:
            for chunk in framing.chunks(incoming, limit):
                spool.write(chunk)
        except ValueError as error:
            call.failure = f"its reply was dropped: {error}"
            self.close(f"{error}.")
        except OSError as error:
            call.failure = f"the server cannot store its reply: {error.strerror}"
        except (EOFError, grpc.RpcError):
            pass
        else:
            call.payload = spool
        finally:
            if call.payload is None:
                self.close()
                spool.close()
            call.done.set()
