"""Robust averages of n updates, one per row, of which f are assumed corrupt."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from fedpareto.core.settings.values import Share
from fedpareto.core.tensors import Tensor
from fedpareto.federation.cohorts.accumulators import (
    Accumulator,
    KeepsReplies,
    Replies,
    median,
    trimmed_mean,
)

from .base import Aggregator


class Robust(Aggregator):
    """An aggregator that needs 2f + `margin` replies to withstand f corrupt ones."""

    margin: ClassVar[int] = 1
    assumed_corrupt: Share | None = None

    @abstractmethod
    def combine(self, updates: Tensor, f: int, losses: Tensor) -> Tensor: ...

    @property
    def share(self) -> float:
        if self.assumed_corrupt is not None:
            return self.assumed_corrupt
        return (self.experiment.attack and self.experiment.attack.fraction) or 0.2

    def derived(self) -> dict[str, Any]:
        return {"assumed_corrupt": self.share}

    def accumulator(self, keys: Sequence[str]) -> Accumulator:
        return KeepsReplies(keys, False, self._withstand, robust=True)

    def _withstand(self, replies: Replies) -> Tensor:
        count = len(replies.updates)
        assumed = max(int(self.share * count + 1e-9), int(self.share > 0))
        bearable = max((count - self.margin) // 2, 0)
        if assumed > bearable:
            replies.warnings.append(
                f"{self.label.capitalize()} needs {2 * assumed + self.margin} replies to withstand "
                f"{assumed} corrupt, and {replies.key} got only {count}: it has no such guarantee."
            )
        return self.combine(replies.updates, min(assumed, bearable), replies.losses)


class Median(Robust):
    """By coordinate (Yin et al., ICML 2018)."""

    def combine(self, updates: Tensor, f: int, losses: Tensor) -> Tensor:
        return median(updates)


class TrimmedMean(Robust):
    """By coordinate, without the f highest and the f lowest (Yin et al., ICML 2018)."""

    def combine(self, updates: Tensor, f: int, losses: Tensor) -> Tensor:
        return trimmed_mean(updates, f)


class Clip(Robust):
    """The mean, after cutting every update to the median norm."""

    def combine(self, updates: Tensor, f: int, losses: Tensor) -> Tensor:
        norms = _norms(updates)
        factors = (norms.quantile(0.5) / norms).where(norms > 0, 1).clamp(max=1)
        return factors @ updates.double() / len(updates)


class Krum(Robust):
    """The update that is closest to its n − f − 2 nearest (Blanchard et al., NeurIPS 2017)."""

    margin = 3

    def combine(self, updates: Tensor, f: int, losses: Tensor) -> Tensor:
        return updates[_krum_order(updates, f)[0]]


class MultiKrum(Krum):
    """The mean of the n − f updates that Krum ranks best."""

    def combine(self, updates: Tensor, f: int, losses: Tensor) -> Tensor:
        return updates[_krum_order(updates, f)[: len(updates) - f]].double().mean(0)


class KNorm(Robust):
    """The mean without the f longest updates."""

    def combine(self, updates: Tensor, f: int, losses: Tensor) -> Tensor:
        return updates[_norms(updates).argsort(stable=True)[: len(updates) - f]].double().mean(0)


class KLoss(Robust):
    """The one update whose client has the (f + 1)-th largest loss."""

    reads_losses = True

    def combine(self, updates: Tensor, f: int, losses: Tensor) -> Tensor:
        return updates[losses.argsort(descending=True, stable=True)[f]]


def _norms(updates: Tensor) -> Tensor:
    norms: Tensor = updates.double().norm(dim=1)
    return norms


def _krum_order(updates: Tensor, f: int) -> Tensor:
    import torch

    rows = updates.double()
    distances = torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist").square()
    neighbours = max(len(rows) - f - 2, 1)
    return distances.sort(1).values[:, 1 : neighbours + 1].sum(1).argsort(stable=True)
