"""What Ray runs on a worker. This file is sent whole, so it also runs where fedpareto is absent."""

import socket
from importlib import metadata
from typing import Any


def complaint(release: str) -> str | None:
    """Say why this machine cannot work for a driver with that release, if it cannot."""
    try:
        own = metadata.version("fedpareto")
    except metadata.PackageNotFoundError:
        has = "no fedpareto"
    else:
        if own == release:
            return None
        has = f"fedpareto {own}"
    return (
        f"The worker on {socket.gethostname()} has {has}, and this machine has {release}. Install "
        "the same release on every machine, in the Python that runs `ray start`."
    )


def task(release: str, message: bytes) -> bytes | str:
    """Return the call's outcome, or else a complaint."""
    return complaint(release) or _new_callee().run(message)


class Actor:
    """Passes messages to one `Callee`."""

    def __init__(self) -> None:
        self._callee: Any = None

    def complaint(self, release: str) -> str | None:
        return complaint(release)

    def receive(self, method: str, message: bytes) -> Any:
        if self._callee is None:
            self._callee = _new_callee()
        return getattr(self._callee, method)(message)

    def close(self) -> None:
        """Drop what the callee holds, and so its temporary files."""
        self._callee = None


def _new_callee() -> Any:
    from fedpareto.cluster.calls import Callee

    return Callee()
