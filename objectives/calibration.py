"""Whether predicted risks can be taken at their word, and whether acting on them pays.

The rows come in bins: each has a logit, and its counts of `negatives` and `positives`. The counts
may have leading axes, and need not be whole.
"""

import numpy as np

from .arrays import Floats, sigmoid

NEWTON_STEPS, LONGEST_STEP, SETTLED = 30, 4.0, 1e-6
FEWEST_OF_A_CLASS = 10
"""With fewer rows of a class, a slope says next to nothing."""
DECISION_THRESHOLDS = np.arange(1, 100) / 100


def calibration_line(logits: Floats, negatives: Floats, positives: Floats) -> tuple[Floats, Floats]:
    """Regress the labels on the logits (Cox, 1958), and return the intercept and the slope.

    Both are NaN where there is no best line, as when the logits part the classes completely.
    """
    rows = negatives + positives
    level = np.zeros(rows.shape[:-1])
    slope = np.zeros(rows.shape[:-1])
    with np.errstate(all="ignore"):
        for _ in range(NEWTON_STEPS):
            chances = sigmoid(level[..., None] + slope[..., None] * logits)
            residuals = positives - rows * chances
            weights = rows.clip(0) * chances * (1 - chances)
            centre = weights @ logits / weights.sum(-1)
            centred = logits - centre[..., None]
            spread = (weights * centred**2).sum(-1)
            slope_step = (residuals * centred).sum(-1) / np.where(spread > 1e-9, spread, np.nan)
            level_step = residuals.sum(-1) / weights.sum(-1) - slope_step * centre
            reach = abs(level_step + slope_step * centre) + abs(slope_step) * logits.std()
            damping = np.maximum(reach / LONGEST_STEP, 1)
            level = level + level_step / damping
            slope = slope + slope_step / damping
            if not (reach > SETTLED).any():
                break
    is_found = reach <= SETTLED
    is_found &= np.minimum(negatives.sum(-1), positives.sum(-1)) >= FEWEST_OF_A_CLASS
    return np.where(is_found, level, np.nan), np.where(is_found, slope, np.nan)


def slope_influences(logits: Floats, labels: Floats, level: float, slope: float) -> Floats:
    """Return how far each row moves the slope of the calibration line, to first order."""
    chances = sigmoid(level + slope * logits)
    weights = chances * (1 - chances)
    centred = logits - np.average(logits, weights=weights)
    influences: Floats = (labels - chances) * centred / (weights @ centred**2)
    return influences


def decision_curve(logits: Floats, negatives: Floats, positives: Floats) -> list[list[float]]:
    """Return each threshold, with the net benefit of treating above it and of treating all.

    Net benefit is true positives less false ones for each row, where a false one counts by the
    threshold's odds (Vickers and Elkin, 2006).
    """
    rows = negatives.sum() + positives.sum()
    odds = DECISION_THRESHOLDS / (1 - DECISION_THRESHOLDS)
    treated = logits > np.log(odds)[:, None]
    by_model = (treated @ positives - odds * (treated @ negatives)) / rows
    of_all = (positives.sum() - odds * negatives.sum()) / rows
    return list(np.column_stack([DECISION_THRESHOLDS, by_model, of_all]).round(4).tolist())
