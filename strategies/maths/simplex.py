"""Small quadratic problems over the simplex."""

import numpy as np
import scipy

from .minnorm import Floats


def minimise_quadratic(
    curvature: Floats, slope: Floats, lower: float = 0.0, upper: float = 1.0
) -> Floats:
    """Minimise ½ aᵀ·curvature·a + slopeᵀa, where the entries of a are bounded and sum to 1."""
    size = len(slope)
    slope = slope - slope.mean()
    unit = max(abs(curvature).max(), abs(slope).max()) or 1.0
    curvature, slope = curvature / unit, slope / unit
    found = scipy.optimize.minimize(
        lambda a: a @ curvature @ a / 2 + slope @ a,
        np.full(size, 1 / size),
        jac=lambda a: curvature @ a + slope,
        bounds=[(lower, upper)] * size,
        constraints=scipy.optimize.LinearConstraint(np.ones(size), 1, 1),
        method="SLSQP",
        options={"ftol": 1e-15, "maxiter": 500},
    )
    point: Floats = found.x.clip(lower, upper)
    return point / float(point.sum())
