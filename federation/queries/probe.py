"""One trial of a line search: each objective's training loss at another model."""

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Losses, Probe
from fedpareto.core.protocol.work import MOST_PROBES
from fedpareto.federation.participant import Participant
from fedpareto.federation.terms import Terms
from fedpareto.privacy.answers import Disclosure
from fedpareto.privacy.protection import Protection

from .base import MODEL_FIELDS, Query, Quota, Sender, Verdicts
from .train import check_losses, spare_rounds


class ProbeQuery(Query[Probe]):
    request = Probe
    servers_choices = MODEL_FIELDS
    discloses = Disclosure(Losses, "losses", "each objective's training loss at a trial model")

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return job.work.line_search

    def verdicts(self, request: Probe, terms: Terms) -> Verdicts:
        return {"round": terms.has_round(request.round)}

    def quota(self, request: Probe, job: ClientJob) -> Quota:
        return Quota("Probe", due=True, each=MOST_PROBES, spare=MOST_PROBES * spare_rounds(job))

    def answer(self, request: Probe, site: Participant) -> Losses:
        return site.client(request).probe(request)

    def check(self, request: Probe, reply: Losses, sender: Sender) -> None:
        """A trial may overflow, so its losses need not be finite."""
        check_losses(reply.losses, sender.objectives)
