"""Secure sums: each site masks its numbers, and the masks cancel in the sum over all.

A sum takes two exchanges. First each site keeps its answer, and sends a signed card for it. Then
the server hands all the cards to each site, and collects the answers, masked for just those sites.
"""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedpareto.core.errors import NotAgreed, UserError, listing
from fedpareto.core.protocol import digests
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Collect, CollectOpening, Masked, Ready, Reply, Request
from fedpareto.privacy.answers import (
    Answerable,
    Collecting,
    Disclosure,
    Summed,
    UnderMasks,
    round_of,
)
from fedpareto.privacy.journal import NEW_RUN, Entry
from fedpareto.privacy.protection import Contribution, Poll, Protection, SiteContext

from .blocks import shares_of, text_of
from .masking import Masker
from .unmasking import SecureSum

READY = Disclosure(Ready, "ready", "a public key, and the rows that an answer covers")
MASKED_BYTES = 8


class _Exact(Protection):
    """What the masks wrap where there is no noise."""

    def covers(self, query: Answerable) -> bool:
        return isinstance(query, UnderMasks)

    def disclosure(self, query: UnderMasks) -> Disclosure:
        return query.discloses_masked

    def work_out(self, query: UnderMasks, request: Request, context: SiteContext) -> Reply:
        return query.answer_masked(request, context.site)


class Masks(Protection):
    """Masks whatever the `inner` protection would send for a summed query."""

    is_binding = True
    needs_signed_keys = True

    def __init__(self, job: ClientJob, inner: Protection | None) -> None:
        super().__init__(job)
        assert job.privacy is not None
        self._settings = job.privacy
        self._inner = inner or _Exact(job)
        self._masker: Masker | None = None
        self.hides_failures = self._inner.hides_failures
        self.gives_exact_figures = self._inner.gives_exact_figures
        if not self._settings.absent:
            # All go on from one round. Else the server could blank what all but one site keep.
            self.for_one_site = tuple(key for key in digests.FOR_ONE_SITE if key != "accepted")

    def covers(self, query: Answerable) -> bool:
        return isinstance(query, Collecting) or self._inner.covers(query)

    def disclosure(self, query: Any) -> Disclosure:
        if isinstance(query, Collecting):
            return query.discloses
        if isinstance(query, Summed):
            return READY
        return self._inner.disclosure(query)

    def may_evaluate(self, round: int) -> bool:
        return self._inner.may_evaluate(round)

    # The site's half.

    def open(self, context: SiteContext, token: str) -> None:
        self._inner.open(context, token)

    def work_out(self, query: Any, request: Request, context: SiteContext) -> Reply:
        if isinstance(request, Collect | CollectOpening):
            return self._mask(query.collected(request), request, context)
        return self._inner.work_out(query, request, context)

    def send(self, query: Summed, phase: str, entry: Entry, context: SiteContext) -> Ready:
        reply = self._inner.send(query, phase, entry, context)
        sums = query.sums_at(context.site, phase, reply)
        return Ready(card=self._masker_of(context).card(sums, entry.request, entry.answer))

    def _mask(
        self, query: Summed, request: Collect | CollectOpening, context: SiteContext
    ) -> Masked:
        round = round_of(request)
        phase = request.phase
        entry = context.journal.entry(round, phase)
        if entry is None:
            raise UserError(f"This site has no answer at hand for the {phase} of round {round}.")

        masker = self._masker_of(context)
        sums = query.sums_at(context.site, phase, entry.reply)
        own_card = masker.card(sums, entry.request, entry.answer)
        masker.require_sound(request.cards, own_card, entry.request)

        shares = shares_of(request.cards, self.job, request.by_rows)
        name = context.name
        sealed = replace(
            entry,
            context=_context_of_masks(request, entry.request),
            names=tuple(card.name for card in request.cards),
            shares={
                text: float(by_site[name]) for text, by_site in shares.items() if name in by_site
            },
        )
        _require_one_sum(entry, sealed)
        complete = all(text_of(label) in shares for label in sums)
        query.require_hidden(
            context.site, round=round, phase=phase, sites=sealed.names, complete=complete
        )

        self._inner.send(query, phase, entry, context)  # a ledger must agree to this exit too
        if not entry.context:
            context.journal.seal(phase, sealed)
        return masker.mask(sums, request.cards, shares, sealed.context)

    def _masker_of(self, context: SiteContext) -> Masker:
        if self._masker is None:
            safeguards = context.safeguards
            self._masker = Masker(
                name=context.name,
                run=context.run,
                job=self.job,
                secret=context.journal.secret,
                credentials=safeguards.credentials if safeguards else None,
                simulated=safeguards is None,
            )
        return self._masker

    # The server's half.

    def collect(self, poll: Poll, *, by_rows: bool) -> list[Contribution]:
        ready = poll.replies(Ready)
        cards = [reply.card for reply in ready.values()]
        total = SecureSum(cards, self.job, by_rows=by_rows)
        for site, masked in poll.masked(cards, by_rows=by_rows):
            total.add(site, masked)
        return [Contribution(list(ready), total.read(), total.left_out())]

    @property
    def most_absent(self) -> int:
        return self._settings.absent

    @property
    def shares_noise(self) -> bool:
        return self._inner.shares_noise

    def noise_at_one_site(self, release: str) -> float:
        return self._inner.noise_at_one_site(release)

    @property
    def step_noise(self) -> float:
        return self._inner.step_noise

    def bytes_of(self, numbers: int, itemsize: int) -> int:
        return numbers * MASKED_BYTES

    def check_beforehand(self) -> None:
        self._inner.check_beforehand()

    def problems(
        self, holdings: Mapping[str, Collection[str]], objectives: Sequence[str]
    ) -> Iterator[str]:
        idle = [site for site, held in holdings.items() if not held]
        if len(idle) > self._settings.absent:
            yield f"{listing(idle)} holds no objective, and so would be absent from every sum."
        if not self.gives_exact_figures:
            return
        least = self._settings.min_sites
        if self.job.work.returns in ("difference", "mixture"):
            least += self._settings.absent  # one vector has no block that could sit out
        for objective in objectives:
            holders = sum(objective in held for held in holdings.values())
            if holders < least and (holders or not self.job.only_scores):
                yield (
                    f"Only {holders} of the sites can hold {objective}, and its secure sum needs "
                    f"{least}. Leave it out, lower privacy.min_sites, or add privacy.epsilon."
                )

    def warnings(self) -> Iterator[str]:
        if self.gives_exact_figures and self._settings.absent:
            yield (
                "With privacy.absent above 0 and no epsilon, the difference of two rounds can give "
                "an absent site's update away."
            )


def _require_one_sum(entry: Entry, sealed: Entry) -> None:
    """An answer that has been masked before may only be masked in the very same way."""
    if not entry.names:
        return
    same_sites = (entry.names, entry.shares) == (sealed.names, sealed.shares)
    if not same_sites or entry.context not in ("", sealed.context):
        raise NotAgreed(
            f"This site has masked its answer of round {entry.round} for another set of sites, "
            f"and two sums would give the difference away. {NEW_RUN}"
        )


def _context_of_masks(request: Collect | CollectOpening, answered: str) -> str:
    """Hash all that the masks depend on: the request that was answered, and the one to collect it.

    A site may renew its certificate in mid-sum, so the proofs of the cards are left out.
    """
    unproven = {"certificate": "", "signature": ""}
    cards = [card.model_copy(update=unproven) for card in request.cards]
    collect = digests.of_request(request.model_copy(update={"cards": cards}), "settings", "work")
    return hashlib.sha256(f"{answered} {collect}".encode()).hexdigest()
