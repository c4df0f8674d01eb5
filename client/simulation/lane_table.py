"""Many clients' lanes as arrays, and the stacks that they fall into."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedpareto.data.rows import Index

from ..training.lanes import Recipe
from ..training.stack import Stack
from .population import Population
from .row_sets import Batches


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

    def groups(self, *, pooled: bool = False) -> Iterator[Index]:
        """Yield the lanes of each stack. `pooled` lanes hold no copy of the model."""
        population, trainer = self.population, self.population.trainer
        kinds: dict[object, int] = {}
        kins = np.array([kinds.setdefault(trainer.kinship(r), len(kinds)) for r in self.recipes])
        widths = self.batches.widths[self.sets]
        keys = trainer.width_classes(population.measuring, widths) * len(kinds) + kins[self.follows]
        order = keys.argsort(kind="stable")
        for kindred in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            width = int(widths[kindred].max())
            yield from trainer.in_stacks(kindred, width, population.sets.store, pooled=pooled)

    def stack(self, lanes: Index) -> Stack:
        population, job = self.population, self.population.site.job
        used, follows = np.unique(self.follows[lanes], return_inverse=True)
        recipes, seeds = [self.recipes[at] for at in used], []
        if job.model.drops:
            pairs = zip(population.names[self.owners[lanes]], follows, strict=True)
            seeds = [(job.seed, self.round, name, *recipes[at].objectives) for name, at in pairs]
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
            self.anchor,
            None if self.pulls is None else self.pulls[lanes],
        )
