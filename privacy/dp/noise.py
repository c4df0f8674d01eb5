"""The secret samples and the noise of one request."""

import math

import numpy as np
import torch
from torch import Tensor

from fedpareto.objectives.arrays import Floats
from fedpareto.privacy.secure_sum.masks import Keystream, Words

DRAWS = 4
"""A normal value is made of several, so that its last bits do not give the uniform one away."""
_PIECE = 2**14
_GRID_BITS = 12
_BITS_OF_TWO = np.float64(2).view(np.uint64)


class SecretNoise:
    def __init__(self, key: bytes) -> None:
        self._stream = Keystream(key)

    def uniform(self, count: int) -> Floats:
        """Draw numbers that lie strictly between 0 and 1."""
        values: Floats = (self._words(count) >> 12).view(np.int64) + 0.5
        return np.multiply(values, 2.0**-52, out=values)

    def normal(self, count: int) -> Floats:
        """Draw standard normal numbers. Each is the scaled sum of `DRAWS` draws of √2 erfinv(u)."""
        values = torch.empty(count, dtype=torch.float64, device="cpu")
        buffer = np.empty(DRAWS * min(count, _PIECE), np.uint64)
        for start in range(0, count, _PIECE):
            part = values[start : start + _PIECE]
            words = self._stream.fill(buffer[: DRAWS * len(part)])
            draws = torch.from_numpy(_between_minus_one_and_one(words)).erfinv_()
            torch.sum(draws.view(DRAWS, -1), 0, out=part)
        return values.mul_(math.sqrt(2 / DRAWS)).numpy()

    def seed(self) -> int:
        return int(self._words(1)[0] >> 1)

    def release(self, total: Tensor, deviation: float) -> Tensor:
        """Add Gaussian noise to a sum, and round it to a grid far finer than the noise."""
        noise = torch.from_numpy(self.normal(total.numel())).view(total.shape)
        grid = 2.0 ** (math.frexp(deviation)[1] - _GRID_BITS)
        return noise.mul_(deviation).add_(total.cpu()).div_(grid).round_().mul_(grid)

    def _words(self, count: int) -> np.ndarray:
        return self._stream.fill(np.empty(count, np.uint64))


def _between_minus_one_and_one(words: Words) -> Floats:
    """Turn words in place into 2u − 1, without rounding, for the u that `uniform` makes of them."""
    words >>= 12
    words |= _BITS_OF_TWO  # as floats, they now lie evenly in [2, 4)
    values: Floats = words.view(np.float64)
    values -= 3
    values += 2.0**-52
    return values
