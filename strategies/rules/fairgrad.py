"""Rules that share a step's gains fairly among the objectives, whatever their scales."""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedpareto.strategies.jacobian import Jacobian
from fedpareto.strategies.maths.fairgrad import fair_weights
from fedpareto.strategies.maths.minnorm import Floats, median_scales, squared_norm

from .base import Losses, Rule, RuleContext, State, shares

MOST_STRETCH = 10.0
"""Updates that nearly cancel are stretched at most so much further than orthogonal ones."""


class _AlphaFair(Rule):
    """The step d maximises an α-fair utility of the gains Δ_s · d, at the updates' median length.

    The weights are those of the updates at one length, as under `normalize`.
    """

    @property
    def fairness(self) -> float:
        return 1.0

    def weights(
        self, gram: Floats, losses: Losses, state: State, context: RuleContext
    ) -> tuple[Floats, State]:
        if not np.diag(gram).all():
            return shares(np.ones(len(gram))), state
        return fair_weights(gram, self.fairness), state

    def reads_losses(self) -> bool:
        return False

    @property
    def lowers_every_objective(self) -> bool:
        return True

    def _moves_shared(self, jacobian: Jacobian) -> Any:
        """A zero update can gain nothing, so it has no say, unless all are zero."""
        moving = np.diag(jacobian.gram) > 0
        return moving | ~moving.any()

    def _coefficients(self, scaled: Floats, gram: Floats) -> Floats:
        lengths = np.sqrt(np.diag(gram))
        if not lengths.any():
            return scaled
        coefficients = scaled * median_scales(gram)
        median = float(np.median(lengths[lengths > 0]))
        shortest = median / (MOST_STRETCH * math.sqrt(np.count_nonzero(lengths)))
        length = math.sqrt(squared_norm(gram, coefficients))
        return coefficients * median / max(length, shortest)


class Nash(_AlphaFair):
    """Nash-MTL (Navon et al., ICML 2022): the step maximises the product of the gains."""


class FairGrad(_AlphaFair):
    """FairGrad (Ban and Ji, ICML 2024). A larger α favours the objective that gains least."""

    alpha: Annotated[float, Field(ge=0.1, le=10)] = 2.0

    @property
    def fairness(self) -> float:
        return self.alpha
