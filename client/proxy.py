"""gRPC chooses a client's proxy from `https_proxy` and its kin. This keeps loopback off it."""

import ipaddress
import os

_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")


def is_loopback(address: str) -> bool:
    """Whether HOST:PORT is on this machine, which a proxy could not reach."""
    host = address.rpartition(":")[0].strip("[]").lower()
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def overlooked_proxy(address: str) -> str | None:
    """Name a variable in capitals that would have set a proxy, had it been in lower case."""
    if is_loopback(address) or any(name in os.environ for name in _VARIABLES):
        return None
    return next((name.upper() for name in _VARIABLES if os.environ.get(name.upper())), None)
