"""Correcting one label's level and slope from noisy sums. Clipping has moved both.

Each round takes a Newton step, shortened as a Kalman filter does by how much of it is noise. With
no noise, it is Newton's method.
"""

import math
from typing import NamedTuple

import numpy as np

from fedpareto.objectives.arrays import Floats

LEAST_SLOPE, MOST_SLOPE = 0.1, 1.6
DOUBT = 0.3
"""How far an information may be from its expected value, as a share of it."""
SHARE_WITHIN_A_SPREAD = 0.68
"""For a normal score s, the mean of s times s cut at ±1."""


class Calibrated(NamedTuple):
    """The slope so far, and the variances of what is still unknown of the level and the slope."""

    slope: float
    level_variance: float
    slope_variance: float


def calibration_step(
    known: Calibrated, sums: Floats, *, noise: float, expected: Floats, spread: float
) -> tuple[Calibrated, Floats]:
    """Return what is known after a round, and the shift of each score's bias.

    Args:
        sums: As `training/additive/sums.py` lists them, with this deviation of `noise` in each.
        expected: The summed curvature of each score under a constant model.
        spread: The unit in which the sums have the scores.
    """
    residuals, curvatures, crosses = sums[:-2].reshape(3, -1)
    doubt = DOUBT * expected
    curvatures = _toward(expected, curvatures, doubt=doubt, noise=noise).clip(expected / 20)
    leans = (_toward(0.0, crosses, doubt=doubt, noise=noise) / curvatures).clip(-0.8, 0.8)
    usual = SHARE_WITHIN_A_SPREAD * float(curvatures.sum())
    information = float(_toward(usual, 3 * sums[-1], doubt=DOUBT * usual, noise=3 * noise))

    # The slope comes first, without the part that a change of the level would explain.
    information = max(information - float(leans**2 @ curvatures), usual / 5) * spread
    pull = math.sqrt(2) * sums[-2] - float(leans @ residuals)
    pull_noise = noise * math.sqrt(2 + float(leans @ leans))
    trust = trust_in(known.slope_variance, pull_noise / information)
    slope = known.slope * (1 + min(max(trust * pull / information, -0.6), 0.6))
    slope = min(max(slope, LEAST_SLOPE), MOST_SLOPE)

    moved = leans * spread * (slope / known.slope - 1)
    level_trust = trust_in(known.level_variance, noise / float(curvatures.mean()))
    shifts = level_trust * residuals / curvatures - moved
    if len(shifts) > 1:  # classes pull against each other, so all at once would overshoot
        shifts *= 1 - 1 / len(shifts)
    now = Calibrated(
        slope=slope,
        level_variance=known.level_variance * (1 - level_trust),
        slope_variance=known.slope_variance * (1 - trust),
    )
    return now, shifts.clip(-1, 1)


def trust_in(variance: float, error: float) -> float:
    """Return the share of a step to take, if noise gives it this standard error."""
    return variance / (variance + error**2) if error else 1.0


def _toward(
    expected: Floats | float, noisy: Floats, *, doubt: Floats | float, noise: float
) -> Floats:
    """Weigh a noisy figure against the one that was expected."""
    weighed: Floats = expected + (noisy - expected) * doubt**2 / (doubt**2 + noise**2)
    return np.asarray(weighed)
