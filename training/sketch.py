"""The count-sketch (Charikar, Chen and Farach-Colton, 2002) that all clients share in a round."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedpareto.core.seeds import generator


@dataclass(frozen=True)
class Sketcher:
    """Adds each parameter, with a random sign, into one of `size` buckets.

    Sketches are linear and keep inner products in expectation.
    """

    size: int
    buckets: Tensor
    signs: Tensor

    @classmethod
    def draw(cls, seed: int, round: int, size: int, task_specific: Tensor) -> "Sketcher":
        """Draw a round's buckets. `task_specific` flags what stays out of the Gram matrix."""
        rng = generator(seed, "sketch", round)
        shared = shared_buckets(size, bool(task_specific.any()))
        draws = torch.from_numpy(rng.integers(2**40, size=len(task_specific)))
        buckets = torch.where(task_specific, shared + draws % max(size - shared, 1), draws % shared)
        return cls(
            size, buckets, torch.from_numpy(rng.integers(2, size=len(task_specific)) * 2.0 - 1)
        )

    def __call__(self, updates: Tensor) -> Tensor:
        """Sketch all rows at once. What counts negatively is first summed in buckets of its own."""
        places = (self.buckets + self.size * (self.signs < 0)).expand(len(updates), -1)
        sums = updates.new_zeros(len(updates), 2 * self.size).scatter_add_(1, places, updates)
        return sums[:, : self.size] - sums[:, self.size :]


def shared_buckets(size: int, any_task_specific: bool) -> int:
    """How many leading buckets hold shared parameters; the rest measure the objectives' own."""
    return size - size // 16 if any_task_specific else size
