"""One site's part in a fit with differential privacy, and how much one person can change it.

A row's input is a flag for its site and its terms. It counts with the weight min(1, d / ‖x‖²),
where d is the usual ‖x‖². That weight follows from the inputs alone, so the score stays unbiased,
where clipping would shrink it. A person's rows share one weight.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from fedpareto.objectives.arrays import Floats, sigmoid

from .cohort import person_shares
from .likelihoods import Sample

CUT = 2.0
"""A residual of a number counts as at most this, in the label's standard deviations (Huber)."""
FARTHEST = 1e6
COUNT_SCALE = 0.2
"""The three counts are released beside the information, at this share of its sensitivity."""


class NoisySums(NamedTuple):
    """`dispersion` is a residual's variance over its curvature. It is 1 for an odds ratio."""

    score: Floats
    information: Floats
    rows: float
    events: float
    dispersion: float

    @staticmethod
    def size(width: int) -> int:
        return width + width * (width + 1) // 2 + 3

    @classmethod
    def unpacked(cls, values: Floats, measure: str, width: int) -> Self:
        """The result is on the scale of the fit. `width` counts the sites and the terms."""
        score, packed, counts = np.split(values, [width, len(values) - 3])
        upper = np.zeros((width, width))
        upper[np.triu_indices(width)] = packed / _stretch(width)
        information = upper + np.triu(upper, 1).T
        rows, first, second = (counts / COUNT_SCALE).tolist()
        if measure == "odds ratio":
            return cls(score, information, rows, first, 1.0)
        return cls(score, information, rows, 0.0, CUT**2 * first / max(second, 1))


def sensitivities(measure: str, terms: int) -> tuple[float, float]:
    """Return how far one person can move a label's score, and its information with the counts."""
    usual = terms + 1
    residual, curvature = (1.0, 0.25) if measure == "odds ratio" else (CUT, 1.0)
    return residual * math.sqrt(usual), math.hypot(curvature * usual, math.sqrt(3) * COUNT_SCALE)


def noisy_sums(
    measure: str, sample: Sample, coefficients: Floats, *, site: int, sites: int
) -> tuple[Floats, Floats]:
    """Return the score, and the information with the counts. Both still need their noise."""
    flags = np.zeros((len(sample.x), sites))
    flags[:, site] = 1
    x = np.column_stack([flags, sample.x.clip(-FARTHEST, FARTHEST)])
    shares = person_shares(sample.people)
    weights = shares * np.minimum(1, (sample.x.shape[1] + 1) / (x**2).sum(1))

    outputs = x @ coefficients
    if measure == "odds ratio":
        chances = sigmoid(outputs)
        residuals, curvatures = sample.y - chances, chances * (1 - chances)
        counts = [shares.sum(), shares @ sample.y, 0]
    else:
        residuals = (sample.y - outputs).clip(-CUT, CUT)
        curvatures = (abs(residuals) < CUT).astype(float)
        counts = [shares.sum(), weights @ (residuals / CUT) ** 2, weights @ curvatures]
    information = (x * (weights * curvatures)[:, None]).T @ x
    packed = information[np.triu_indices(len(information))] * _stretch(len(information))
    return x.T @ (weights * residuals), np.concatenate([packed, COUNT_SCALE * np.array(counts)])


def _stretch(width: int) -> Floats:
    """An entry above the diagonal stands for two, so the packed vector is as long as the matrix."""
    rows, columns = np.triu_indices(width)
    return np.where(rows == columns, 1, math.sqrt(2))
