"""Federated (stochastic) multi-gradient descent: Yang, Liu, Liu, Dong and Momma, NeurIPS 2023.

The server's steps are `FMGDA.round`. The client's are in `client/training/descent.py`.
"""

from dataclasses import replace

from fedpareto.federation.cohorts.base import Cohort
from fedpareto.federation.state import ServerState

from .base import Metrics
from .weights_first import WeightsFirst


class FMGDA(WeightsFirst):
    """Each client sums K full gradients per objective; the server finds one step for all."""

    ignores = "local.batch_size local.round_rows"
    full_batch = True

    def round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        # Δ_s is the average, over the clients that hold objective s, of their K summed gradients.
        state, jacobian = self.jacobian(state, cohort)

        # λ minimises ‖Σ λ_s Δ_s‖² on the simplex, or follows another rule.
        weighting = self.weigh(state, jacobian)

        # d = Σ λ_s Δ_s
        direction = jacobian.combine(weighting.coefficients)

        # x ← x − η d
        eta = self.step_size(state, jacobian, weighting, direction)
        state = self.descend(state, direction, eta, cohort.setup)

        metrics = {"step_size": eta, **self.measure(jacobian, weighting, direction)}
        return replace(state, rule_state=weighting.state), metrics


class FSMGDA(FMGDA):
    """FMGDA on mini-batches."""

    ignores = ""
    full_batch = False
