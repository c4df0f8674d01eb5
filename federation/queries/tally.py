"""The columns' moments, for a run whose sites do not send them one by one."""

from fractions import Fraction

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Description, Tally
from fedpareto.core.schema import Moments
from fedpareto.core.sums import Sums, Weighted
from fedpareto.federation.participant import Participant
from fedpareto.privacy.answers import Disclosure, UnderMasks
from fedpareto.privacy.protection import Protection

from .base import Answered, Sender, SummedQuery


class TallyQuery(SummedQuery[Tally], UnderMasks):
    request = Tally
    phases = ("columns",)
    discloses = Disclosure(Description, "description", "each column's mean and spread")

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return job.data.is_table and protection.is_binding

    def answer(self, request: Tally, site: Participant) -> Description:
        return site.source(request).describe(site.name)

    answer_masked = answer

    def check(self, request: Tally, reply: Description, sender: Sender) -> None:
        sender.require_name(reply.name)

    def sums(self, reply: Description, answered: Answered) -> Sums:
        """The count, the sum and the sum of squares add. As fractions they lose no digit."""
        sums = Sums()
        for column, summary in reply.columns.items():
            if summary.moments:
                mean = Fraction(summary.moments.mean)
                total = mean * summary.moments.count
                squares = Fraction(summary.moments.squares) + total * mean
                sums["moments", column] = Weighted([summary.moments.count, total, squares])
        return sums

    def read(self, pooled: Sums) -> dict[str, Moments]:
        moments = {}
        for column, (means, sites) in pooled.of_kind("moments").items():
            count, total, squares = (value * sites for value in means)
            mean = total / count
            deviations = max(squares - total * mean, 0)
            moments[column] = Moments(
                count=round(count), mean=float(mean), squares=float(deviations)
            )
        return moments
