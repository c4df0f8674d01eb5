"""Ditto (Li, Hu, Beirami and Smith, ICML 2021), and its two halves.

From the global model w, a client makes two updates, both in `client/training/descent.py`:

    global:    K steps on a copy of w. It returns the difference, which `FedAvg.round` averages.
    personal:  K steps v ← v − η_L (∇F(v) + lambda (v − w)) on its own model v, which stays.
"""

from collections.abc import Sequence
from functools import cached_property

from fedpareto.core.protocol.work import LocalWork
from fedpareto.core.settings.parts import Part
from fedpareto.core.settings.sections import Personal
from fedpareto.federation.cohorts.accumulators import RunningMean
from fedpareto.federation.cohorts.base import MODEL, Cohort
from fedpareto.federation.state import RunSetup, ServerState

from .base import Algorithm, Metrics


class FedAvg(Algorithm):
    """Federated averaging (McMahan et al., 2017)."""

    def round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        # δ is the average of the clients' differences.
        work = self.local_work(state.round, cohort.setup)
        [difference] = cohort.aggregate(work, self.accumulator([MODEL], state.round)).means

        # w ← w + η δ
        eta = self.rates(state.round).server
        return self.descend(state, difference.neg_(), eta, cohort.setup), {}


class Ditto(FedAvg):
    """FedAvg, while each client also trains a personal model, pulled toward the global one."""

    @cached_property
    def personal(self) -> Personal:
        return self.experiment.personal or Personal.model_validate({})


class Local(Algorithm):
    """Every client trains alone, and sends only its losses."""

    ignores = (
        "stop_below strategy.lr strategy.optimizer strategy.weight_decay strategy.aggregator "
        "personal.kind personal.lambda personal.candidates"
    )
    trains_global_model = False

    @property
    def personal(self) -> Personal:
        return Personal.model_validate({"lambda": 0.0})

    def local_work(self, round: int, setup: RunSetup | None) -> LocalWork:
        return self._work(round, "nothing")

    def round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        cohort.aggregate(
            self.local_work(state.round, cohort.setup), self.accumulator([], state.round)
        )
        return state, {}

    def accumulator(self, keys: Sequence[str], round: int) -> RunningMean:
        return RunningMean(keys)

    def members(self) -> dict[str, Part]:
        return {}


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
