"""The plain mean."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.tensors import Tensor

from .base import Accumulator, Aggregator, Average

LONG_UPDATE = 2**15
"""Torch spreads a longer row over the cores, so such rows are added one by one."""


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
        if updates.shape[1] > LONG_UPDATE:
            super().add_many(keys, places, updates, weights, losses)
            return
        sums, rows = self._sums_for(updates).numpy(), updates.numpy()
        for place in set(places.tolist()):
            own, key = places == place, keys[place]
            chosen, factors = (rows, weights) if own.all() else (rows[own], weights[own])
            sums[self.keys.index(key)] += np.einsum("i,ij->j", factors, chosen)  # widens as it goes
            self._weights[key] += float(factors.sum())

    def result(self, keys: list[str]) -> Tensor:
        assert self._sums is not None
        sums = self._sums if keys == self.keys else self._sums[list(map(self.keys.index, keys))]
        return sums.div_(sums.new_tensor([self._weights[key] for key in keys])[:, None])

    def _sums_for(self, updates: Tensor) -> Tensor:
        if self._sums is None:
            import torch

            self._sums = torch.zeros(len(self.keys), updates.shape[1], dtype=torch.float64)
        return self._sums
