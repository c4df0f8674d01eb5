"""Federated (stochastic) multi-gradient descent: Yang, Liu, Liu, Dong and Momma, NeurIPS 2023.

The server's steps are `FMGDA.round`. The client's are in `training/engine/descent.py`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from fedpareto.core.protocol.work import LocalWork, WorkPlan
from fedpareto.core.settings.values import Count
from fedpareto.federation.cohorts.base import Cohort
from fedpareto.federation.state import RunSetup, ServerState
from fedpareto.privacy.dp.weighing import NOISY_SKETCH

from .base import Metrics
from .multigradient import MultiGradient
from .weights_first import WeightsFirst


class FMGDA(MultiGradient):
    """Each client sums K full gradients per objective; the server finds one step for all."""

    ignores = "local.batch_size local.round_rows"
    full_batch = True
    with_epsilon: ClassVar = {"weights_first": True, "sketch": NOISY_SKETCH}

    weights_first: bool = False
    weigh_every: Count = 5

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

    @cached_property
    def variant(self) -> WeightsFirst | None:
        """What plays the rounds in place of `round`, if the settings choose it."""
        return WeightsFirst(self, self.weigh_every) if self.weights_first else None

    def play(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        return (self.variant or self).round(state, cohort)

    def local_work(self, round: int, setup: RunSetup | None) -> LocalWork:
        if self.variant:
            return self.variant.local_work(round, setup)
        return super().local_work(round, setup)

    def plan(self) -> WorkPlan:
        plan = super().plan()
        return self.variant.with_weighings(plan) if self.variant else plan

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        yield from super().conflicts(objectives)
        if self.variant:
            yield from self.variant.conflicts()


class FSMGDA(FMGDA):
    """FMGDA on mini-batches."""

    ignores = ""
    full_batch = False
