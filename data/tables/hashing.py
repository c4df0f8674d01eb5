"""Hashing whole arrays."""

import numpy as np
from numpy.typing import NDArray


def scramble(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of SplitMix64, with which a change of one bit changes half of them.

    It works in place.
    """
    bits ^= bits >> 30
    bits *= 0xBF58476D1CE4E5B9
    bits ^= bits >> 27
    bits *= 0x94D049BB133111EB
    bits ^= bits >> 31
    return bits
