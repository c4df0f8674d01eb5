"""The two replies of a secure sum: a site's card, and then its masked answer."""

from collections.abc import Mapping
from typing import ClassVar

import torch

from fedpareto.core.errors import NotAgreed
from fedpareto.core.protocol.limits import require
from fedpareto.core.protocol.messages import Collect, CollectOpening, Masked, Ready, Request
from fedpareto.federation.participant import Participant
from fedpareto.federation.terms import Terms
from fedpareto.privacy.answers import Collecting, Disclosure, Summed
from fedpareto.privacy.secure_sum.blocks import is_label

from .base import Query, Sender, Verdicts


class CollectQuery(Query[Collect | CollectOpening], Collecting):
    """Fetches the answer to a query in `by_phase`. The masks hold its cards to the job."""

    request: ClassVar[type[Request]] = Collect
    servers_choices = ("cards", "by_rows")
    serves_scoring = True
    discloses = Disclosure(
        Masked, "masked", "this site's part of a sum, which says nothing by itself"
    )

    def __init__(self, by_phase: Mapping[str, Summed]) -> None:
        self._by_phase = by_phase

    def collected(self, request: Collect | CollectOpening) -> Summed:
        return self._by_phase[request.phase]

    def verdicts(self, request: Collect | CollectOpening, terms: Terms) -> Verdicts:
        verdicts = {"phase": request.phase in self._by_phase}
        if isinstance(request, Collect):
            is_statistic = request.phase in terms.job.work.statistics
            verdicts["round"] = (
                request.round == 0 if is_statistic else terms.has_round(request.round)
            )
        return verdicts

    def answer(self, request: Collect | CollectOpening, site: Participant) -> Masked:
        raise NotAgreed("A run without a secure sum has nothing to collect.")

    def check(self, request: Collect | CollectOpening, reply: Masked, sender: Sender) -> None:
        require(reply.words.dtype == torch.int64 and reply.words.dim() == 1, "masked numbers")


class CollectOpeningQuery(CollectQuery):
    request = CollectOpening


def check_ready(reply: Ready, sender: Sender) -> None:
    if reply.card:
        sender.require_name(reply.card.name)
        require(all(map(is_label, reply.card.blocks)), "labels")
