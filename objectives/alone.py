"""The model that a site could fit without the others: linear in its inputs, with a ridge penalty.

scikit-learn has no leave-one-out choice of the penalty but for a squared error, and importing it
takes longer than these fits do.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedpareto.core.schema import Feature

from .arrays import Flags, Floats, Index, sigmoid
from .leaving_out import changes_if_left_out

PENALTIES = (1e3, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.1)
SETTLED = 0.02
"""Newton's method stops once a step moves no row's output by more than this."""


class Fit(NamedTuple):
    """A map from inputs to a head's outputs, and its estimated `loss` on people it has not seen."""

    predict: Callable[[Floats], Floats]
    loss: float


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


def fit_linear(x: Floats, targets: Sequence[Floats], likelihood: Likelihood, people: Index) -> Fit:
    """Fit each of the targets by itself. The result has an output for each."""
    centre = x.mean(0)
    directions = spanning_directions(x - centre)

    def design_of(rows: Floats) -> Floats:
        return np.column_stack([np.ones(len(rows)), (rows - centre) @ directions])

    design = design_of(x)
    _, people = np.unique(people, return_inverse=True)
    losses, fits = zip(
        *(_best_fit(design, own, likelihood, people) for own in targets), strict=True
    )
    weights = np.column_stack(fits)
    return Fit(lambda rows: design_of(rows) @ weights, sum(losses))


def spanning_directions(x: Floats) -> Floats:
    """Return orthonormal directions that hold all rows. A ridge fit has no weight in any other."""
    if len(x) < x.shape[1]:
        directions: Floats = np.linalg.qr(x.T)[0]
    else:
        sizes, vectors = np.linalg.eigh(x.T @ x)
        directions = vectors[:, sizes > 1e-9 * sizes.max(initial=0)]
    return directions


def has_passed_the_best(fits: Sequence[tuple[float, Floats]]) -> bool:
    """Whether the loss has risen with each of the last two penalties."""
    return len(fits) > 2 and fits[-3][0] < fits[-2][0] < fits[-1][0]


def _best_fit(
    x: Floats, targets: Floats, likelihood: Likelihood, people: Index
) -> tuple[float, Floats]:
    """Lower the penalty while that helps the people who are left out. Return their loss too."""
    weights = np.zeros(x.shape[1])
    weights[0] = likelihood.first_intercept
    fits: list[tuple[float, Floats]] = []
    for penalty in PENALTIES:
        ridge = np.full(x.shape[1], penalty)
        ridge[0] = likelihood.intercept_penalty
        for _ in range(likelihood.steps):
            slopes, curvatures = likelihood.derivatives(x @ weights, targets)
            rooted = x * np.sqrt(curvatures)[:, None]
            hessian = rooted.T @ rooted + np.diag(ridge)
            step = np.linalg.solve(hessian, x.T @ slopes - ridge * weights)
            reach = abs(x @ step).max()
            weights = weights + step / max(reach / likelihood.longest_step, 1)
            if reach < SETTLED:
                break
        outputs = x @ weights
        slopes, curvatures = likelihood.derivatives(outputs, targets)
        outputs += changes_if_left_out(
            x, hessian, slopes=slopes, curvatures=curvatures, people=people
        )
        loss = np.nan_to_num(likelihood.losses(outputs, targets).sum(), nan=np.inf)
        fits.append((float(loss), weights))
        if has_passed_the_best(fits):
            break
    return min(fits, key=lambda fit: fit[0])
