"""The plain mean."""

from collections.abc import Sequence

from fedpareto.core.tensors import Tensor

from .base import Accumulator, Aggregator, Average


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
        if self._sums is None:
            self._sums = updates.new_zeros(()).double().new_zeros(len(self.keys), updates.shape[1])
        for key, weight in zip(keys, weights, strict=True):
            self._weights[key] += weight
        if keys == self.keys and len(set(weights)) == 1:
            self._sums.add_(updates, alpha=weights[0])
            return
        for key, update, weight in zip(keys, updates, weights, strict=True):
            self._sums[self.keys.index(key)].add_(update, alpha=weight)

    def result(self, keys: list[str]) -> Tensor:
        assert self._sums is not None
        sums = self._sums if keys == self.keys else self._sums[list(map(self.keys.index, keys))]
        return sums.div_(sums.new_tensor([self._weights[key] for key in keys])[:, None])
