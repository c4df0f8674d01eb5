"""How the additive model, or an analysis, divides its privacy budget among its releases."""

from typing import NamedTuple

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.work import gradient_rounds, rough_rounds
from fedpareto.data.histograms import PHASES, counted_columns
from fedpareto.objectives.kinds import label_kind_named

LEAST_FOR_HISTOGRAMS, MOST_FOR_HISTOGRAMS = 0.05, 0.4
NOISE_ON_A_COUNT = 1 / 50
"""Within those limits, the histograms get what makes a count's noise this share of all rows."""
FOR_SIZES = 0.016
FOR_CALIBRATION = 0.064
FOR_COHORT = 0.125
FOR_ROUGH, FOR_INFORMATION = 0.16, 0.3
"""Of an analysis's fits: the share of their first rounds, and in each round the information's."""


class Share(NamedTuple):
    """So many releases, which together take this share of the μ² that ε allows."""

    releases: int
    of_budget: float


def shares_of_additive(
    job: ClientJob, *, noise: float, rows: int, budget: float
) -> dict[str, Share]:
    """Divide a `budget` of at most 1. Only what the job declares goes into this.

    Args:
        noise: The deviation of all sites' noise on one count, if that had the whole of ε.
        rows: The sites' declared training rows.
    """
    wanted = len(PHASES) * len(counted_columns(job)) * (noise / (NOISE_ON_A_COUNT * rows)) ** 2
    histograms = min(max(wanted, LEAST_FOR_HISTOGRAMS), MOST_FOR_HISTOGRAMS)
    shares = {"histograms": Share(len(PHASES), histograms)}
    if job.analysis is not None:
        shares |= _shares_of_analysis(job.rounds, 1 - histograms)
        return {name: Share(count, share * budget) for name, (count, share) in shares.items()}
    rounds = gradient_rounds(job.rounds)
    kinds = (table.kind for table in job.objectives.values() if table.kind)
    if any(label_kind_named(kind).is_squared_error for kind in kinds):
        shares["residual sizes"] = Share(rounds, FOR_SIZES)
    if rounds < job.rounds:
        shares["calibration"] = Share(job.rounds - rounds, FOR_CALIBRATION)
    shares["gradients"] = Share(rounds, 1 - sum(share for _, share in shares.values()))
    return {name: Share(count, share * budget) for name, (count, share) in shares.items()}


def _shares_of_analysis(rounds: int, budget: float) -> dict[str, Share]:
    for_fits = budget * (1 - FOR_COHORT)
    rough = rough_rounds(rounds)
    stages = {"rough": (rough, FOR_ROUGH), "late": (rounds - rough, 1 - FOR_ROUGH)}
    shares = {"cohort table": Share(1, budget * FOR_COHORT)}
    for stage, (count, share) in stages.items():
        shares[f"{stage} scores"] = Share(count, for_fits * share * (1 - FOR_INFORMATION))
        shares[f"{stage} information"] = Share(count, for_fits * share * FOR_INFORMATION)
    return shares
