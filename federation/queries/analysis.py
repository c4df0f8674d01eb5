"""A round of an analysis: each label's score and information, and at first the cohort's sums."""

import math

from fedpareto.core.errors import NotAgreed
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import StatisticSum, SumAnalysis
from fedpareto.core.task import Task
from fedpareto.federation.participant import Participant
from fedpareto.federation.terms import Terms
from fedpareto.objectives.analysis.plan import AnalysisPlan
from fedpareto.privacy.answers import Disclosure
from fedpareto.privacy.protection import Protection
from fedpareto.training.additive.sums import Part

from .additive import RoundSum
from .base import MODEL_FIELDS, Verdicts

_HOLDS = "each label's score and information, and in round 1 the sums of the cohort table"


class AnalysisQuery(RoundSum):
    request = SumAnalysis
    phases = ("analysis",)
    servers_choices = (*MODEL_FIELDS, "coefficients")
    discloses = Disclosure(StatisticSum, "analysis", _HOLDS)
    discloses_noisy = Disclosure(StatisticSum, "noisy analysis", f"{_HOLDS}, with noise")

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return job.analysis is not None

    def verdicts(self, request: SumAnalysis, terms: Terms) -> Verdicts:
        return {"round": 1 <= request.round <= terms.job.rounds}

    def parts(self, request: SumAnalysis, site: Participant) -> list[Part]:
        client = site.client(request)
        plan = AnalysisPlan.of(site.job, client.join.task)
        if list(map(len, request.coefficients)) != [plan.width] * len(plan.schema.objectives):
            raise NotAgreed("The server's coefficients do not fit the run's terms.")
        return list(client.analysis_rows.parts(request.round, request.coefficients))

    def size(self, task: Task, job: ClientJob, round: int) -> int:
        return sum(map(math.prod, AnalysisPlan.of(job, task).shapes(round)))
