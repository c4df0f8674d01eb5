"""One average per objective, over the clients that hold it."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from .robust import ROBUST

log = logging.getLogger(__name__)


class Averager:
    """The mean folds each reply into float64 sums; the robust averages must keep them all."""

    def __init__(self, keys: Sequence[str], aggregator: str, assumed_corrupt: float = 0) -> None:
        self._keys = list(keys)
        self._aggregator = aggregator
        self._assumed_corrupt = assumed_corrupt
        self._sums = torch.zeros(0)
        self._weights = dict.fromkeys(keys, 0.0)
        self._kept: dict[str, list[tuple[Tensor, float]]] = {key: [] for key in keys}

    def add(
        self, keys: list[str], updates: Tensor, weights: Sequence[float], losses: Sequence[float]
    ) -> None:
        """Take one client's updates: a row for each of its keys."""
        for key, weight in zip(keys, weights, strict=True):
            self._weights[key] += weight
        if self._aggregator != "mean":
            for key, update, loss in zip(keys, updates, losses, strict=True):
                self._kept[key].append((update, loss))
            return
        if not len(self._sums):
            self._sums = torch.zeros(len(self._keys), updates.shape[1], dtype=torch.float64)
        if keys == self._keys and len(set(weights)) == 1:
            self._sums.add_(updates, alpha=weights[0])
            return
        for key, update, weight in zip(keys, updates, weights, strict=True):
            self._sums[self._keys.index(key)].add_(update, alpha=weight)

    def result(self) -> tuple[list[str], Tensor]:
        """Return the keys that somebody answered for, and their averages, one per row."""
        answered = [key for key in self._keys if self._weights[key]]
        if self._aggregator != "mean":
            return answered, torch.stack([self._robust(key) for key in answered])
        totals = torch.tensor([self._weights[key] for key in answered], dtype=torch.float64)
        sums = self._sums[[self._keys.index(key) for key in answered]]
        return answered, sums.div_(totals[:, None])

    def _robust(self, key: str) -> Tensor:
        robust = ROBUST[self._aggregator]
        updates, losses = zip(*self._kept[key], strict=True)
        count = len(updates)
        assumed = max(int(self._assumed_corrupt * count + 1e-9), self._assumed_corrupt > 0)
        bearable = max((count - robust.margin) // 2, 0)
        if assumed > bearable:
            log.warning(
                "Aggregator %s needs %d replies to withstand %d corrupt, and %s got only %d: "
                "it has no such guarantee.",
                *(self._aggregator, 2 * assumed + robust.margin, assumed, key, count),
            )
        return robust.combine(torch.stack(updates), min(assumed, bearable), torch.tensor(losses))
