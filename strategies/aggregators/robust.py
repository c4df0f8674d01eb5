"""Robust averages of n updates, one per row, of which `corrupt` are assumed corrupt."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


def median(updates: Tensor, corrupt: int, losses: Tensor) -> Tensor:
    """By coordinate (Yin et al., ICML 2018)."""
    return trimmed_mean(updates, (len(updates) - 1) // 2, losses)


def trimmed_mean(updates: Tensor, corrupt: int, losses: Tensor) -> Tensor:
    """By coordinate, without the `corrupt` highest and lowest (Yin et al., ICML 2018)."""
    ordered = updates.sort(0).values
    return ordered[corrupt : len(updates) - corrupt].mean(0, dtype=torch.float64)


def clip(updates: Tensor, corrupt: int, losses: Tensor) -> Tensor:
    """The mean, after cutting every update to the median norm."""
    norms = _norms(updates)
    factors = torch.where(norms > 0, norms.quantile(0.5) / norms, 1).clamp(max=1)
    return factors @ updates.double() / len(updates)


def krum(updates: Tensor, corrupt: int, losses: Tensor) -> Tensor:
    """The update that is closest to its n − f − 2 nearest (Blanchard et al., NeurIPS 2017)."""
    return updates[_krum_order(updates, corrupt)[0]].double()


def multi_krum(updates: Tensor, corrupt: int, losses: Tensor) -> Tensor:
    """The mean of the n − f updates that Krum ranks best."""
    return _mean_without_last(updates, _krum_order(updates, corrupt), corrupt)


def k_norm(updates: Tensor, corrupt: int, losses: Tensor) -> Tensor:
    """The mean without the f longest updates."""
    return _mean_without_last(updates, _norms(updates).argsort(stable=True), corrupt)


def k_loss(updates: Tensor, corrupt: int, losses: Tensor) -> Tensor:
    """The one update whose client has the (f + 1)-th largest loss."""
    return updates[losses.argsort(descending=True, stable=True)[corrupt]].double()


@dataclass(frozen=True)
class Robust:
    """An aggregator that needs 2f + `margin` replies to withstand f corrupt ones."""

    combine: Callable[[Tensor, int, Tensor], Tensor]
    margin: int = 1


ROBUST = {
    "median": Robust(median),
    "trimmed-mean": Robust(trimmed_mean),
    "clip": Robust(clip),
    "krum": Robust(krum, margin=3),
    "multi-krum": Robust(multi_krum, margin=3),
    "k-norm": Robust(k_norm),
    "k-loss": Robust(k_loss),
}


def _norms(updates: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(updates, dim=1, dtype=torch.float64)
    return norms


def _krum_order(updates: Tensor, corrupt: int) -> Tensor:
    rows = updates.double()
    distances = torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist").square()
    neighbours = max(len(rows) - corrupt - 2, 1)
    return distances.sort(1).values[:, 1 : neighbours + 1].sum(1).argsort(stable=True)


def _mean_without_last(updates: Tensor, order: Tensor, dropped: int) -> Tensor:
    return updates[order[: len(order) - dropped]].mean(0, dtype=torch.float64)
