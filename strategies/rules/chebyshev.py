"""Rules that balance r_s (f_s − z_s), and so reach the non-convex parts of a front."""

from abc import abstractmethod

import numpy as np
import scipy

from fedpareto.strategies.maths.minnorm import Floats, factor
from fedpareto.strategies.maths.simplex import minimise_quadratic

from .base import Losses, RuleContext, State, TowardIdeal, shares

TEMPERATURE = 0.02
"""The softmax's temperature, as a share of the largest r_s (f_s − z_s)."""
WC_MGDA_U = 0.3
LEAST_SCALE = 0.01


class _Balancing(TowardIdeal):
    """The weights follow r ⊙ α, for a point α of the simplex that a subclass finds."""

    @abstractmethod
    def alpha(self, values: Floats, curvature: Floats, reach: float) -> Floats:
        """Find α from r ⊙ (f − z), its Gram matrix, and the longest step that r ⊙ α can get."""

    def weights(
        self, gram: Floats, losses: Losses, state: State, context: RuleContext
    ) -> tuple[Floats, State]:
        r, weights = self.r(losses), np.zeros(len(losses))
        if (wanted := r > 0).any():
            curvature = (gram * np.outer(r, r))[np.ix_(wanted, wanted)]
            reach = context.step / max(r[wanted].min(), LEAST_SCALE)
            values = (r * self.gaps(losses))[wanted]
            weights[wanted] = r[wanted] * self.alpha(values, curvature, reach)
        return shares(weights) if weights.sum() >= LEAST_SCALE else weights / LEAST_SCALE, state


class Chebyshev(_Balancing):
    """min max r_s (f_s − z_s), smoothed by a softmax.

    The softmax is taken of the losses that the step is predicted to leave. That has the same
    resting points as one of the present losses, and does not swing at a low temperature.
    """

    def alpha(self, values: Floats, curvature: Floats, reach: float) -> Floats:
        softmax, temperature = scipy.special.softmax, TEMPERATURE * (abs(values).max() or 1.0)
        logits, effects = values / temperature, factor(reach * curvature / temperature)

        # The step, in the coordinates of `effects`, minimises this strongly convex function.
        def cost(move: Floats) -> tuple[float, Floats]:
            after = logits - move @ effects
            return scipy.special.logsumexp(after) + move @ move / 2, move - effects @ softmax(after)

        def hessian(move: Floats) -> Floats:
            alpha = softmax(logits - move @ effects)
            spread: Floats = effects @ (np.diag(alpha) - np.outer(alpha, alpha)) @ effects.T
            return spread + np.eye(len(move))

        found = scipy.optimize.minimize(
            cost, np.zeros(len(logits)), jac=True, hess=hessian, method="trust-exact", tol=1e-9
        )
        alpha: Floats = softmax(logits - found.x @ effects)
        return alpha


class WCMGDA(_Balancing):
    """α maximises αᵀ(r ⊙ (f − z)) − u ‖Σ α_s r_s g_s‖² (after Momma, Dong and Liu, ICML 2022).

    u grows with the step where it must, so that the balance is not overshot.
    """

    def alpha(self, values: Floats, curvature: Floats, reach: float) -> Floats:
        return minimise_quadratic(max(2 * WC_MGDA_U, reach) * curvature, -values)
