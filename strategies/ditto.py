"""Ditto (Li, Hu, Beirami and Smith, ICML 2021), and its two halves.

The server's side is FedAvg. The personal step is in `client/training/descent.py`.
"""

import statistics
from typing import Any, ClassVar

from .aggregators import Averager
from .maths.schedules import rates
from .runtime.adapter import RoundStrategy
from .state import ServerState, Step
from .tally import Tally


class FedAvg(RoundStrategy):
    """w ← w + η · the average of the clients' differences."""

    name: ClassVar[str] = "fedavg"

    def step(self, progress: ServerState, replies: Tally) -> Step:
        experiment = self.experiment
        averager = Averager(
            ["the model"], experiment.strategy.aggregator, experiment.assumed_corrupt
        )
        for name, reply in replies:
            loss = statistics.fmean(reply.losses.values())
            averager.add(["the model"], reply.updates, [replies.weight(name)], [loss])
        _, [difference] = averager.result()
        eta = rates(experiment, progress.round + 1).server
        return Step(difference.mul_(eta).add_(progress.parameters))

    def wishes(self) -> dict[str, Any]:
        exact = self.experiment.strategy.aggregator == "k-loss"
        return {"returns": "difference", "exact_losses": exact}


class Ditto(FedAvg):
    """FedAvg, while each client also trains a personal model, pulled toward the global one."""

    name = "ditto"


class Local(RoundStrategy):
    """Every client trains alone, and sends only its losses."""

    name = "local"

    def step(self, progress: ServerState, replies: Tally) -> Step:
        for _ in replies:
            pass
        return Step(progress.parameters)

    def wishes(self) -> dict[str, Any]:
        return {"returns": "nothing"}


def best_lambda(
    *,
    sigma: float,
    samples: int,
    tau: float,
    clients: int,
    corrupt: int = 0,
    tau_corrupt: float = 0,
) -> float:
    """Return the lambda with the least error and spread in point estimation, by its closed form."""
    excess = corrupt * (tau_corrupt**2 - tau**2) / (clients - 1) if corrupt else 0
    return sigma**2 / samples * clients / (clients * tau**2 + excess)
