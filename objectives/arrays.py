"""The arrays that scores are made of, and the two functions that turn logits into chances."""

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
