"""What a protection is: a site's half, a server's half, and what follows for a run.

The base class protects nothing. `dp/protection.py` adds noise, and `secure_sum/protection.py`
wraps either in masks. `choice.py` picks a job's.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fedpareto.core.protocol import digests
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Card, Masked, Reply, Request
from fedpareto.core.sums import Label, Sums

from .answers import Answerable, Collecting, Disclosure, Summed
from .journal import Entry, Journal

if TYPE_CHECKING:
    from .safeguards import Safeguards


@dataclass(frozen=True)
class SiteContext:
    """One site in one run. Its queries get `site`. A simulated one has no `safeguards`."""

    name: str
    run: str
    journal: Journal
    safeguards: Safeguards | None
    site: Any


@dataclass(frozen=True)
class Contribution:
    """What the server gets from one site, or from several `sites` that it cannot tell apart.

    `left_out` counts the holders of each label that had too few to hide them.
    """

    sites: list[str]
    sums: Sums
    left_out: Mapping[Label, int] = field(default_factory=dict)


def pooled(contributions: Sequence[Contribution]) -> Sums:
    return sum((contribution.sums for contribution in contributions), Sums())


class Poll(ABC):
    """One summed query, as the server puts it to some sites."""

    query: Summed

    @abstractmethod
    def replies(self, kind: type[Reply]) -> Mapping[str, Any]:
        """Ask the sites, and return their checked replies in name order."""

    @abstractmethod
    def sums_of(self, site: str, reply: Any) -> Sums: ...

    @abstractmethod
    def masked(self, cards: list[Card], *, by_rows: bool) -> Iterator[tuple[str, Masked]]:
        """Have the sites on these cards send their answers, masked for each other."""


class Protection:
    """No protection: a site sends its exact answer, and the server sees each one.

    Attributes:
        is_binding: A site holds the server to the job and to its own earlier choices, answers
            each round once, and keeps its own results.
        hides_failures: The server is not told that work on the rows has failed.
        gives_exact_figures: Sums over the rows reach the server without noise.
        needs_signed_keys: Real sites must have credentials.
        for_one_site: The fields of a round's request that may differ between sites.
    """

    is_binding = False
    hides_failures = False
    gives_exact_figures = True
    needs_signed_keys = False
    for_one_site: tuple[str, ...] = digests.FOR_ONE_SITE

    def __init__(self, job: ClientJob) -> None:
        self.job = job

    # What may be asked.

    def covers(self, query: Answerable) -> bool:
        """Whether a site answers this query at all."""
        return not isinstance(query, Collecting)

    def disclosure(self, query: Any) -> Disclosure:
        """Say what leaves a site in answer to a query that is covered."""
        disclosure: Disclosure = query.discloses
        return disclosure

    def may_evaluate(self, round: int) -> bool:
        return True

    # The site's half.

    def open(self, context: SiteContext, token: str) -> None:
        """Raise unless the site can take the job under a journal's token. No row is read yet."""

    def work_out(self, query: Any, request: Request, context: SiteContext) -> Reply:
        """Return the answer to a query that is covered."""
        reply: Reply = query.answer(request, context.site)
        return reply

    def send(self, query: Summed, phase: str, entry: Entry, context: SiteContext) -> Reply:
        """Return what leaves for an answer that the journal holds."""
        return entry.reply

    # The server's half.

    def collect(self, poll: Poll, *, by_rows: bool) -> list[Contribution]:
        """Gather the sites' numbers. Sites that come as one count alike, or `by_rows`."""
        replies = poll.replies(self.disclosure(poll.query).reply)
        return [Contribution([site], poll.sums_of(site, reply)) for site, reply in replies.items()]

    @property
    def most_absent(self) -> int | None:
        """How many of the job's sites a round may lack, if the protection fixes who they are."""
        return None

    @property
    def shares_noise(self) -> bool:
        """Whether sites send plain sums, each with a part of the noise, and take no step."""
        return False

    def noise_at_one_site(self, release: str) -> float:
        """Return the deviation that a site adds to a release, in units of its sensitivity."""
        return 0.0

    @property
    def step_noise(self) -> float:
        """The noise's deviation on a step's gradient, times the rows of the site."""
        return 0.0

    def bytes_of(self, numbers: int, itemsize: int) -> int:
        """Return the size in which so many numbers leave a site."""
        return numbers * itemsize

    def check_beforehand(self) -> None:
        """Raise if the job cannot be protected, before any site is asked."""

    def problems(
        self, holdings: Mapping[str, Collection[str]], objectives: Sequence[str]
    ) -> Iterator[str]:
        """Yield why the sites that have joined, with these objectives, cannot be protected."""
        yield from ()

    def warnings(self) -> Iterator[str]:
        yield from ()
