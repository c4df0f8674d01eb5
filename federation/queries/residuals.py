"""At the end of a run: how far is the model off at each site, on the whole?"""

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.limits import require
from fedpareto.core.protocol.messages import Residuals, SumResiduals
from fedpareto.federation.participant import Participant
from fedpareto.federation.terms import Terms
from fedpareto.objectives.kinds import has_labels
from fedpareto.privacy.answers import Disclosure
from fedpareto.privacy.protection import Protection
from fedpareto.training.evaluation.withholding import safe_residuals

from .base import MODEL_FIELDS, SPARE_EVALUATIONS, Query, Quota, Sender, Verdicts


class ResidualsQuery(Query[SumResiduals]):
    """No protection covers this. A protected site keeps its offsets and baselines to itself."""

    request = SumResiduals
    servers_choices = MODEL_FIELDS
    serves_scoring = True
    discloses = Disclosure(
        Residuals, "residuals", "each label's mean, and how far the model is off on the whole"
    )

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return job.fits_at_close or bool(job.site_baselines) or job.recalibrates

    def verdicts(self, request: SumResiduals, terms: Terms) -> Verdicts:
        return {"round": terms.has_round(request.round)}

    def quota(self, request: SumResiduals, job: ClientJob) -> Quota:
        each = 1 + job.recalibrates  # before that, and after it
        is_last = request.round == job.rounds
        return Quota("closing SumResiduals", due=is_last, each=each, spare=each * SPARE_EVALUATIONS)

    def answer(self, request: SumResiduals, site: Participant) -> Residuals:
        client = site.client(request)
        return safe_residuals(client.closing_evaluator.residuals(request), client)

    def check(self, request: SumResiduals, reply: Residuals, sender: Sender) -> None:
        for objective, sums in reply.sums.items():
            spec = sender.held(objective)
            require(has_labels(spec), "objectives")
            lengths = {len(sums.means), len(sums.statistics), len(sums.curvatures)}
            require(lengths == {spec.outputs}, "sums")


RESIDUALS = ResidualsQuery()
