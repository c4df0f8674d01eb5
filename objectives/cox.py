"""Cox's proportional hazards on one site's rows, with a ridge penalty and Breslow's ties."""

from collections.abc import Sequence

import numpy as np

from .alone import Fit, has_passed_the_best, spanning_directions
from .arrays import Floats, Index
from .hazards import INTERVALS, outputs_for

NEWTON_STEPS, LONGEST_STEP = 50, 2.0
LARGEST_SCORE = 100.0


class PartialLikelihood:
    """The rows are kept latest first, so that a sum over those at risk is a running sum."""

    def __init__(self, x: Floats, labels: Floats) -> None:
        order = np.argsort(-abs(labels), kind="stable")
        self._x, self._times = x[order], abs(labels[order])
        self._events = np.flatnonzero(labels[order] > 0)
        self._last_at_risk = (-self._times).searchsorted(-self._times[self._events], "right") - 1

    def derivatives(self, weights: Floats) -> tuple[float, Floats, Floats]:
        """Return the log-likelihood, its gradient, and minus its Hessian."""
        x, last = self._x, self._last_at_risk
        ratios = _ratios(x, weights)
        at_risk = ratios.cumsum()[last]
        centres = (x * ratios[:, None]).cumsum(0)[last] / at_risk[:, None]
        expected = ratios * np.bincount(last, 1 / at_risk, len(x))[::-1].cumsum()[::-1]
        return (
            float(np.log(ratios[self._events] / at_risk).sum()),
            (x[self._events] - centres).sum(0),
            (x.T * expected) @ x - centres.T @ centres,
        )

    def fit(self, penalty: float, weights: Floats, rows_each: float) -> tuple[Floats, float]:
        """Go on from some weights to the best ones, and return those with Akaike's criterion.

        Where people have several `rows_each`, a parameter fits so much more of their noise.
        """
        ridge = penalty * np.eye(len(weights))
        for _ in range(NEWTON_STEPS):
            likelihood, slope, curvature = self.derivatives(weights)
            step = np.linalg.solve(curvature + ridge, slope - penalty * weights)
            reach = abs(self._x @ step).max()
            weights = weights + step / max(reach / LONGEST_STEP, 1)
            if reach < 1e-3:
                break
        parameters = np.trace(np.linalg.solve(curvature + ridge, curvature))
        return weights, float(rows_each * parameters - likelihood)

    def baseline(self, weights: Floats) -> Floats:
        """Return Breslow's hazard within each interval. It is at least a tenth of an event's."""
        ratios = _ratios(self._x, weights)
        intervals = np.ceil(self._times[self._events]).astype(int) - 1
        jumps = np.bincount(intervals, 1 / ratios.cumsum()[self._last_at_risk], INTERVALS)
        hazards: Floats = np.maximum(jumps[:INTERVALS], 0.1 / ratios.sum())
        return hazards


def fit_cox(x: Floats, labels: Floats, penalties: Sequence[float], people: Index) -> Fit:
    """Fit with the penalty that Akaike's criterion prefers, and return a survival head."""
    centre = x.mean(0)
    directions = spanning_directions(x - centre)
    likelihood = PartialLikelihood((x - centre) @ directions, labels)
    weights = np.zeros(directions.shape[1])
    fits: list[tuple[float, Floats]] = []
    for penalty in penalties:
        weights, criterion = likelihood.fit(penalty, weights, len(x) / len(np.unique(people)))
        fits.append((criterion, weights))
        if has_passed_the_best(fits):
            break
    loss, best = min(fits, key=lambda fit: fit[0])
    baseline = likelihood.baseline(best)
    by_input = directions @ best
    return Fit(lambda rows: outputs_for(_ratios(rows - centre, by_input)[:, None] * baseline), loss)


def _ratios(x: Floats, weights: Floats) -> Floats:
    ratios: Floats = np.exp((x @ weights).clip(-LARGEST_SCORE, LARGEST_SCORE))
    return ratios
