"""Reaching a cluster, or saying quickly why that cannot be."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from fedpareto.addresses import require_address
from fedpareto.core.errors import UserError

from .base import Cluster

ANSWER_SECONDS = 5


@contextmanager
def connected(address: str | None) -> Iterator[Cluster | None]:
    """Be a driver of the Ray cluster whose head is at HOST:PORT, if one is given, for a block."""
    if address is None:
        yield None
        return
    require_address("--cluster", address, example="10.0.0.1:6379")
    if find_spec("ray") is None:
        raise UserError("--cluster needs Ray. Install it with: pip install '.[ray]'")
    _require_an_answer(address)
    from .ray_cluster import RayCluster, driver_of

    with driver_of(address):
        yield RayCluster()


def _require_an_answer(address: str) -> None:
    """Ray itself would try for minutes."""
    import grpc

    if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
        return  # a head with TLS answers only Ray
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            grpc.channel_ready_future(channel).result(ANSWER_SECONDS)
        except grpc.FutureTimeoutError:
            raise UserError(
                f"No Ray cluster answers at {address}. Start one with `ray start --head`, and "
                "give the address that it prints."
            ) from None
