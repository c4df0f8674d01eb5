"""A level and a slope for a label's outputs, fitted on rows that the models never saw.

A model that has learnt some of its rows' noise is too sure of itself on new ones. The slope
shrinks its outputs toward the best constant. Newton's method finds both from the sites' sums.
"""

from collections.abc import Sequence

import numpy as np

from fedpareto.core.protocol.scores import Recalibration, RecalibrationSums
from fedpareto.core.schema import ObjectiveSpec

from .arrays import Floats
from .kinds import label_kind_of

PRIOR_PRECISIONS = np.array([1.0, 4.0])
"""Few rows leave the level near 0 and the slope near 1."""
LEVELS, SLOPES = (-3.0, 3.0), (0.1, 3.0)
"""The slope stays above 0, so that the rows keep their order."""
LONGEST_STEPS = np.array([1.0, 0.5])
_NUDGE = 1e-4


def level_direction(spec: ObjectiveSpec) -> Floats:
    """Say which outputs the level shifts."""
    return (np.arange(spec.outputs) < label_kind_of(spec).score_outputs).astype(float)


def recalibrated(spec: ObjectiveSpec, outputs: Floats, line: Recalibration) -> Floats:
    centre = np.array(line.centre)
    moved: Floats = centre + line.slope * (outputs - centre) + line.level * level_direction(spec)
    return moved


def recalibration_sums(
    spec: ObjectiveSpec, outputs: Floats, labels: Floats, line: Recalibration
) -> RecalibrationSums:
    kind = label_kind_of(spec)
    directions = np.stack(np.broadcast_arrays(level_direction(spec), outputs - line.centre))

    def gradient_at(shifted: Floats) -> Floats:
        slopes, _ = kind.output_derivatives(shifted, labels)
        sums: Floats = (directions * slopes).sum((1, 2))
        return sums

    here = recalibrated(spec, outputs, line)
    gradient = gradient_at(here)
    of_level, of_slope = (
        (gradient - gradient_at(here + _NUDGE * direction)) / _NUDGE for direction in directions
    )
    return RecalibrationSums(
        gradient=tuple(gradient.tolist()),
        information=(max(of_level[0], 0), of_slope[0], max(of_slope[1], 0)),
    )


def for_all_rows(line: Recalibration, trained_share: float) -> Recalibration:
    """Ease a line that was fitted for models which had only a share of the training rows.

    A model's excess of confidence, 1 / slope − 1, falls in proportion as its rows grow (van
    Houwelingen and le Cessie, 1990).
    """
    if line.slope >= 1:
        return line
    slope = 1 / (1 + trained_share * (1 / line.slope - 1))
    level = line.level * (1 - slope) / (1 - line.slope)
    return Recalibration(centre=line.centre, level=level, slope=slope)


def newton_step(line: Recalibration, sums: Sequence[RecalibrationSums]) -> Recalibration:
    """Return a better line, given the sums that some rows have under this one."""
    now = np.array([line.level, line.slope])
    gradient = np.reshape([own.gradient for own in sums], (-1, 2)).sum(0)
    gradient -= PRIOR_PRECISIONS * (now - [0, 1])
    level, mixed, slope = np.reshape([own.information for own in sums], (-1, 3)).sum(0)
    information = np.array([[level, mixed], [mixed, slope]]) + np.diag(PRIOR_PRECISIONS)
    step = np.linalg.lstsq(information, gradient, rcond=None)[0]

    # Where the slope meets a limit, the level is the best one for that slope.
    step[1] = (
        np.clip(now[1] + np.clip(step[1], -LONGEST_STEPS[1], LONGEST_STEPS[1]), *SLOPES) - now[1]
    )
    step[0] = (gradient[0] - mixed * step[1]) / information[0, 0]
    step[0] = np.clip(step[0], -LONGEST_STEPS[0], LONGEST_STEPS[0])
    return Recalibration(
        centre=line.centre, level=np.clip(now[0] + step[0], *LEVELS), slope=now[1] + step[1]
    )
