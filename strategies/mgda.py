"""The one-step relatives of FMGDA. With a single client they are the centralised methods."""

import math
from collections.abc import Iterator

import numpy as np

from fedpareto.core.protocol.work import MOST_PROBES
from fedpareto.core.tensors import Tensor
from fedpareto.federation.cohorts.base import ProbesLosses
from fedpareto.federation.state import RunSetup, ServerState
from fedpareto.strategies.rules.base import Weighting

from .fmgda import FMGDA, FSMGDA
from .jacobian import Jacobian

ARMIJO = 0.1


class SMGDA(FSMGDA):
    """FSMGDA with K = 1 (Liu and Vicente, 2021)."""

    ignores = "local.steps"

    @property
    def steps(self) -> int:
        return 1


class MGDA(FMGDA):
    """FMGDA with K = 1 and a backtracking line search (Fliege, Vaz and Vicente, 2019)."""

    ignores = (
        "local.steps local.batch_size local.round_rows strategy.lr strategy.schedule "
        "strategy.optimizer strategy.weight_decay strategy.scale_regression"
    )
    line_search = True

    @property
    def steps(self) -> int:
        return 1

    @property
    def reads_losses(self) -> bool:
        return True

    def step_size(
        self, state: ServerState, jacobian: Jacobian, weighting: Weighting, direction: Tensor
    ) -> float:
        """Return the largest step 2^−j that meets the Armijo condition, or 0 if none does.

        An objective includes the weight decay of the parameters that it reaches.
        """
        names, setup, x = jacobian.objectives, jacobian.cohort.setup, state.parameters
        cohort = jacobian.cohort
        assert isinstance(cohort, ProbesLosses)
        # Each row is a mix of the objectives that must fall. Some rules trade one against another.
        every = self.weighting.lowers_every_objective
        conditions = np.eye(len(names)) if every else weighting.coefficients[None]
        slopes = jacobian.gram @ weighting.coefficients + jacobian.head_squares
        due, decay = ARMIJO * (conditions @ slopes).clip(0), self.experiment.local.weight_decay
        for halvings in range(MOST_PROBES):
            size = 2.0**-halvings
            moved = (x - size * direction).to(x.dtype)
            if moved.equal(x):
                break
            found = cohort.falls(moved)
            if len(found) < len(names):
                break  # an objective's last holder is gone, so no step is known to be safe
            views = setup.task.layout.parameters.views(
                x.double().square() - moved.double().square()
            )
            shrinkage = np.array([float(view.sum()) for view in views])
            falls = [found[s] + decay / 2 * shrinkage[setup.reach[s]].sum() for s in names]
            if all(map(math.isfinite, falls)) and np.all(conditions @ falls >= size * due):
                return size
        return 0.0

    def warnings(self, setup: RunSetup) -> Iterator[str]:
        yield from super().warnings(setup)
        if len(setup.initial.buffers):
            yield (
                "This model has buffers, such as BatchNorm's statistics. The line search does not "
                "cover their change, so an objective may rise. LayerNorm and GroupNorm have none."
            )
