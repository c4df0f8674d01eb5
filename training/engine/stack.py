"""A stack is many lanes as arrays, which train in one batched computation."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpareto.data.rows import Index, Store

from .corrections import Corrections
from .lanes import Lane, Recipe


@dataclass(frozen=True, kw_only=True)
class Stack:
    """Lanes that take the same number of steps at the same rate.

    Attributes:
        recipes: Only the lanes of a dense model may have more than one between them.
        follows: Each lane's place in `recipes`.
        models: Vectors of parameters, a row each.
        starts: Each lane's row in `models`.
        buffers: Each lane's vector of buffers, a row each.
        stores: Each store, with how many neighbouring lanes take their rows from it.
        batches: Rows of the stores, by step and lane. A single step stands for all.
        sizes: The rows in each lane's batch. The rest is padding, which counts for nothing.
        seeds: Each lane's. Where nothing draws random numbers, none are needed.
        anchor: Where each step pulls the lanes, each by its entry in `pulls`.
        shifts: What each step adds to each lane's gradient, a row each.
    """

    recipes: Sequence[Recipe]
    follows: Index
    models: Tensor
    starts: Index
    buffers: Tensor
    stores: Sequence[tuple[Store, int]]
    batches: Index
    sizes: Index
    seeds: Sequence[tuple[int | str, ...]] = ()
    anchor: Tensor | None = None
    pulls: NDArray[np.float64] | None = None
    shifts: Tensor | None = None

    @classmethod
    def of(cls, lanes: Sequence[Lane]) -> Self:
        recipes = {recipe: at for at, recipe in enumerate({lane.recipe: 0 for lane in lanes})}
        models = {id(lane.parameters): lane.parameters for lane in lanes}
        places = {key: at for at, key in enumerate(models)}
        sizes = np.array([lane.batches.shape[1] for lane in lanes])
        steps = max(len(lane.batches) for lane in lanes)
        batches = np.empty((steps, len(lanes), sizes.max()), np.int64)
        for at, (lane, size) in enumerate(zip(lanes, sizes, strict=True)):
            batches[:, at, :size] = lane.rows.index[lane.batches]
            batches[:, at, size:] = lane.rows.index[0]
        stores = itertools.groupby(lane.rows.store for lane in lanes)
        return cls(
            recipes=list(recipes),
            follows=np.array([recipes[lane.recipe] for lane in lanes]),
            models=as_rows(list(models.values())),
            starts=np.array([places[id(lane.parameters)] for lane in lanes]),
            buffers=as_rows([lane.buffers for lane in lanes]),
            stores=[(store, len(list(run))) for store, run in stores],
            batches=batches,
            sizes=sizes,
            seeds=[lane.seed for lane in lanes],
            anchor=next((lane.anchor for lane in lanes if lane.anchor is not None), None),
            pulls=np.array([lane.pull for lane in lanes]),
            shifts=_shifts_of(lanes),
        )

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def recipe(self) -> Recipe:
        return self.recipes[0]

    def copies(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Return each lane's own copy of a stretch of its parameters."""
        return self.models[:, start:stop].index_select(0, torch.from_numpy(self.starts))

    def corrections(self, as_tensors: Callable[[Tensor], list[Tensor]]) -> Corrections:
        """`as_tensors` lays rows like the parameters out as the tensors that the stack trains."""
        shifts = [] if self.shifts is None else as_tensors(self.shifts)
        if self.anchor is None or self.pulls is None:
            return Corrections(shifts=shifts)
        anchors = as_tensors(self.anchor[None])
        by_lane = torch.from_numpy(self.pulls).to(anchors[0])
        pulls = [by_lane.view(-1, *[1] * (anchor.dim() - 1)) for anchor in anchors]
        unpulled = int((self.pulls != 0).argmax())
        return Corrections(anchors=anchors, pulls=pulls, shifts=shifts, unpulled=unpulled)


def as_rows(vectors: Sequence[Tensor]) -> Tensor:
    """Stack vectors. A single one may be large, and is not copied."""
    return vectors[0][None] if len(vectors) == 1 else torch.stack(list(vectors))


def _shifts_of(lanes: Sequence[Lane]) -> Tensor | None:
    if all(lane.shift is None for lane in lanes):
        return None
    zero = torch.zeros_like(lanes[0].parameters)
    return as_rows([zero if lane.shift is None else lane.shift for lane in lanes])


@dataclass(frozen=True)
class Trained:
    """What a stack comes to, with a row for each lane, and still on the device.

    The `parts`, side by side, are the summed gradients or the final parameters. `losses` are
    those of the first step, with a column for each of the task's objectives. A dense model has no
    `buffers`.
    """

    parts: Sequence[Tensor]
    losses: Tensor
    buffers: Tensor | None = None

    def vectors(self) -> Tensor:
        return torch.cat([*self.parts], 1)

    def write(self, lanes: slice, into: Tensor, rows: Index) -> None:
        """Copy some lanes' vectors to these rows of a tensor on the CPU."""
        targets = into.split_with_sizes([part.shape[1] for part in self.parts], 1)
        for target, part in zip(targets, self.parts, strict=True):
            target.index_put_([torch.from_numpy(rows)], part[lanes].cpu())
