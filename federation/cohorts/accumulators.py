"""Folding a round's updates into one average for each key."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.tensors import Tensor

LONG_UPDATE = 2**15
"""Torch spreads a longer row over the cores, so such rows are added one by one."""


class Accumulator(ABC):
    """Takes a round's updates one client at a time, and gives one average for each key.

    With `by_rows`, a client's weight is its rows. With `robust`, losses and buffers are medians.
    """

    def __init__(self, keys: Sequence[str], by_rows: bool = False, robust: bool = False) -> None:
        self.keys = list(keys)
        self.by_rows = by_rows
        self.robust = robust
        self.warnings: list[str] = []

    @abstractmethod
    def add(
        self, keys: list[str], updates: Tensor, weights: list[float], losses: list[float]
    ) -> None:
        """Take one client's updates: a row for each of its keys."""

    def add_many(
        self,
        keys: Sequence[str],
        places: NDArray[np.int64],
        updates: Tensor,
        weights: NDArray[np.float64],
        losses: NDArray[np.float64],
    ) -> None:
        """Take many clients' updates, in their order. `places` gives each row's among `keys`."""
        rows = zip(places, updates, weights.tolist(), losses.tolist(), strict=True)
        for place, update, weight, loss in rows:
            self.add([keys[place]], update[None], [weight], [loss])

    @abstractmethod
    def result(self, keys: list[str]) -> Tensor:
        """Return a float64 row for each of the keys that somebody answered for."""

    def partial(self) -> "Accumulator":
        """Return an empty accumulator that another process can fill, and this one can `merge`."""
        return Relay(self.keys, self.by_rows)

    def merge(self, partial: "Accumulator") -> None:
        """Take what a `partial` accumulator has taken."""
        assert isinstance(partial, Relay)
        for arguments in partial.taken:
            self.add_many(*arguments)


class Relay(Accumulator):
    """Only carries updates, as the arguments of `add_many`, to an accumulator that needs each."""

    def __init__(self, keys: Sequence[str], by_rows: bool) -> None:
        super().__init__(keys, by_rows)
        self.taken: list[tuple[Any, ...]] = []

    def add(
        self, keys: list[str], updates: Tensor, weights: list[float], losses: list[float]
    ) -> None:
        self.add_many(keys, np.arange(len(keys)), updates, np.array(weights), np.array(losses))

    def add_many(
        self,
        keys: Sequence[str],
        places: NDArray[np.int64],
        updates: Tensor,
        weights: NDArray[np.float64],
        losses: NDArray[np.float64],
    ) -> None:
        self.taken.append((keys, places, updates, weights, losses))

    def result(self, keys: list[str]) -> Tensor:
        raise TypeError("A relay has no result of its own: merge it.")


@dataclass(frozen=True)
class Replies:
    """One key's n updates as rows, with their clients' weights and losses, and a place to warn."""

    key: str
    updates: Tensor
    weights: Tensor
    losses: Tensor
    warnings: list[str]


class KeepsReplies(Accumulator):
    """Holds every update until the round's end, and then hands each key's to `combine`."""

    def __init__(
        self,
        keys: Sequence[str],
        by_rows: bool,
        combine: Callable[[Replies], Tensor],
        robust: bool = False,
    ) -> None:
        super().__init__(keys, by_rows, robust)
        self._combine = combine
        self._kept: dict[str, list[tuple[Tensor, NDArray[np.float64]]]] = {key: [] for key in keys}

    def add(
        self, keys: list[str], updates: Tensor, weights: list[float], losses: list[float]
    ) -> None:
        for key, update, weight, loss in zip(keys, updates, weights, losses, strict=True):
            self._kept[key].append((update[None], np.array([[weight], [loss]], float)))

    def add_many(
        self,
        keys: Sequence[str],
        places: NDArray[np.int64],
        updates: Tensor,
        weights: NDArray[np.float64],
        losses: NDArray[np.float64],
    ) -> None:
        for place in np.unique(places):
            rows = np.flatnonzero(places == place)
            self._kept[keys[place]].append((updates[rows], np.stack([weights, losses])[:, rows]))

    def result(self, keys: list[str]) -> Tensor:
        import torch

        rows = []
        for key in keys:
            updates, figures = zip(*self._kept[key], strict=True)
            weights, losses = torch.from_numpy(np.concatenate(figures, 1))
            replies = Replies(key, torch.cat(updates), weights, losses, self.warnings)
            rows.append(self._combine(replies).double())
        return torch.stack(rows)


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

    def partial(self) -> "RunningMean":
        return RunningMean(self.keys, self.by_rows)

    def merge(self, partial: Accumulator) -> None:
        assert isinstance(partial, RunningMean)
        if partial._sums is None:
            return
        self._sums_for(partial._sums).add_(partial._sums)
        for key, weight in partial._weights.items():
            self._weights[key] += weight

    def _sums_for(self, updates: Tensor) -> Tensor:
        if self._sums is None:
            import torch

            self._sums = torch.zeros(len(self.keys), updates.shape[1], dtype=torch.float64)
        return self._sums


def median(updates: Tensor) -> Tensor:
    return trimmed_mean(updates, (len(updates) - 1) // 2)


def trimmed_mean(updates: Tensor, f: int) -> Tensor:
    return updates.sort(0).values[f : len(updates) - f].double().mean(0)


def for_buffers(updates: Accumulator, key: str) -> Accumulator:
    """Return what averages the buffers: a median, if the updates' average is robust."""
    if updates.robust:
        return KeepsReplies([key], False, lambda replies: median(replies.updates))
    return RunningMean([key])
