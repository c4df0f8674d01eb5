"""What a run's protection means for its rows. Only this file of `data/` asks which one is on."""

from dataclasses import dataclass
from typing import Self

from fedpareto.core.settings.sections import Shared


@dataclass(frozen=True)
class DataPolicy:
    """How a site treats its rows in one run.

    Args:
        isolates_rows: No row may change how another is read or labelled, stand on both sides of
            the split, or make the site fail where the server can see it.
        tells_exact_figures: The server learns exact counts and scores, if only summed over sites.
            Without them, a number's gaps and a label's shares are unknown, and no result can be
            told from chance.
    """

    isolates_rows: bool
    tells_exact_figures: bool

    @classmethod
    def of(cls, job: Shared) -> Self:
        return cls(isolates_rows=job.noisy, tells_exact_figures=not job.noisy)
