"""Who may connect to the gRPC server, and under which name."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import grpc
from cryptography import x509

from fedpareto.core.credentials import Credentials, expiry_warnings, has_expired, name_in
from fedpareto.core.errors import FedparetoError
from fedpareto.core.names import valid_name
from fedpareto.core.protocol import framing
from fedpareto.core.protocol.version import PROTOCOL, mismatch
from fedpareto.core.warning_log import WarningLog

HANDSHAKE_SECONDS = 3
DAY_SECONDS = 86400


class Refused(Exception):
    """A connection that is turned away, with the reason for both sides."""


class Authenticator(grpc.ServerInterceptor):  # type: ignore[misc]
    """Checks credentials, and reports failed TLS handshakes.

    gRPC has no hook for those, so a handshake that no call follows counts as failed.
    """

    def __init__(self, credentials: Credentials | None, warnings: WarningLog) -> None:
        self._warn = warnings.add
        self._credentials = credentials
        self._revoked, self.removed = credentials.revoked() if credentials else (set(), set())
        self._handshakes: deque[float] = deque(maxlen=10_000)
        self._next_notice = self._next_complaint = 0.0
        self._certificates: dict[str, x509.Certificate] = {}

    def listen(self, server: grpc.Server, address: str) -> int:
        if (keys := self._credentials) is None:
            return int(server.add_insecure_port(address))
        normalized_name = grpc.ssl_server_certificate_configuration(
            [(keys.key, keys.certificate)], keys.authority
        )
        tls = grpc.dynamic_ssl_server_credentials(
            normalized_name,
            lambda: self._handshakes.append(time.monotonic()),
            require_client_authentication=True,
        )
        return int(server.add_secure_port(address, tls))

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        if self._handshakes:
            self._handshakes.pop()
        return continuation(details)

    def identify(self, context: grpc.ServicerContext) -> tuple[str, x509.Certificate | None]:
        """Return the caller's name, and its certificate if it has one."""
        metadata = dict(context.invocation_metadata())
        try:
            name = valid_name(metadata.get(framing.NAME_KEY, b"").decode())
        except ValueError as error:
            raise Refused(f"{error}.") from error
        if (protocol := metadata.get(framing.PROTOCOL_KEY, "none")) != str(PROTOCOL):
            raise Refused(mismatch(name, protocol, PROTOCOL))
        if self._credentials is None:
            return name, None
        certificate = x509.load_pem_x509_certificate(context.auth_context()["x509_pem_cert"][0])
        if (certified := name_in(certificate)) != name:
            raise Refused(f"the certificate of {certified} cannot speak under the name {name}.")
        if objection := self.objection_to(certificate):
            raise Refused(objection)
        self._warn(*expiry_warnings(certificate))
        self._certificates[name] = certificate
        return name, certificate

    def objection_to(self, certificate: x509.Certificate | None) -> str | None:
        """Say why a certificate no longer counts. TLS itself checks only when a client dials."""
        if certificate and str(certificate.serial_number) in self._revoked:
            return f"{name_in(certificate)} has been removed from this federation."
        if certificate and has_expired(certificate):
            return expiry_warnings(certificate)[0]
        return None

    def patrol(self) -> None:
        """Do the periodic duties: reread the removals, and report refusals and coming expiries."""
        if self._credentials is None:
            return
        now = time.monotonic()
        try:
            self._revoked, self.removed = self._credentials.revoked()
        except FedparetoError as error:
            self._warn(str(error))
        if self._handshakes and now - self._handshakes[0] > HANDSHAKE_SECONDS:
            self._handshakes.clear()
            if now >= self._next_complaint:
                self._next_complaint = now + 60
                self._warn(
                    "A connection was refused in the TLS handshake: its certificate is missing, "
                    "expired, not yet valid by this machine's clock or from another authority, "
                    "or it does not trust this server's."
                )
        if now >= self._next_notice:
            self._next_notice = now + DAY_SECONDS
            for certificate in (self._credentials.parsed, *list(self._certificates.values())):
                self._warn(*expiry_warnings(certificate))
