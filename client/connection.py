"""A long-lived client: it dials the server, answers its requests, and dials again after a cut."""

import http.client
import logging
import os
import queue
import secrets
import socket
import ssl
import time
from collections.abc import Iterator

import grpc
from flwr.app import Context, RecordDict
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedpareto.core.credentials import Credentials, expiry_warnings
from fedpareto.core.errors import UserError, printable
from fedpareto.core.protocol import flower, framing
from fedpareto.core.protocol.version import PROTOCOL, mismatch, named_in

from .app import app_around
from .proxy import overlooked_proxy, proxy_for, split_address
from .site_handler import SiteHandler

log = logging.getLogger(__name__)

REDIAL_SECONDS = 0.5
DIAGNOSE_EVERY = 20
DIAGNOSE_SECONDS = 5
_PROCESS = secrets.token_hex(8)
_OPTIONS = [
    *framing.KEEP_ALIVE,
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 5_000),
    ("grpc.use_local_subchannel_pool", 1),
]
_REFUSALS = (
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.UNIMPLEMENTED,
)


class RunOver(UserError):
    """The run finished without this client, which so has no final model."""


class Replaced(UserError):
    """Another process has connected under this client's name, so this one must not try again."""


def take_part(address: str, handler: SiteHandler, credentials: Credentials | None) -> None:
    """Answer the server until the run is over. Raises UserError if either side refuses."""
    failures, proxy = 0, proxy_for(address)
    if variable := overlooked_proxy(address):
        log.warning(
            "%s is set, but gRPC reads only %s, in lower case. So this client dials directly.",
            *(variable, variable.lower()),
        )
    with _channel(address, credentials) as channel:
        while not handler.finished:
            if credentials and not failures:
                for text in expiry_warnings(credentials.parsed):
                    log.warning("%s", text)
            answered, refusal = _session(channel, handler)
            if handler.refusal:
                raise handler.refusal
            if refusal:
                raise _refused(address, handler.name, refusal)
            failures = 1 if answered else failures + 1
            if not handler.finished:
                if failures == 1:
                    route = f", through {proxy}" if proxy else ""
                    log.info("Waiting for the server at %s%s.", address, route)
                if failures % DIAGNOSE_EVERY == 3 and not _is_reachable(address, credentials):
                    _diagnose(address, credentials)
                time.sleep(REDIAL_SECONDS)


def _refused(address: str, name: str, call: grpc.Call) -> UserError:
    reason = printable(call.details() or "")
    marks = dict(call.trailing_metadata() or ())
    if (servers := named_in(reason)) is not None:
        reason = mismatch(name, PROTOCOL, servers)
    if framing.REPLACED_KEY in marks:
        return Replaced(f"The server at {address} dropped {name}: {reason}")
    if framing.OVER_KEY in marks:
        return RunOver(f"The run at {address} is over, and {name} has no final model: {reason}")
    return UserError(f"The server at {address} refused {name}: {reason}")


def _channel(address: str, credentials: Credentials | None) -> grpc.Channel:
    options = [*_OPTIONS, ("grpc.enable_http_proxy", int(proxy_for(address) is not None))]
    if credentials is None:
        return grpc.insecure_channel(address, options)
    tls = grpc.ssl_channel_credentials(
        credentials.authority, credentials.key, credentials.certificate
    )
    return grpc.secure_channel(address, tls, options)


def _session(channel: grpc.Channel, handler: SiteHandler) -> tuple[bool, grpc.Call | None]:
    """Serve one stream. Return whether any request came, and the call if it was refused."""
    app = app_around(lambda message, _: handler.reply(message))
    context = Context(0, 0, {}, RecordDict(), {})
    outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def outgoing() -> Iterator[bytes]:
        while (payload := outbox.get()) is not None:
            yield from framing.frames(payload)

    metadata = [
        (framing.NAME_KEY, handler.name.encode()),
        (framing.PROTOCOL_KEY, str(PROTOCOL)),
        (framing.PROCESS_KEY, f"{_PROCESS}-{os.getpid()}"),
    ]
    stream = channel.stream_stream(f"/{framing.SERVICE}/{framing.METHOD}")(
        outgoing(), metadata=metadata
    )
    answered = False
    try:
        while True:
            request = flower.from_bytes(b"".join(framing.chunks(stream, framing.MAX_MESSAGE_BYTES)))
            if not answered:
                log.info("%s is connected.", handler.name)
            answered = True
            if handler.finished or handler.refusal:
                continue
            outbox.put(flower.to_bytes(app(request, context)))
            if handler.finished or handler.refusal:
                outbox.put(None)  # the server ends the stream once it has read the last reply
    except grpc.RpcError:
        return answered, stream if stream.code() in _REFUSALS else None
    except EOFError:
        return answered, None
    except ValueError as error:
        raise UserError(f"The server's request cannot be read: {error}.") from error
    finally:
        outbox.put(None)
        stream.cancel()


def _is_reachable(address: str, credentials: Credentials | None) -> bool:
    """Dial afresh, since a channel that is backing off fails calls to a server that is up again.

    Such a server would report the bare handshake of `_diagnose` as a refusal.
    """
    with _channel(address, credentials) as channel:
        try:
            health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), DIAGNOSE_SECONDS
            )
        except grpc.RpcError:
            return False
    return True


def _diagnose(address: str, credentials: Credentials | None) -> None:
    """Raise if TLS is why calls fail, which gRPC reports just as it does a server that is down."""
    (host, port), proxy = split_address(address), proxy_for(address)
    try:
        dial = proxy.tunnel if proxy else socket.create_connection
        plain = dial((host, port), DIAGNOSE_SECONDS)
    except (OSError, http.client.HTTPException) as error:
        if proxy:
            log.warning("Cannot reach %s through %s: %s", address, proxy, printable(str(error)))
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if credentials:
        context.load_verify_locations(cadata=credentials.authority.decode())
    try:
        with plain:
            context.wrap_socket(plain, server_hostname=host).close()
    except ssl.SSLCertVerificationError as error:
        if credentials is None:
            raise UserError(
                f"The server at {address} refuses clients that have no certificate. "
                "Use --credentials in place of --insecure."
            ) from error
        if "not yet valid" in error.verify_message:
            raise UserError(
                f"The certificate of the server at {address} is not yet valid. Set the clock "
                "right, here or where the certificate was made."
            ) from error
        raise UserError(
            f"The certificate of the server at {address} is refused ({error.verify_message}). "
            "Both sides need credentials from the same authority, and --server must use a name "
            "that was given to `fedpareto provision --host`."
            + (f" Also, {proxy} must pass TLS on without opening it." if proxy else "")
        ) from error
    except OSError as error:
        if credentials and getattr(error, "reason", "") == "WRONG_VERSION_NUMBER":
            raise UserError(f"The server at {address} runs without TLS (--insecure).") from error
        return
    if credentials:
        Credentials.read(credentials.folder, "client")  # raises if it has expired meanwhile
