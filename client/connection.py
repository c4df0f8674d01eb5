"""A long-lived client: it dials the server, answers its requests, and dials again after a cut."""

import logging
import os
import queue
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass

import grpc
from flwr.app import Context, RecordDict
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedpareto.core.credentials import Credentials, expiry_warnings, has_expired
from fedpareto.core.errors import UserError, printable
from fedpareto.core.protocol import flower, framing
from fedpareto.core.protocol.version import PROTOCOL, mismatch, named_in

from .app import app_around
from .proxy import is_loopback, overlooked_proxy
from .site_handler import SiteHandler

log = logging.getLogger(__name__)

FIRST_PAUSE, LONGEST_PAUSE = 0.2, 5.0
PROBE_SECONDS = 5
_PROCESS = secrets.token_hex(8)
_OPTIONS = [
    *framing.KEEP_ALIVE,
    ("grpc.use_local_subchannel_pool", 1),
]
_REFUSALS = (
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.UNIMPLEMENTED,
)

# What gRPC's details say of each failure. Its releases word some of them in several ways.
_NO_TLS = ("WRONG_VERSION_NUMBER",)
_NOT_YET_VALID = ("certificate is not yet valid",)
_OTHER_NAME = ("is not in peer certificate", "Hostname Verification Check failed")
_UNTRUSTED = ("CERTIFICATE_VERIFY_FAILED", "certificate signature failure")
_HUNG_UP = ("Socket closed", "Connection reset")


class RunOver(UserError):
    """The run finished without this client, which so has no final model."""


class Replaced(UserError):
    """Another process has connected under this client's name, so this one must not try again."""


@dataclass(frozen=True)
class _Ending:
    """How a stream ended: whether any request came on it, and the call if that failed."""

    answered: bool
    failed: grpc.Call | None = None


def take_part(address: str, handler: SiteHandler, credentials: Credentials | None) -> None:
    """Answer the server at HOST:PORT until the run is over, and wait for it while it is away.

    Raises:
        UserError: If either side refuses the other, or TLS fails in a way that will not pass.
    """
    variable = overlooked_proxy(address)
    if variable:
        log.warning(
            "%s is set, but gRPC reads only %s, in lower case. So this client dials directly.",
            variable,
            variable.lower(),
        )
    if credentials:
        for text in expiry_warnings(credentials.parsed):
            log.warning("%s", text)

    reasons: set[str] = set()  # why calls have failed since the server last answered
    pause = FIRST_PAUSE
    while not handler.finished:
        # Some releases of gRPC never get through on a channel that has failed, so each try is new.
        with _channel(address, _tls(credentials)) as channel:
            ending = _serve_stream(channel, handler)
        if handler.refusal:
            raise handler.refusal
        if ending.failed and ending.failed.code() in _REFUSALS:
            raise _refused(address, handler.name, ending.failed)
        if handler.finished:
            return

        if ending.answered:
            reasons.clear()
            pause = FIRST_PAUSE
        if not reasons:
            log.info("Waiting for the server at %s.", address)
        reason = _reason(ending)
        if reason:
            _raise_if_hopeless(address, credentials, reason)
            if reason not in reasons:
                log.info("It cannot be reached: %s", reason)
        reasons.add(reason)
        time.sleep(pause)
        pause = min(1.5 * pause, LONGEST_PAUSE)


def _reason(ending: _Ending) -> str:
    """Return gRPC's words for why a call did not get through, or "" if it did."""
    if ending.answered or ending.failed is None:
        return ""
    return printable((ending.failed.details() or "").rpartition("last error: ")[2])


def _raise_if_hopeless(address: str, credentials: Credentials | None, reason: str) -> None:
    """Raise if a call failed for a reason that dialling again cannot mend."""
    if credentials is None:
        if _mentions(reason, _HUNG_UP) and _speaks_tls(address):
            raise UserError(
                f"The server at {address} refuses clients that have no certificate. "
                "Use --credentials in place of --insecure."
            )
        return
    if has_expired(credentials.parsed):
        raise UserError(*expiry_warnings(credentials.parsed))
    if _mentions(reason, _NO_TLS):
        raise UserError(f"The server at {address} runs without TLS (--insecure).")
    if _mentions(reason, _NOT_YET_VALID):
        raise UserError(
            f"The certificate of the server at {address} is not yet valid. Set the clock right, "
            "here or where the certificate was made."
        )
    if _mentions(reason, _OTHER_NAME):
        raise UserError(
            f"The certificate of the server at {address} is for another name. --server must use a "
            "name that was given to `fedpareto provision --host`."
        )
    if _mentions(reason, _UNTRUSTED):
        raise UserError(
            f"The certificate of the server at {address} is refused ({reason}). Both sides need "
            "current credentials from the same authority, and a proxy must pass TLS on without "
            "opening it."
        )


def _speaks_tls(address: str) -> bool:
    """Tell a TLS server from a tunnel whose server is down. Both hang up on a call without TLS."""
    with _channel(address, grpc.ssl_channel_credentials()) as channel:
        try:
            health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), PROBE_SECONDS
            )
        except grpc.RpcError as error:
            return _mentions(error.details() or "", _UNTRUSTED)
    return True


def _mentions(reason: str, phrases: tuple[str, ...]) -> bool:
    return any(phrase in reason for phrase in phrases)


def _refused(address: str, name: str, call: grpc.Call) -> UserError:
    reason = printable(call.details() or "")
    marks = dict(call.trailing_metadata() or ())
    servers_protocol = named_in(reason)
    if servers_protocol is not None:
        reason = mismatch(name, PROTOCOL, servers_protocol)
    if framing.REPLACED_KEY in marks:
        return Replaced(f"The server at {address} dropped {name}: {reason}")
    if framing.OVER_KEY in marks:
        return RunOver(f"The run at {address} is over, and {name} has no final model: {reason}")
    return UserError(f"The server at {address} refused {name}: {reason}")


def _tls(credentials: Credentials | None) -> grpc.ChannelCredentials | None:
    if credentials is None:
        return None
    return grpc.ssl_channel_credentials(
        credentials.authority, credentials.key, credentials.certificate
    )


def _channel(address: str, tls: grpc.ChannelCredentials | None) -> grpc.Channel:
    options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not is_loopback(address)))]
    if tls is None:
        return grpc.insecure_channel(address, options)
    return grpc.secure_channel(address, tls, options)


def _serve_stream(channel: grpc.Channel, handler: SiteHandler) -> _Ending:
    """Open one stream, and answer its requests until it ends."""
    app = app_around(lambda message, _: handler.reply(message))
    context = Context(0, 0, {}, RecordDict(), {})
    outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def outgoing() -> Iterator[bytes]:
        for payload in iter(outbox.get, None):
            yield from framing.frames(payload)

    metadata = [
        (framing.NAME_KEY, handler.name.encode()),
        (framing.PROTOCOL_KEY, str(PROTOCOL)),
        (framing.PROCESS_KEY, f"{_PROCESS}-{os.getpid()}"),
    ]
    open_stream = channel.stream_stream(f"/{framing.SERVICE}/{framing.METHOD}")
    stream = open_stream(outgoing(), metadata=metadata)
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
        return _Ending(answered, failed=stream)
    except EOFError:
        return _Ending(answered)
    except ValueError as error:
        raise UserError(f"The server's request cannot be read: {error}.") from error
    finally:
        outbox.put(None)
        stream.cancel()
