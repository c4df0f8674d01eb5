"""At the end of a run: where to divide each column of `subgroups`, and each group's scores.

No protection covers these. A protected site has its subgroups in its own report.
"""

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.limits import require
from fedpareto.core.protocol.messages import (
    DescribeSubgroups,
    EvaluateSubgroups,
    Spreads,
    SubgroupScores,
)
from fedpareto.core.schema import is_shareable
from fedpareto.federation.participant import Participant
from fedpareto.federation.terms import Terms
from fedpareto.objectives.score_checks import check_score
from fedpareto.privacy.answers import Disclosure
from fedpareto.privacy.protection import Protection
from fedpareto.training.evaluation.subgroups import spreads_of, subgroup_scores

from .base import MODEL_FIELDS, Query, Quota, Sender, Verdicts, fold_verdicts
from .residuals import RESIDUALS


class SpreadsQuery(Query[DescribeSubgroups]):
    request = DescribeSubgroups
    serves_scoring = True
    discloses = Disclosure(Spreads, "spreads", "some quantiles of each subgroup column of numbers")

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return bool(job.subgroups)

    def answer(self, request: DescribeSubgroups, site: Participant) -> Spreads:
        return spreads_of(site.client(request))

    def check(self, request: DescribeSubgroups, reply: Spreads, sender: Sender) -> None:
        require(all(rows and medians for rows, medians in reply.columns.values()), "quantiles")


class SubgroupsQuery(Query[EvaluateSubgroups]):
    request = EvaluateSubgroups
    serves_scoring = True
    servers_choices = (*MODEL_FIELDS, "thresholds")
    discloses = Disclosure(
        SubgroupScores, "subgroups", "an evaluation of each subgroup's test rows"
    )

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return bool(job.subgroups)

    def verdicts(self, request: EvaluateSubgroups, terms: Terms) -> Verdicts:
        rise = all(cuts == sorted(set(cuts)) for cuts in request.cuts.values())
        return fold_verdicts(request, terms) | {
            "round": terms.has_round(request.round),
            "closing": request.closing is None or RESIDUALS.is_asked(terms.protection),
            "cuts": rise and request.cuts.keys() <= set(terms.job.subgroups),
        }

    def quota(self, request: EvaluateSubgroups, job: ClientJob) -> Quota:
        return Quota("the scores of the subgroups", due=request.round == job.rounds)

    def answer(self, request: EvaluateSubgroups, site: Participant) -> SubgroupScores:
        least = site.job.data.min_count
        client = site.client(request)
        return SubgroupScores(scores=subgroup_scores(client, request, request.cuts, least=least))

    def check(self, request: EvaluateSubgroups, reply: SubgroupScores, sender: Sender) -> None:
        for by_objective in reply.scores.values():
            for objective, by_group in by_objective.items():
                for group, score in by_group.items():
                    require(is_shareable(group), "groups")
                    check_score(score, sender.held(objective))


SUBGROUPS = SubgroupsQuery()
