"""What a protection needs to know of a query. The queries themselves are in `federation/`.

A site denies by default: under a protection it answers only the queries that say how.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedpareto.core.protocol.messages import Reply
from fedpareto.core.sums import Sums

from .dp.noise import SecretNoise


class Disclosure(NamedTuple):
    """What leaves a site: the reply's type, its `name` in the audit log, and what it `holds`."""

    reply: type[Reply]
    name: str
    holds: str


class Answerable(ABC):
    """A query that a site answers when nothing protects it."""

    discloses: Disclosure

    @abstractmethod
    def answer(self, request: Any, site: Any) -> Reply: ...


class UnderMasks(Answerable):
    """A query that a site answers under a secure sum without noise."""

    @property
    def discloses_masked(self) -> Disclosure:
        return self.discloses

    @abstractmethod
    def answer_masked(self, request: Any, site: Any) -> Reply:
        """Return what goes into the sum or, if the query is not `Summed`, what leaves as it is."""


class UnderNoise(Answerable):
    """A query that a site answers under differential privacy."""

    discloses_noisy: Disclosure

    @abstractmethod
    def answer_noisy(self, request: Any, site: Any, noise: SecretNoise) -> Reply:
        """Return a reply that depends on no row, but through the noise. So must any error."""


class Summed(Answerable):
    """A query whose replies are pooled over the sites.

    A protected site answers one such request for each round and phase. The opening is round 0.
    """

    phases: tuple[str, ...]

    def phase_of(self, request: Any) -> str:
        [phase] = self.phases
        return phase

    @abstractmethod
    def sums_at(self, site: Any, phase: str, reply: Any) -> Sums:
        """Return the numbers of this site's own reply."""

    def require_hidden(
        self, site: Any, *, round: int, phase: str, sites: Sequence[str], complete: bool
    ) -> None:
        """Raise NotAgreed if a secure sum over these `sites` would still give this one away.

        The sum is `complete` if none of this site's blocks sits out for having too few holders.
        """


class Collecting(Answerable):
    """The second exchange of a secure sum, which fetches another query's answer."""

    @abstractmethod
    def collected(self, request: Any) -> Summed: ...


def round_of(request: Any) -> int:
    """Return a request's round. An opening has none, and counts as round 0."""
    return int(getattr(request, "round", 0))
