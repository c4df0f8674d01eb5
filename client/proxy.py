"""The HTTP proxy through which a client dials, from the variables that gRPC reads."""

import base64
import http.client
import ipaddress
import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit

GRPC_DEFAULT_PORT = 443
_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_LOOPBACK = ("localhost", "127.0.0.0/8", "::1/128")


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy, and the variable that names it. Its text leaves out the password."""

    variable: str
    url: SplitResult = field(repr=False)

    def __str__(self) -> str:
        return f"the proxy {self.url.netloc.rpartition('@')[2]} ({self.variable})"

    def tunnel(self, target: tuple[str, int], timeout: float) -> socket.socket:
        """Open a connection with HTTP CONNECT, as gRPC does."""
        login = self.url.netloc.rpartition("@")[0]
        basic = base64.b64encode(unquote(login).encode()).decode()
        connection = http.client.HTTPConnection(
            self.url.hostname or "", self.url.port or GRPC_DEFAULT_PORT, timeout
        )
        connection.set_tunnel(*target, {"Proxy-Authorization": f"Basic {basic}"} if login else {})
        connection.connect()
        return connection.sock


def proxy_for(address: str) -> Proxy | None:
    """Return the proxy on the way to HOST:PORT. Loopback never has one."""
    variable, value = _first_set(*_VARIABLES)
    if not _is_exempt(address):
        with suppress(ValueError):  # gRPC passes over a value that is no http URL
            if (url := urlsplit(value)).scheme == "http" and url.hostname and url.port != 0:
                return Proxy(variable, url)
    return None


def overlooked_proxy(address: str) -> str | None:
    """Name a variable in capitals that would have set a proxy, had it been in lower case."""
    if _is_exempt(address) or _first_set(*_VARIABLES)[0]:
        return None
    return next((name.upper() for name in _VARIABLES if os.environ.get(name.upper())), None)


def _is_exempt(address: str) -> bool:
    host, exempt = split_address(address)[0], _first_set("no_grpc_proxy", "no_proxy")[1]
    return any(_covers(entry.strip(), host) for entry in (*_LOOPBACK, *exempt.split(",")))


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _first_set(*variables: str) -> tuple[str, str]:
    return next(((name, os.environ[name]) for name in variables if name in os.environ), ("", ""))


def _covers(entry: str, host: str) -> bool:
    """Say whether an entry of `no_proxy`, which is a domain or a network, takes in the host."""
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        return entry == "*" or f".{host}".lower().endswith(f".{entry.lstrip('.')}".lower())
