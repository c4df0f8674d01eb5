"""The second opening exchange of some models: how are the values spread, at the agreed scaling?"""

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.limits import require
from fedpareto.core.protocol.messages import Count, Counts
from fedpareto.core.sums import Sums, Weighted
from fedpareto.data.tables.ramps import BINS
from fedpareto.federation.participant import Participant
from fedpareto.federation.terms import Terms
from fedpareto.privacy.answers import Disclosure, UnderMasks
from fedpareto.privacy.protection import Protection

from .base import Answered, Sender, SummedQuery, Verdicts


class CountQuery(SummedQuery[Count], UnderMasks):
    request = Count
    phases = ("counts",)
    discloses = Disclosure(
        Counts, "counts", "a coarse histogram of each number, and each label's rows by class"
    )

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return job.model.is_tabular or job.model.is_additive

    def verdicts(self, request: Count, terms: Terms) -> Verdicts:
        terms.require_schema(request.agreed, thresholds=False)
        return {"agreed": True}

    def answer(self, request: Count, site: Participant) -> Counts:
        return site.source(request).count(site.name, request.agreed)

    answer_masked = answer

    def check(self, request: Count, reply: Counts, sender: Sender) -> None:
        require(all(len(counts) == BINS for counts in reply.histograms.values()), "histograms")
        specs = request.agreed.specs
        for objective, counts in reply.classes.items():
            require(
                objective in specs and 0 < len(counts) == len(specs[objective].classes), "classes"
            )

    def sums(self, reply: Counts, answered: Answered) -> Sums:
        sums = Sums()
        for column in answered.job.data.features:
            sums["gaps", column] = Weighted([column in reply.gaps])
        for column, counts in reply.histograms.items():
            sums["histogram", column] = Weighted(counts)
        for objective, counts in reply.classes.items():
            sums["classes", objective] = Weighted(counts)
        return sums

    def read(self, pooled: Sums) -> Counts:
        def counts(kind: str) -> dict[str, list[int]]:
            return {name: own.counts for name, own in pooled.of_kind(kind).items()}

        gaps = [column for column, [sites] in counts("gaps").items() if sites]
        return Counts(histograms=counts("histogram"), gaps=gaps, classes=counts("classes"))
