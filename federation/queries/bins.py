"""A private opening's three histograms, from which the additive model gets each column's scale."""

import math

import torch

from fedpareto.core.errors import NotAgreed
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.limits import check_vector
from fedpareto.core.protocol.messages import CountBins, StatisticSum
from fedpareto.core.sums import Sums, Weighted
from fedpareto.data.histograms import (
    BINS,
    PHASES,
    Counted,
    cells_by_column,
    counted_columns,
    edges_by_column,
)
from fedpareto.federation.participant import Participant
from fedpareto.federation.terms import Terms
from fedpareto.objectives.arrays import Floats
from fedpareto.privacy.answers import Disclosure, UnderNoise
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.privacy.protection import Protection

from .base import Answered, Sender, SummedQuery, Verdicts


class BinsQuery(SummedQuery[CountBins], UnderNoise):
    """A person adds one count to each column, and so moves the whole by at most √columns."""

    request = CountBins
    phases = PHASES
    discloses_noisy = Disclosure(
        StatisticSum, "noisy histograms", "counts of each column's values by size, with noise"
    )
    discloses = discloses_noisy

    def phase_of(self, request: CountBins) -> str:
        return request.phase

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return job.model.is_additive and not protection.gives_exact_figures

    def verdicts(self, request: CountBins, terms: Terms) -> Verdicts:
        numbers = 0 if request.phase == PHASES[0] else len(edges_by_column(terms.job, []))
        are_bins = all(len(own) < BINS and own == sorted(own) for own in request.edges)
        return {
            "phase": request.phase in PHASES,
            "edges": are_bins and len(request.edges) == numbers,
        }

    def answer(self, request: CountBins, site: Participant) -> StatisticSum:
        raise NotAgreed("These counts leave a site only with noise.")

    def answer_noisy(
        self, request: CountBins, site: Participant, noise: SecretNoise
    ) -> StatisticSum:
        counts = torch.from_numpy(site.source(request).binned(site.name, request.edges))
        return StatisticSum(values=noise.release(counts, _deviation(site.terms.protection)))

    def check(self, request: CountBins, reply: StatisticSum, sender: Sender) -> None:
        job = ClientJob.decode(request.settings, request.work)
        cells = sum(cells_by_column(job, request.edges).values())
        check_vector(reply.values, (cells,), torch.float64)

    def sums(self, reply: StatisticSum, answered: Answered) -> Sums:
        return Sums({("bins",): Weighted(reply.values.numpy())})

    def read(
        self, pooled: Sums, protection: Protection, edges: list[list[float]]
    ) -> tuple[dict[Counted, Floats], float]:
        """Return each column's cells, and the deviation of the noise in each cell."""
        sizes = cells_by_column(protection.job, edges)
        summed = pooled["bins",]
        parts = torch.from_numpy(summed.total.reshape(sum(sizes.values()))).split(
            list(sizes.values())
        )
        cells = {column: part.numpy() for column, part in zip(sizes, parts, strict=True)}
        return cells, _deviation(protection) * math.sqrt(summed.weight)


def _deviation(protection: Protection) -> float:
    sensitivity = math.sqrt(len(counted_columns(protection.job)))
    return sensitivity * protection.noise_at_one_site("histograms")
