"""Federated (stochastic) multi-gradient descent: Yang, Liu, Liu, Dong and Momma, NeurIPS 2023.

The server's steps are `FMGDA.round`. The client's are in `training/engine/descent.py`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, ClassVar

from pydantic import Field

from fedpareto.core.protocol.work import MOST_FRONT_POINTS, LocalWork, WorkPlan
from fedpareto.core.settings.values import Count
from fedpareto.federation.algorithm import Front
from fedpareto.federation.cohorts.base import Cohort
from fedpareto.federation.cohorts.per_client import PerClientCohort, per_client
from fedpareto.federation.state import RunSetup, ServerState
from fedpareto.privacy.dp.weighing import NOISY_SKETCH
from fedpareto.strategies.maths.preferences import bernstein, spread_preferences

from .base import Metrics
from .front import WholeFront, control_points
from .multigradient import MultiGradient
from .weights_first import WeightsFirst


class FMGDA(MultiGradient):
    """Each client sums K full gradients per objective; the server finds one step for all."""

    ignores = "local.batch_size local.round_rows"
    full_batch = True
    with_epsilon: ClassVar = {"weights_first": True, "sketch": NOISY_SKETCH}

    weights_first: bool = False
    weigh_every: Count = 5
    front_points: Annotated[int, Field(ge=0, le=MOST_FRONT_POINTS)] = 0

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

    @cached_property
    def whole_front(self) -> WholeFront | None:
        """What turns the rounds into those of a whole front, if the settings choose it."""
        return WholeFront(self, (self.variant or self).round) if self.front_points else None

    def play(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        cohort = self.view_of(cohort)
        state, metrics = (self.whole_front or self.variant or self).round(state, cohort)
        if isinstance(cohort, PerClientCohort):
            metrics = cohort.with_losses(metrics)
        return state, metrics

    def front(self, state: ServerState, setup: RunSetup) -> Front | None:
        if not self.front_points:
            return None
        names = (per_client(setup) if self.experiment.data.is_per_client else setup).objectives
        preferences = spread_preferences(len(names), self.front_points)
        return Front(
            controls=control_points(state, len(names)).contiguous(),
            preferences=[dict(zip(names, row, strict=True)) for row in preferences.tolist()],
            mixes=[bernstein(row).tolist() for row in preferences],
        )

    def paced_by(self) -> str | None:
        return super().paced_by() or ("strategy.front_points" if self.front_points else None)

    def local_work(self, round: int, setup: RunSetup | None) -> LocalWork:
        if self.variant:
            return self.variant.local_work(round, setup)
        return super().local_work(round, setup)

    def plan(self) -> WorkPlan:
        plan = super().plan().model_copy(update={"front_points": self.front_points})
        return self.variant.with_weighings(plan) if self.variant else plan

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        yield from super().conflicts(objectives)
        if self.variant:
            yield from self.variant.conflicts()
        if self.whole_front:
            yield from self.whole_front.conflicts(objectives)


class FSMGDA(FMGDA):
    """FMGDA on mini-batches."""

    ignores = ""
    full_batch = False
