"""The model that a site could fit without the others: linear, with a ridge penalty.

scikit-learn has no leave-one-out choice of the penalty but for a squared error, and importing it
takes longer than these fits do.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedpareto.core.schema import Feature

from .arrays import Flags, Floats, sigmoid

PENALTIES = (1e3, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.1)


@dataclass(frozen=True)
class Likelihood:
    """What Newton's method needs of a loss. Both functions take the rows' outputs and targets.

    Args:
        losses: Gives each row's loss.
        derivatives: Gives the slope and the curvature of each row's log-likelihood.
        first_intercept: Where the intercept starts.
        intercept_penalty: A faint one keeps the intercept finite where all targets are alike.
        longest_step: The most that one step may move any row's output.
        steps: The most steps for each penalty.
    """

    losses: Callable[[Floats, Floats], Floats]
    derivatives: Callable[[Floats, Floats], tuple[Floats, Floats]]
    first_intercept: float = 0.0
    intercept_penalty: float = 0.01
    longest_step: float = 2.0
    steps: int = 25


def _logistic_derivatives(outputs: Floats, targets: Floats) -> tuple[Floats, Floats]:
    chances = sigmoid(outputs)
    return targets - chances, chances * (1 - chances)


GAUSSIAN = Likelihood(
    losses=lambda outputs, targets: (targets - outputs) ** 2,
    derivatives=lambda outputs, targets: (targets - outputs, np.ones(len(outputs))),
    intercept_penalty=1e-9,
    longest_step=math.inf,
    steps=1,
)
LOGISTIC = Likelihood(
    losses=lambda outputs, targets: np.logaddexp(0, outputs) - targets * outputs,
    derivatives=_logistic_derivatives,
    longest_step=math.inf,
)


def plain_inputs(features: Sequence[Feature] | None) -> Flags | slice:
    """Pick the inputs that a linear model would have: all but the tabular model's ramps."""
    if features is None:
        return slice(None)
    return np.concatenate([np.arange(f.width) < f.width - f.ramps for f in features])


def scales_of(x: Floats) -> Floats:
    """Return each input's spread, or 1 for a flag and for a constant."""
    spreads = x.std(0)
    is_flag = np.isin(x, (0, 1)).all(0)
    return np.where(is_flag | (spreads < 1e-9), 1, spreads)


def fit_linear(
    x: Floats, targets: Sequence[Floats], likelihood: Likelihood
) -> Callable[[Floats], Floats]:
    """Fit each of the targets by itself, and return the map from inputs to an output for each."""
    centre = x.mean(0)
    scales = scales_of(x)

    def design_of(rows: Floats) -> Floats:
        return np.column_stack([np.ones(len(rows)), (rows - centre) / scales])

    design = design_of(x)
    weights = np.column_stack([_best_fit(design, own, likelihood) for own in targets])
    return lambda rows: design_of(rows) @ weights


def _best_fit(x: Floats, targets: Floats, likelihood: Likelihood) -> Floats:
    """Choose the penalty by leave-one-out loss, which follows from one fit by the rows' leverages.

    That is exact for a squared error, and a Newton step's estimate for any other loss.
    """
    weights = np.zeros(x.shape[1])
    weights[0] = likelihood.first_intercept
    fits = []
    for penalty in PENALTIES:
        ridge = np.full(x.shape[1], penalty)
        ridge[0] = likelihood.intercept_penalty
        for _ in range(likelihood.steps):
            slopes, curvatures = likelihood.derivatives(x @ weights, targets)
            hessian = (x.T * curvatures) @ x + np.diag(ridge)
            step = np.linalg.solve(hessian, x.T @ slopes - ridge * weights)
            weights = weights + step / max(abs(x @ step).max() / likelihood.longest_step, 1)
            if abs(step).max() < 1e-3:
                break
        outputs = x @ weights
        slopes, curvatures = likelihood.derivatives(outputs, targets)
        reach = np.einsum("ij,ij->i", x @ np.linalg.inv(hessian), x)
        left_out = outputs - slopes * reach / (1 - reach * curvatures).clip(1e-9)
        fits.append((likelihood.losses(left_out, targets).sum(), weights))
    return min(fits, key=lambda fit: fit[0])[1]
