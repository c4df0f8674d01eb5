"""Rules that balance r_s (f_s − z_s), and so reach the non-convex parts of a front."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from ..maths.minnorm import Floats, factor
from ..maths.simplex import minimise_quadratic
from .base import Losses, RuleContext, State, shares

TEMPERATURE = 0.02
"""The softmax's temperature, as a share of the largest r_s (f_s − z_s)."""
WC_MGDA_U = 0.3
LEAST_SCALE = 0.01


def chebyshev(aim: RuleContext, gram: Floats, losses: Losses, state: State) -> tuple[Floats, State]:
    """min max r_s (f_s − z_s), smoothed by a softmax.

    The softmax is taken of the losses that the step is predicted to leave. That has the same
    resting points as one of the present losses, and does not swing at a low temperature.
    """
    r = aim.preference(losses)
    if not r.any():
        return r, state
    values, curvature, reach = _scaled_problem(aim, gram, losses)
    temperature = TEMPERATURE * (abs(values).max() or 1.0)
    logits, effects = values / temperature, factor(reach * curvature / temperature)

    # The step, in the coordinates of `effects`, minimises this strongly convex function.
    def cost(move: Floats) -> tuple[float, Floats]:
        after = logits - move @ effects
        return logsumexp(after) + move @ move / 2, move - effects @ softmax(after)

    def hessian(move: Floats) -> Floats:
        alpha = softmax(logits - move @ effects)
        spread: Floats = effects @ (np.diag(alpha) - np.outer(alpha, alpha)) @ effects.T
        return spread + np.eye(len(move))

    start = np.zeros(len(logits))
    move = minimize(cost, start, jac=True, hess=hessian, method="trust-exact", tol=1e-9).x
    return _weights(r, softmax(logits - move @ effects)), state


def wc_mgda(aim: RuleContext, gram: Floats, losses: Losses, state: State) -> tuple[Floats, State]:
    """α maximises αᵀ(r ⊙ (f − z)) − u ‖Σ α_s r_s g_s‖² (after Momma, Dong and Liu, ICML 2022).

    u grows with the step where it must, so that the balance is not overshot.
    """
    r = aim.preference(losses)
    if not r.any():
        return r, state
    values, curvature, reach = _scaled_problem(aim, gram, losses)
    return _weights(r, minimise_quadratic(max(2 * WC_MGDA_U, reach) * curvature, -values)), state


def _scaled_problem(aim: RuleContext, gram: Floats, losses: Losses) -> tuple[Floats, Floats, float]:
    """Return r ⊙ (f − z), its Gram matrix, and the longest step that `_weights` can give r ⊙ α."""
    r = aim.preference(losses)
    wanted = r > 0
    curvature = (gram * np.outer(r, r))[np.ix_(wanted, wanted)]
    return (r * aim.gaps(losses))[wanted], curvature, aim.step / max(r[wanted].min(), LEAST_SCALE)


def _weights(r: Floats, alpha: Floats) -> Floats:
    weights = np.zeros(len(r))
    weights[r > 0] = r[r > 0] * alpha
    return shares(weights) if weights.sum() >= LEAST_SCALE else weights / LEAST_SCALE
