"""The authority's record of whom it has certified."""

from dataclasses import dataclass, field

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedpareto.core.credentials import fingerprint
from fedpareto.core.errors import UserError, suggest

from .authority import CURVE
from .enrolment import SigningRequest


@dataclass
class Manifest:
    """The server's host names, the clients, and the certificates that no longer count."""

    hosts: list[str] = field(default_factory=list)
    clients: dict[str, list[str]] = field(default_factory=dict)
    """The serial numbers of each member's certificates."""
    revoked: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    enrolled: dict[str, list[str]] = field(default_factory=dict)
    """Every public key that a site has enrolled with, as a point in hex. A member uses its last."""

    def remove(self, name: str) -> None:
        if name not in self.clients:
            raise UserError(f"There is no client {name!r} to remove.{suggest(name, self.clients)}")
        self.revoked += self.clients.pop(name)
        self.removed.append(name)

    def enrol(self, request: SigningRequest) -> None:
        """Record a site's key. A member keeps its key, and no key serves a second time."""
        name = request.name
        point = request.key.public_bytes(
            serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint
        ).hex()
        if name in self.clients:
            if self.enrolled.get(name, [])[-1:] != [point]:
                raise UserError(
                    f"{name} is already a client, with another key than this request's "
                    f"({fingerprint(request.key)}). To replace its key, also give --remove "
                    "with its name."
                )
            return
        for holder, points in self.enrolled.items():
            if point in points:
                raise UserError(
                    f"The key in the request of {name} has already been certified for {holder}, "
                    "and a key is certified only once. Have the site enrol into a new folder."
                )
        self.enrolled.setdefault(name, []).append(point)
        self.clients[name] = []

    def key_of(self, name: str) -> ec.EllipticCurvePublicKey | None:
        """Return the key that a site made itself, or None if the authority makes its keys."""
        if name not in self.enrolled:
            return None
        if name not in self.clients:
            raise UserError(
                f"{name} makes its own key, and has been removed. To add it again, have it enrol "
                "into a new folder, and give its request to --sign."
            )
        point = bytes.fromhex(self.enrolled[name][-1])
        return ec.EllipticCurvePublicKey.from_encoded_point(CURVE, point)
