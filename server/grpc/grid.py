"""A Flower Grid over gRPC. Clients dial in, and each keeps one stream open."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
from flwr.app import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from fedpareto.core.credentials import Credentials
from fedpareto.core.errors import UserError, printable
from fedpareto.core.protocol import framing
from fedpareto.core.protocol.flower import NamedGrid

from .authenticator import Authenticator, Refused
from .limits import make_room
from .session import Call, Session

MAX_CONNECTIONS = 2000
SPARE_BYTES = 16 * 2**20
"""What a reply may take beside its vectors."""
CLOSING_SECONDS = 10
"""How long the streams may take to end. One that is cut off never learns that the run is over."""
FIXED_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 4 * 2**20)]
"""Left alone, gRPC widens a fast client's window until whole replies queue up in memory."""


class GrpcGrid(NamedGrid):
    """A Grid whose nodes are the clients' open streams. It listens while it is entered."""

    def __init__(self, address: str, credentials: Credentials | None) -> None:
        super().__init__()
        self._authenticator = Authenticator(credentials, self.warnings)
        self._sessions: dict[int, Session] = {}
        self._processes: dict[str, str] = {}
        self._replaced: deque[tuple[str, str]] = deque(maxlen=MAX_CONNECTIONS)
        self._node_ids = itertools.count(2)
        self._in_flight: dict[str, Call] = {}
        self._reply_limit = SPARE_BYTES
        self._room = make_room(MAX_CONNECTIONS)
        self._stopping = threading.Event()
        self._server = grpc.server(
            ThreadPoolExecutor(MAX_CONNECTIONS, "fedpareto-stream"),
            interceptors=[self._authenticator],
            options=[*framing.KEEP_ALIVE, *FIXED_WINDOW, ("grpc.so_reuseport", 0)],
            maximum_concurrent_rpcs=MAX_CONNECTIONS,
        )
        methods = {framing.METHOD: grpc.stream_stream_rpc_method_handler(self._serve)}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(framing.SERVICE, methods)]
        )
        status = health.HealthServicer()
        status.set(framing.SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(status, self._server)
        try:
            self.port = self._authenticator.listen(self._server, address)
        except RuntimeError as error:
            raise UserError(
                f"Cannot listen on {address}: the port is in use, or the address is not this "
                "machine's."
            ) from error

    def __enter__(self) -> "GrpcGrid":
        self._server.start()
        threading.Thread(target=self._patrol, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        for session in list(self._sessions.values()):
            session.close()
        self._server.stop(grace=CLOSING_SECONDS).wait()

    def get_node_ids(self) -> list[int]:
        return [node for node, session in list(self._sessions.items()) if session.ready]

    def name_of(self, node_id: int) -> str | None:
        session = self._sessions.get(node_id)
        return session.name if session else None

    def dismiss(self, node_id: int, reason: str) -> None:
        if session := self._sessions.get(node_id):
            session.close(reason)

    def conclude(self, reason: str) -> None:
        for session in list(self._sessions.values()):
            session.conclude(reason)

    def removed(self) -> set[str]:
        return self._authenticator.removed

    def expect(self, message_bytes: int) -> None:
        self._reply_limit = message_bytes + SPARE_BYTES
        if self._reply_limit > framing.MAX_MESSAGE_BYTES:
            raise UserError(
                f"This run's messages would take {self._reply_limit:,} bytes, over the limit of "
                f"{framing.MAX_MESSAGE_BYTES:,}. Use strategy.sketch, or a smaller model."
            )

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        deadline = None if timeout is None else time.monotonic() + timeout
        return self._collect(self._submit(messages), deadline)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Send messages at once. Their replies can be pulled whenever they have come."""
        ids = super().push_messages(messages)
        self._in_flight |= zip(ids, self._submit(map(self._pushed.pop, ids)), strict=True)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        done = [key for key in message_ids if self._in_flight[key].done.is_set()]
        return [self._in_flight.pop(key).reply() for key in done]

    def _submit(self, messages: Iterable[Message]) -> deque[Call]:
        requests, made = list(messages), dict[object, bytes]()
        calls = deque(Call.of(request, made) for request in requests)
        for call in calls:
            if session := self._sessions.get(call.request.metadata.dst_node_id):
                session.submit(call)
            else:
                call.done.set()
        return calls

    def _collect(self, calls: deque[Call], deadline: float | None) -> Iterator[Message]:
        while calls:
            call = calls.popleft()
            if call.done.wait(None if deadline is None else max(deadline - time.monotonic(), 0)):
                yield call.reply()

    def _serve(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            session = Session(*self._authenticator.identify(context))
        except Refused as refusal:
            self.warnings.add(f"A client was refused: {refusal}")
            context.abort(grpc.StatusCode.PERMISSION_DENIED, str(refusal))
        self._keep_one_process(session.name, context)
        node = next(self._node_ids)
        self._sessions[node] = session
        if len(self._sessions) > (room := self._room):
            self._room = MAX_CONNECTIONS  # so that it is said once
            self.warnings.add(
                f"The hard limit on open files leaves room for {room} clients, and more have "
                "come. Raise it with `ulimit -Hn`, or with LimitNOFILE in a systemd unit."
            )

        def hang_up() -> None:
            session.close()
            self._sessions.pop(node, None)

        if not context.add_callback(hang_up):
            hang_up()
        yield from session.converse(incoming, context, lambda: self._reply_limit)

    def _keep_one_process(self, name: str, context: grpc.ServicerContext) -> None:
        """The newest process with a name counts, since the one before may be dead."""
        process = dict(context.invocation_metadata()).get(framing.PROCESS_KEY, "")
        duplicate = f"another process has connected as {name}. Run only one with its credentials."
        if (name, process) in self._replaced:
            context.set_trailing_metadata([(framing.REPLACED_KEY, "1")])
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, duplicate)
        earlier, self._processes[name] = self._processes.get(name, process), process
        rivals = [other for other in list(self._sessions.values()) if other.name == name]
        if rivals and earlier != process:
            self._replaced.append((name, earlier))
            self.warnings.add(
                f"A second process has connected as {name}, from {printable(context.peer(), 60)}. "
                "It takes the first one's place, and that one is told to stop."
            )
        for rival in rivals:
            rival.close(duplicate, mark=framing.REPLACED_KEY)

    def _patrol(self) -> None:
        while not self._stopping.wait(1):
            self._authenticator.patrol()
            for session in list(self._sessions.values()):
                if objection := self._authenticator.objection_to(session.certificate):
                    self.warnings.add(f"A client was cut off: {objection}")
                    session.close(objection)
