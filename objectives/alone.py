"""The model that a site could fit without the others: linear, with a ridge penalty."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.task import Feature, ObjectiveSpec

from .cox import fit_cox
from .offsets import Floats

PENALTIES = (1e3, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.1)
NEWTON_STEPS = 25


def plain_inputs(features: Sequence[Feature] | None) -> NDArray[np.bool_] | slice:
    """Pick the inputs that a linear model would have: all but the tabular model's ramps."""
    if features is None:
        return slice(None)
    return np.concatenate([np.arange(f.width) < f.width - f.ramps for f in features])


def fit_alone(spec: ObjectiveSpec, x: Floats, labels: Floats) -> Callable[[Floats], Floats]:
    """Fit ridge, Cox or logistic regression, with one class against the rest if there are many.

    Returns the function from inputs to outputs.
    """
    centre, spread = x.mean(0), x.std(0)
    scale = np.where(np.isin(x, (0, 1)).all(0) | (spread < 1e-9), 1, spread)

    def design(rows: Floats) -> Floats:
        return np.column_stack([np.ones(len(rows)), (rows - centre) / scale])

    if spec.kind == "survival":
        cox = fit_cox(x / scale, labels, PENALTIES)
        return lambda rows: cox(rows / scale)
    if spec.kind != "multiclass":
        weights = _best_fit(design(x), labels, logistic=spec.kind == "binary")
        return lambda rows: (design(rows) @ weights)[:, None]
    each = np.column_stack(
        [_best_fit(design(x), labels == k, logistic=True) for k in range(spec.outputs)]
    )
    return lambda rows: -np.logaddexp(0, -design(rows) @ each)


def _best_fit(x: Floats, y: NDArray[np.generic], *, logistic: bool) -> Floats:
    """Choose the penalty by leave-one-out loss, which follows from one fit by the rows' leverages.

    That is exact for ridge regression, and a Newton step's estimate for logistic regression.
    """
    weights, fits, targets = np.zeros(x.shape[1]), [], y.astype(float)
    for penalty in PENALTIES:
        # A faint penalty on the intercept keeps it finite where all labels are alike.
        ridge = np.r_[0.01 if logistic else 1e-9, np.full(x.shape[1] - 1, penalty)]
        for _ in range(NEWTON_STEPS if logistic else 1):
            residuals, curvatures = _slopes(x @ weights, targets, logistic)
            hessian = (x.T * curvatures) @ x + np.diag(ridge)
            step = np.linalg.solve(hessian, x.T @ residuals - ridge * weights)
            weights = weights + step
            if abs(step).max() < 1e-3:
                break
        residuals, curvatures = _slopes(outputs := x @ weights, targets, logistic)
        reach = np.einsum("ij,ij->i", x @ np.linalg.inv(hessian), x)
        left_out = outputs - residuals * reach / (1 - reach * curvatures).clip(1e-9)
        losses = (
            np.logaddexp(0, left_out) - targets * left_out
            if logistic
            else (targets - left_out) ** 2
        )
        fits.append((losses.sum(), weights))
    return min(fits, key=lambda fit: fit[0])[1]


def _slopes(outputs: Floats, targets: Floats, logistic: bool) -> tuple[Floats, Floats]:
    if not logistic:
        return targets - outputs, np.ones(len(outputs))
    chances = np.exp(-np.logaddexp(0, -outputs))
    return targets - chances, chances * (1 - chances)
