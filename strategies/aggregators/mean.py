"""The plain mean."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.tensors import Tensor

from .base import Accumulator, Aggregator, Average

FOLDED_AT_ONCE = 2**17
"""So many numbers stay in the cache while they are widened to float64 and added."""


class Mean(Aggregator):
    """Each client counts alike, or by its rows. Noisy updates always count by rows."""

    linear = True
    average: Average = "clients"

    def accumulator(self, keys: Sequence[str]) -> Accumulator:
        return RunningMean(keys, self.average == "rows" or self.experiment.noisy)


class RunningMean(Accumulator):
    """Folds each reply into float64 sums, so that memory does not grow with the clients."""

    def __init__(self, keys: Sequence[str], by_rows: bool = False) -> None:
        super().__init__(keys, by_rows)
        self._sums: Tensor | None = None
        self._weights = dict.fromkeys(keys, 0.0)

    def add(
        self, keys: list[str], updates: Tensor, weights: list[float], losses: list[float]
    ) -> None:
        sums = self._sums_for(updates)
        for key, weight in zip(keys, weights, strict=True):
            self._weights[key] += weight
        if keys == self.keys and len(set(weights)) == 1:
            sums.add_(updates, alpha=weights[0])
            return
        for key, update, weight in zip(keys, updates, weights, strict=True):
            sums[self.keys.index(key)].add_(update, alpha=weight)

    def add_many(
        self,
        keys: Sequence[str],
        places: NDArray[np.int64],
        updates: Tensor,
        weights: NDArray[np.float64],
        losses: NDArray[np.float64],
    ) -> None:
        import torch

        sums, most = self._sums_for(updates), max(FOLDED_AT_ONCE // updates.shape[1], 1)
        for key, weight in zip(keys, np.bincount(places, weights).tolist(), strict=False):
            self._weights[key] += weight
        targets = torch.tensor(list(map(self.keys.index, keys)))[places]
        pieces = (t.split(most) for t in (targets, updates, torch.from_numpy(weights)[:, None]))
        for rows, piece, factors in zip(*pieces, strict=True):
            sums.index_add_(0, rows, piece.to(sums.dtype, copy=True).mul_(factors))

    def result(self, keys: list[str]) -> Tensor:
        assert self._sums is not None
        sums = self._sums if keys == self.keys else self._sums[list(map(self.keys.index, keys))]
        return sums.div_(sums.new_tensor([self._weights[key] for key in keys])[:, None])

    def _sums_for(self, updates: Tensor) -> Tensor:
        if self._sums is None:
            self._sums = updates.new_zeros(()).double().new_zeros(len(self.keys), updates.shape[1])
        return self._sums
