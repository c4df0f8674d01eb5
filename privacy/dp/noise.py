"""The secret samples and the noise of one request."""

import math

import numpy as np
import scipy
import torch
from torch import Tensor

from fedpareto.objectives.arrays import Floats
from fedpareto.privacy.secure_sum.masks import Keystream

DRAWS = 4
"""A normal value is made of several, so that its last bits do not give the uniform one away."""
_PIECE = 2**14
_GRID_BITS = 12


class SecretNoise:
    def __init__(self, key: bytes) -> None:
        self._stream = Keystream(key)

    def uniform(self, count: int) -> Floats:
        """Draw numbers that lie strictly between 0 and 1."""
        values: Floats = (self._words(count) >> 12).view(np.int64) + 0.5
        return np.multiply(values, 2.0**-52, out=values)

    def normal(self, count: int) -> Floats:
        values = np.empty(count)
        for start in range(0, count, _PIECE):
            part = values[start : start + _PIECE]
            scipy.special.ndtri(self.uniform(DRAWS * len(part))).reshape(DRAWS, -1).sum(0, out=part)
        return np.divide(values, math.sqrt(DRAWS), out=values)

    def seed(self) -> int:
        return int(self._words(1)[0] >> 1)

    def release(self, total: Tensor, deviation: float) -> Tensor:
        """Add Gaussian noise to a sum, and round it to a grid far finer than the noise."""
        noise = torch.from_numpy(self.normal(total.numel())).view(total.shape)
        grid = 2.0 ** (math.frexp(deviation)[1] - _GRID_BITS)
        return noise.mul_(deviation).add_(total.cpu()).div_(grid).round_().mul_(grid)

    def _words(self, count: int) -> np.ndarray:
        return self._stream.fill(np.empty(count, np.uint64))
