"""The units that differential privacy protects: rows, or patients with all their rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.protocol.work import MARGIN
from fedpareto.data.rows import Index, Rows

from .noise import SecretNoise

PIECE_NUMBERS = 2**22


@dataclass(frozen=True)
class Units:
    """Rows of a store, unit after unit, and how many rows each unit has."""

    index: Index
    sizes: Index

    @classmethod
    def of(cls, rows: Rows) -> "Units":
        order = np.argsort(people := rows.people, kind="stable")
        return cls(rows.index[order], np.unique(people, return_counts=True)[1])

    @property
    def are_rows(self) -> bool:
        return len(self.index) == len(self.sizes)

    def sample(self, rate: float, noise: SecretNoise) -> "Units":
        """Toss a coin for each unit."""
        return self.where(noise.uniform(len(self.sizes)) < rate)

    def where(self, chosen: np.ndarray) -> "Units":
        """Keep the units whose flag is set."""
        rows = chosen if self.are_rows else chosen.repeat(self.sizes)
        return Units(self.index[rows], self.sizes[chosen])

    def by_size(self) -> "Units":
        """Put the units in the order of their sizes."""
        if self.are_rows:
            return self
        order = np.argsort(self.sizes.repeat(self.sizes), kind="stable")
        return Units(self.index[order], np.sort(self.sizes))

    def pieces(self, most_rows: int) -> Iterator["Units"]:
        """Yield whole units with at most so many rows together, or a larger unit by itself."""
        ends = self.sizes.cumsum()
        first = 0
        while first < len(self.sizes):
            start = ends[first] - self.sizes[first]
            last = max(int(ends.searchsorted(start + most_rows, side="right")), first + 1)
            yield Units(self.index[start : ends[last - 1]], self.sizes[first:last])
            first = last

    def runs(self) -> Iterator[tuple[int, slice]]:
        """Yield each run of units of one size: that size, and the places of their rows."""
        start = 0
        for size, run in groupby(self.sizes.tolist()):
            end = start + size * len(list(run))
            yield size, slice(start, end)
            start = end

    def means(self, vectors_of: Callable[[Index], Tensor], cost: int) -> Iterator[Tensor]:
        """Yield the mean of each unit's rows' vectors, in pieces. A row takes `cost` numbers."""
        most, ends = max(PIECE_NUMBERS // cost, 1), np.r_[0, self.sizes.cumsum()]
        for first in range(0, len(self.sizes), most):
            sizes = self.sizes[first : first + most]
            index = self.index[ends[first] : ends[first + len(sizes)]]
            if self.are_rows:
                yield vectors_of(index).double()
                continue
            owners, totals = torch.from_numpy(np.arange(len(sizes)).repeat(sizes)), None
            for start in range(0, len(index), most):
                vectors = vectors_of(index[start : start + most]).double()
                if totals is None:
                    totals = vectors.new_zeros(len(sizes), vectors.shape[1])
                totals.index_add_(0, owners[start : start + most].to(totals.device), vectors)
            assert totals is not None
            yield totals / totals.new_tensor(sizes)[:, None]


def clip_factors(norms: Tensor, bound: float) -> Tensor:
    """Return what shortens each vector to the bound; 0 for one that is not finite."""
    return (MARGIN * bound / norms).clamp(max=1).nan_to_num(0)


def clipped_sum(vectors: Tensor, bound: float) -> Tensor:
    factors = clip_factors(torch.linalg.vector_norm(vectors, dim=1), bound)
    return factors @ vectors.nan_to_num(0, 0, 0)
