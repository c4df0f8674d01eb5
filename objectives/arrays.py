"""The arrays that scores are made of, and a few functions that make them."""

from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Counts = NDArray[np.int64]
Index = NDArray[np.int64]
Flags = NDArray[np.bool_]


def sigmoid(logits: Floats) -> Floats:
    chances: Floats = np.exp(-np.logaddexp(0, -logits))
    return chances


def softmax(logits: Floats) -> Floats:
    """Return each row's chances of the classes."""
    chances: Floats = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
    return chances


def midpoints(count: int) -> Floats:
    """Return the middles of so many equal parts of the range from 0 to 1."""
    return (np.arange(count) + 0.5) / count


def normal_quantiles(count: int) -> Floats:
    return np.array([NormalDist().inv_cdf(share) for share in midpoints(count)])
