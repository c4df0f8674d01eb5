"""The step sizes of a round."""

import math
from typing import Literal, NamedTuple

Schedule = Literal["constant", "inverse-sqrt", "cosine", "corollary"]


class Rates(NamedTuple):
    """η_L and η."""

    local: float
    server: float


def decay(schedule: Schedule, round: int, rounds: int, *, steps: int, exact: bool) -> Rates:
    """Return the factors of both rates. Rounds count from 1; `exact` means full gradients."""
    rounds = max(rounds, 1)
    if schedule == "corollary":
        # Corollaries 1 and 2 of Yang et al. (2023), with η divided by K since Δ sums K gradients.
        local, server = (rounds**-0.5, 1.0) if exact else (rounds**-0.25, rounds**-0.5)
        return Rates(local, server / steps)
    if schedule == "cosine":
        factor = (1 + math.cos(math.pi * (round - 1) / rounds)) / 2
    else:
        factor = round**-0.5 if schedule == "inverse-sqrt" else 1.0
    return Rates(factor, factor)
