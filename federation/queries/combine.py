"""The second exchange of a sketched round: one mix of the updates that the site has kept."""

from collections.abc import Sequence

from fedpareto.core.errors import NotAgreed
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.limits import check_vector
from fedpareto.core.protocol.messages import Combination, Combine
from fedpareto.core.sums import Sums, Weighted
from fedpareto.federation.participant import Participant
from fedpareto.federation.terms import Terms
from fedpareto.privacy.answers import Disclosure, UnderMasks
from fedpareto.privacy.protection import Protection
from fedpareto.privacy.secure_sum.blocks import text_of

from .base import Answered, Sender, SummedQuery, Verdicts


class CombineQuery(SummedQuery[Combine], UnderMasks):
    request = Combine
    phases = ("combine",)
    servers_choices = ("shared", "own", "task_specific")  # a mix tells no more than the updates
    discloses = Disclosure(Combination, "combination", "one mix of a round's gradients")

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return job.work.sketch > 0 and job.work.returns == "gradients"

    def verdicts(self, request: Combine, terms: Terms) -> Verdicts:
        return {"round": terms.has_round(request.round)}

    def answer(self, request: Combine, site: Participant) -> Combination:
        return site.client(request).combine(request)

    def answer_masked(self, request: Combine, site: Participant) -> Combination:
        """All sites get one coefficient for each objective. This one takes its share of each."""
        client = site.client(request)
        objectives = list(client.join.task.specs)
        sketched = site.journal.entry(request.round, "train")
        is_whole = len(request.shared) == len(request.own) == len(objectives)
        if sketched is None or sketched.shares is None or not is_whole:
            raise NotAgreed("A combination needs this round's summed sketches, and all objectives.")
        shared: list[float] = []
        own: list[float] = []
        for objective in client.splits.objectives:
            share = sketched.shares.get(text_of(("update", objective)), 0)
            shared.append(share * request.shared[objectives.index(objective)])
            own.append(share * request.own[objectives.index(objective)])
        return client.combine(request.model_copy(update={"shared": shared, "own": own}))

    def check(self, request: Combine, reply: Combination, sender: Sender) -> None:
        parameters = sender.setup.initial.parameters
        check_vector(reply.update, parameters.shape, parameters.dtype)

    def sums(self, reply: Combination, answered: Answered) -> Sums:
        return Sums({("update",): Weighted(reply.update.numpy())})

    def require_hidden(
        self, site: Participant, *, round: int, phase: str, sites: Sequence[str], complete: bool
    ) -> None:
        sketched = site.journal.entry(round, "train")
        if sketched is None or sketched.names != tuple(sites):
            raise NotAgreed("A combination must be summed over the same sites as its sketches.")
