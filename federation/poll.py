"""Putting a summed query to a round's sites. One that comes back gets the very same request."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from fedpareto.core.errors import Diverged, NoQuorum, listing
from fedpareto.core.protocol.messages import Card, Collect, Masked, Ready, Request
from fedpareto.core.sums import Sums
from fedpareto.privacy.protection import Contribution, Poll
from fedpareto.privacy.secure_sum.unmasking import UnreadableSum

from .cohorts.base import Failure, short_of_quorum
from .exchange import ReplyT
from .federation import OFFLINE, Federation
from .queries.base import Answered, SummedQuery
from .sum_journal import SumJournal

MOST_CUTS = 5
"""How often a site's connection may break over one request."""
OUT_OF_RANGE = Failure("not finite", "its numbers are not finite, or too large for a secure sum")


@dataclass
class RoundPoll(Poll):
    """The `sites` are asked, unless the `journal` has fixed others for this round and phase.

    Whoever gives no usable reply enters `failures`. With fewer replies than the `quorum`, the poll
    raises NoQuorum.
    """

    federation: Federation
    journal: SumJournal
    query: SummedQuery[Any]
    round: int
    phase: str
    sites: Sequence[str]
    request_for: Callable[[str], Request]
    failures: dict[str, Failure]
    quorum: int

    def collect(self, *, by_rows: bool) -> list[Contribution]:
        return self.federation.protection.collect(self, by_rows=by_rows)

    def replies(self, kind: type[ReplyT]) -> dict[str, ReplyT]:
        """Return the replies in name order, and fix their senders as this phase's sites."""
        fixed = self.journal.sites(self.round, self.phase)
        arrived = dict(self._ask(fixed or self.sites, self.request_for, kind))
        replies = {}
        for site in sorted(arrived):
            reply = arrived[site]
            if isinstance(reply, Ready) and reply.card is None:
                self.failures[site] = OUT_OF_RANGE
            else:
                replies[site] = reply
        if not fixed:
            self._require_quorum(len(replies))
            self.journal.fix(self.round, self.phase, list(replies))
        elif set(fixed) != replies.keys():
            self._lose(set(fixed) - replies.keys(), "did not answer again")
        for site in replies:
            self.failures.pop(site, None)
        return replies

    def sums_of(self, site: str, reply: Any) -> Sums:
        client = self.federation.setup.clients[site]
        return self.query.sums(reply, Answered(self.federation.job, self.phase, client))

    def masked(self, cards: list[Card], *, by_rows: bool) -> Iterator[tuple[str, Masked]]:
        request = Collect(
            run=self.federation.run,
            round=self.round,
            phase=self.phase,
            cards=cards,
            by_rows=by_rows,
        )
        due = {card.name for card in cards}
        for site, reply in self._ask(due, lambda _: request, Masked):
            due.remove(site)
            yield site, reply
        if due:
            self._lose(due, "did not send its part of the sum")

    def _ask(
        self, sites: Iterable[str], request_for: Callable[[str], Request], kind: type[ReplyT]
    ) -> Iterator[tuple[str, ReplyT]]:
        """A site whose connection breaks has until the timeout to come back."""
        federation = self.federation
        deadline = time.monotonic() + federation.timeout
        cuts: Counter[str] = Counter()
        due = set(sites)
        while due:
            present, _ = federation.gather(0)
            at_hand = due.intersection(present)
            failures = dict.fromkeys(due - at_hand, OFFLINE)
            if at_hand:
                exchange = federation.prepare({site: request_for(site) for site in at_hand})
                yield from federation.receive(exchange, kind, failures)
            cuts.update(site for site, failure in failures.items() if failure.kind == "error")
            patient = time.monotonic() < deadline and not federation.is_out_of_patience
            due = set()
            for site, failure in failures.items():
                if patient and failure.kind in ("error", "offline") and cuts[site] < MOST_CUTS:
                    due.add(site)
                else:
                    self.failures[site] = failure
            if due:
                federation.pause()

    def _lose(self, lost: set[str], what: str) -> NoReturn:
        """A sum is never asked for again with other sites. So wait for these, or give it up.

        It is given up if waiting cannot help, or if it is a step that the others can do without.
        """
        federation = self.federation
        text = f"{self._explained(lost)} {what}"
        removed = lost & federation.never_asked().keys()
        if removed or not all(self.failures[site].is_absence for site in lost):
            federation.require_enough_left()
            raise UnreadableSum(text)
        others = len(self.journal.sites(self.round, self.phase) or ()) - len(lost)
        is_last = self.phase in ("evaluate", "front") and self.round == federation.job.rounds
        if others >= self.quorum and not (is_last or federation.needs_everyone):
            raise UnreadableSum(text)
        raise NoQuorum(f"{text}.")

    def _require_quorum(self, answered: int) -> None:
        lacking = self.federation.lacks_someone(self.failures)
        if answered >= self.quorum and not lacking:
            return
        broken = [name for name, failure in self.failures.items() if failure.kind == "not finite"]
        if broken and answered < self.quorum <= answered + len(broken):
            raise Diverged(f"the numbers of {listing(broken)} are not finite, or too large")
        needed = "all" if lacking else self.quorum
        absent = self._explained(self.failures)
        text = f"{answered} of the clients answered, and {needed} are needed. Absent: {absent}."
        raise short_of_quorum(text, self.failures)

    def _explained(self, names: Iterable[str]) -> str:
        return listing(f"{name} ({self.failures[name].reason})" for name in sorted(names))
