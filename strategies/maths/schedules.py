"""The step sizes of a round."""

import math
from typing import NamedTuple

from fedpareto.core.settings import Experiment
from fedpareto.core.settings.sections import MULTI_GRADIENT


class Rates(NamedTuple):
    """η_L and η."""

    local: float
    server: float


def rates(experiment: Experiment, round: int) -> Rates:
    """Rounds count from 1. Where clients return differences, those already carry the decay."""
    name, schedule, total = (
        experiment.strategy.name,
        experiment.strategy.schedule,
        experiment.rounds,
    )
    local = server = 1.0
    schedule = "constant" if name == "mgda" else schedule
    if schedule == "inverse-sqrt":
        local = server = round**-0.5
    elif schedule == "cosine":
        local = server = (1 + math.cos(math.pi * (round - 1) / total)) / 2
    elif schedule == "corollary":
        # Corollaries 1 and 2 of Yang et al. (2023), with η divided by K since Δ sums K gradients.
        local, server = (total**-0.5, 1.0) if name == "fmgda" else (total**-0.25, total**-0.5)
        server /= experiment.local_steps
    if name not in MULTI_GRADIENT:
        server = 1.0
    return Rates(experiment.local.lr * local, experiment.server_lr * server)
