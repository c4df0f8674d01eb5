"""What every aggregator is, and the accumulator that serves it for one round."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.settings.parts import Part
from fedpareto.core.tensors import Tensor

Average = Literal["clients", "rows"]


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


class Aggregator(Part):
    """A way to average updates. A `linear` one needs only sums, so it also works on sketches."""

    linear: ClassVar[bool] = False
    reads_losses: ClassVar[bool] = False

    @abstractmethod
    def accumulator(self, keys: Sequence[str]) -> Accumulator: ...

    @property
    def by_rows(self) -> bool:
        return self.accumulator([]).by_rows
