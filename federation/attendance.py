"""Asking the sites of a private run, which must get the very same request when they come back."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from fedpareto.core.errors import Diverged, NoQuorum, listing
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Collect, Masked, Phase, Ready, Request
from fedpareto.federation.cohorts.base import Failure, short_of_quorum
from fedpareto.privacy.secure_sum.unmasking import SecureSum, UnreadableSum
from fedpareto.privacy.sums import Blocks

from .exchange import ReplyT
from .federation import OFFLINE, Federation
from .sum_journal import SumJournal

T = TypeVar("T")
MOST_CUTS = 5
"""How often a site's connection may break over one request."""
OUT_OF_RANGE = Failure("not finite", "its numbers are not finite, or too large for a secure sum")


@dataclass
class Attendance:
    """The sites that are asked in one round. Whoever gives no usable reply enters `failures`."""

    federation: Federation
    job: ClientJob
    journal: SumJournal
    round: int
    failures: dict[str, Failure]
    quorum: int

    def replies(
        self,
        phase: Phase,
        names: Iterable[str],
        request: Callable[[str], Request],
        kind: type[ReplyT],
    ) -> dict[str, ReplyT]:
        """Return the replies in name order, and fix their senders as this phase's sites."""
        fixed = self.journal.sites(self.round, phase)
        replies = dict(sorted(self._ask(fixed or names, request, kind), key=lambda pair: pair[0]))
        for name in [n for n, r in replies.items() if isinstance(r, Ready) and r.card is None]:
            self.failures[name] = OUT_OF_RANGE
            del replies[name]
        if fixed and (lost := set(fixed) - replies.keys()):
            self._lose(lost, phase, "did not answer again")
        if not fixed:
            self._require_quorum(len(replies))
            self.journal.fix(self.round, phase, list(replies))
        for name in replies:
            self.failures.pop(name, None)
        return replies

    def secure_sum(
        self,
        phase: Phase,
        names: Iterable[str],
        request: Callable[[str], Request],
        unpack: Callable[[Blocks], T],
        *,
        by_rows: bool,
    ) -> tuple[list[str], T]:
        """Have the sites say that they are ready, and then collect from exactly those."""
        ready = self.replies(phase, names, request, Ready)
        cards = [reply.card for reply in ready.values() if reply.card]
        collect = Collect(
            run=self.federation.run, round=self.round, phase=phase, cards=cards, by_rows=by_rows
        )
        total = SecureSum(cards, self.job, by_rows=by_rows)
        for name, masked in self._ask(ready, lambda _: collect, Masked):
            total.add(name, masked)
        if lost := ready.keys() - total.answered:
            self._lose(lost, phase, "did not send its part of the sum")
        return list(ready), total.read(unpack)

    def _ask(
        self, names: Iterable[str], request: Callable[[str], Request], kind: type[ReplyT]
    ) -> Iterator[tuple[str, ReplyT]]:
        """A site whose connection breaks has until the timeout to come back."""
        federation, due, cuts = self.federation, set(names), Counter[str]()
        deadline = time.monotonic() + federation.timeout
        while due:
            failures: dict[str, Failure] = {}
            at_hand = due.intersection(federation.gather(0)[0])
            exchange = federation.prepare({name: request(name) for name in at_hand})
            yield from federation.receive(exchange, kind, failures) if at_hand else ()
            cuts.update(name for name, failure in failures.items() if failure.kind == "error")
            failures |= dict.fromkeys(due - at_hand, OFFLINE)
            patient = time.monotonic() < deadline and not federation.is_out_of_patience
            due = {
                name
                for name, failure in failures.items()
                if patient and failure.kind in ("error", "offline") and cuts[name] < MOST_CUTS
            }
            self.failures |= {name: why for name, why in failures.items() if name not in due}
            if due:
                federation.pause()

    def _lose(self, lost: set[str], phase: Phase, what: str) -> NoReturn:
        """A sum is never asked for again with other sites. So wait for these, or give it up.

        It is given up if waiting cannot help, or if it is a step that the others can do without.
        """
        federation, text = self.federation, f"{self._explained(lost)} {what}"
        removed = lost & federation.never_asked().keys()
        if removed or not all(self.failures[name].is_absence for name in lost):
            federation.require_enough_left()
            raise UnreadableSum(text)
        others = len(self.journal.sites(self.round, phase) or ()) - len(lost)
        is_last = phase == "evaluate" and self.round == self.job.rounds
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
