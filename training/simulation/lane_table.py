"""Many clients' lanes as arrays, and the stacks that they fall into."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, starmap

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedpareto.data.rows import Index
from fedpareto.training.engine.lanes import Recipe
from fedpareto.training.engine.stack import Stack

from .population import Population
from .row_sets import Batches


def runs_of(numbers: Index) -> Iterator[slice]:
    """Yield the stretches of equal numbers."""
    ends = (numbers[1:] != numbers[:-1]).nonzero()[0] + 1
    return starmap(slice, pairwise([0, *ends.tolist(), len(numbers)]))


def distinct(numbers: Index) -> tuple[Index, Index]:
    """`np.unique` with its inverse, for small natural numbers, at a fraction of the cost."""
    used = np.bincount(numbers).nonzero()[0]
    return used, used.searchsorted(numbers)


@dataclass(frozen=True)
class LaneTable:
    """Lanes of any kinship. The fields that `Stack` has too mean the same.

    `owners` gives each lane's client in the population, and `sets` its place in `batches`.
    """

    population: Population
    round: int
    owners: Index
    recipes: Sequence[Recipe]
    follows: Index
    batches: Batches
    sets: Index
    models: Tensor
    starts: Index
    anchor: Tensor | None = None
    pulls: NDArray[np.float64] | None = None

    def then(self, other: "LaneTable") -> "LaneTable":
        """Put the other's lanes after these. Its models must begin with these lanes' own."""
        assert other.pulls is not None
        return replace(
            other,
            owners=np.concatenate([self.owners, other.owners]),
            recipes=[*self.recipes, *other.recipes],
            follows=np.concatenate([self.follows, other.follows + len(self.recipes)]),
            sets=np.concatenate([self.sets, other.sets]),
            starts=np.concatenate([self.starts, other.starts]),
            pulls=np.concatenate([np.zeros(len(self.owners)), other.pulls]),
        )

    def groups(self, *, pooled: bool = False) -> Iterator[Index]:
        """Yield the lanes of each stack. `pooled` lanes hold no copy of the model."""
        population, trainer = self.population, self.population.trainer
        kinds: dict[object, int] = {}
        kins = np.array([kinds.setdefault(trainer.stack_key(r), len(kinds)) for r in self.recipes])
        widths = self.batches.widths[self.sets]
        keys = trainer.width_classes(population.measuring, widths) * len(kinds) + kins[self.follows]
        order = keys.argsort(kind="stable")
        for kindred in map(order.__getitem__, runs_of(keys[order])):
            width = int(widths[kindred].max())
            copies = 0 if pooled else 1 + self.recipes[self.follows[kindred[0]]].sum_gradients
            yield from trainer.in_stacks(kindred, width, population.sets.store, copies)

    def stack(self, lanes: Index) -> Stack:
        population, job = self.population, self.population.site.job
        used, follows = distinct(self.follows[lanes])
        recipes, seeds = [self.recipes[at] for at in used], []
        if job.model.drops:
            pairs = zip(population.names[self.owners[lanes]], follows, strict=True)
            seeds = [(job.seed, self.round, name, *recipes[at].objectives) for name, at in pairs]
        pulls = None if self.pulls is None else self.pulls[lanes]
        return Stack(
            recipes,
            follows,
            self.models,
            self.starts[lanes],
            population.clients[0].join.buffers,
            [(population.sets.store, len(lanes))],
            self.batches.padded(self.sets[lanes]),
            self.batches.widths[self.sets[lanes]],
            seeds,
            self.anchor if pulls is not None and pulls.any() else None,
            pulls,
        )
