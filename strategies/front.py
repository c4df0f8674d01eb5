"""The whole Pareto front in one run.

The server keeps control points θ_j, and the model for a preference r is x(r) = Σ B_j(r) θ_j. Each
round is an ordinary one, from x(r) and under that r, so the clients see nothing new.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedpareto.core.schedules import decay
from fedpareto.core.tensors import Tensor
from fedpareto.federation.cohorts.base import Cohort
from fedpareto.federation.state import CONTROL_POINTS, ServerState, mixed
from fedpareto.strategies.maths.minnorm import Floats
from fedpareto.strategies.maths.preferences import bernstein, drawn_preference

from .base import Metrics
from .multigradient import MultiGradient

Round = Callable[[ServerState, Cohort], tuple[ServerState, Metrics]]


@dataclass(frozen=True)
class WholeFront:
    """Spreads the steps of an algorithm's `ordinary` rounds over the control points."""

    algorithm: MultiGradient
    ordinary: Round

    def round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        names = cohort.setup.objectives
        preference = np.array([state.preference.get(name, 1.0) for name in names])
        basis = bernstein(preference)
        controls = control_points(state, len(names))

        # An ordinary round from x(r) gives the step.
        moments = {key: own for key, own in state.moments.items() if key != CONTROL_POINTS}
        shares = dict(zip(names, (preference / preference.sum()).tolist(), strict=True))
        played, metrics = self.ordinary(replace(state, moments=moments, preference=shares), cohort)
        step = (played.parameters - state.parameters) * self._fading(state.round)

        # x(r) takes that whole step, and half of it is shared by the whole front.
        parts = 0.5 + 0.5 * basis / np.square(basis).sum()
        controls = (controls + step.new_tensor(parts)[:, None] * step).to(controls.dtype)

        next_preference = self._preference(len(names), state.round + 1)
        is_kept = np.array_equal(next_preference, self._preference(len(names), state.round))
        return replace(
            played,
            parameters=mixed(controls, bernstein(next_preference).tolist()),
            moments={**played.moments, CONTROL_POINTS: controls},
            preference=dict(zip(names, next_preference.tolist(), strict=True)),
            weighing=played.weighing if is_kept else {},
        ), metrics | {"preference": shares}

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        algorithm = self.algorithm
        experiment = algorithm.experiment
        unfit = {
            'keep = "best" or patience': experiment.keep == "best" or experiment.patience,
            "stop_below": experiment.stop_below,
            "Ditto's personal models": algorithm.personal and algorithm.personal.is_trained,
        }
        for key in (key for key, used in unfit.items() if used):
            yield f"A front from one run has another model in each round, so it cannot have {key}."
        if objectives and len(objectives) < 2:
            yield f"A front needs two objectives, and this experiment has only {objectives[0]}."
        if objectives and not algorithm.weighting.reads_preference:
            yield f"A front needs a preference, and {algorithm.weighting.label} reads none."

    def _preference(self, objectives: int, round: int) -> Floats:
        """Weights that hold for some rounds need one preference. The run ends at the even one."""
        turn = (round - 1) // (self.algorithm.plan().weigh_every or 1)
        if turn == 0 or round > self.algorithm.experiment.rounds:
            return np.full(objectives, 1 / objectives)
        return drawn_preference(objectives, turn)

    def _fading(self, round: int) -> float:
        """Each round pulls the front its own way, so the steps must die down for it to settle."""
        if self.algorithm.schedule != "constant":
            return 1.0
        return decay("cosine", round, self.algorithm.experiment.rounds, steps=1, exact=False).server


def control_points(state: ServerState, objectives: int) -> Tensor:
    """Return a row for each θ_j. Before the first round, all are the first model."""
    count = len(bernstein(np.ones(objectives)))
    return state.moments.get(CONTROL_POINTS, state.parameters.expand(count, -1))
