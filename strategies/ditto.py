"""Ditto (Li, Hu, Beirami and Smith, ICML 2021), and its two halves.

From the global model w, a client makes two updates, both planned in `training/planning.py`:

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
        return self.work(round, "nothing")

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
    """Return Ditto's best lambda for point estimation, by its closed form (Li et al., 2021).

    Each client estimates its own mean from a few points. This lambda gives the honest clients'
    personal estimates both the least error and the least spread.

    Args:
        sigma: The standard deviation of a client's points around its mean.
        samples: How many points each client has.
        tau: The standard deviation of the honest clients' means.
        clients: How many clients there are, the corrupt ones included.
        corrupt: How many of them are corrupt.
        tau_corrupt: The standard deviation of the corrupt clients' means.

    Returns:
        A value for `personal.lambda`. With no corrupt client, it is sigma² / (samples · tau²).

    Example:
        >>> best_lambda(sigma=1.0, samples=4, tau=0.5, clients=10)
        1.0
    """
    excess = corrupt * (tau_corrupt**2 - tau**2) / (clients - 1) if corrupt else 0
    return sigma**2 / samples * clients / (clients * tau**2 + excess)
