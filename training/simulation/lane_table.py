"""Many clients' lanes as arrays, and the stacks that they fall into."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap

import numpy as np
import torch
from torch import Tensor

from fedpareto.data.rows import Index, Rows
from fedpareto.training.engine.lanes import Lane, Recipe
from fedpareto.training.engine.stack import Stack
from fedpareto.training.holdings import Floats, distinct

from .population import Population
from .row_sets import Batches


def runs_of(numbers: Index) -> Iterator[slice]:
    """Yield the stretches of equal numbers."""
    ends = (numbers[1:] != numbers[:-1]).nonzero()[0] + 1
    return starmap(slice, pairwise([0, *ends.tolist(), len(numbers)]))


@dataclass(frozen=True, kw_only=True)
class LaneTable:
    """Lanes that need not fit one stack. The fields that `Stack` has too mean the same.

    `owners` gives each lane's client in the population, and `sets` its place in `batches`.
    `shifts` may have rows for the first lanes only, and the others then have no shift.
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
    pulls: Floats | None = None
    shifts: Tensor | None = None

    def groups(self, *, pooled: bool = False) -> Iterator[Index]:
        """Yield the lanes of each stack, in rising order.

        `pooled` lanes hold no model. They go by recipe, so that a stack has few objectives.
        """
        population, trainer = self.population, self.population.trainer
        numbers: dict[object, int] = {}
        stack_keys = [numbers.setdefault(trainer.stack_key(r), len(numbers)) for r in self.recipes]
        widths = self.batches.widths[self.sets]
        width_classes = trainer.width_classes(population.measuring, widths)
        keys = width_classes * len(numbers) + np.array(stack_keys)[self.follows]
        order = np.lexsort([self.follows, keys]) if pooled else keys.argsort(kind="stable")
        for stretch in runs_of(keys[order]):
            lanes = order[stretch]
            yield from trainer.in_stacks(
                lanes,
                width=int(widths[lanes].max()),
                store=population.sets.store,
                copies=0 if pooled else self.recipe(lanes[0]).copies,
            )

    def recipe(self, lane: int) -> Recipe:
        recipe: Recipe = self.recipes[self.follows[lane]]
        return recipe

    def stack(self, lanes: Index) -> Stack:
        population = self.population
        used, follows = distinct(self.follows[lanes])
        pulls = None if self.pulls is None else self.pulls[lanes]
        draws = population.trainer.draws(self.recipe(lanes[0]))
        needs_seeds = draws or population.site.job.model.drops
        return Stack(
            recipes=[self.recipes[at] for at in used],
            follows=follows,
            models=self.models,
            starts=self.starts[lanes],
            buffers=torch.zeros(len(lanes), 0),
            stores=[(population.sets.store, len(lanes))],
            batches=self.batches.padded(self.sets[lanes]),
            sizes=self.batches.widths[self.sets[lanes]],
            seeds=list(map(self._seed, lanes)) if needs_seeds else [],
            anchor=self.anchor if pulls is not None and pulls.any() else None,
            pulls=pulls,
            shifts=self._shifts(lanes),
        )

    def lane(self, at: int) -> Lane:
        """Take one lane out, to run it by itself."""
        stack = self.stack(np.array([at]))
        batches = stack.batches[:, 0]
        return Lane(
            stack.recipe,
            parameters=self.models[self.starts[at]],
            buffers=stack.buffers[0],
            rows=Rows(self.population.sets.store, batches.ravel()),
            batches=np.arange(batches.size).reshape(batches.shape),
            client_seed=self._client_seed(at),
            anchor=stack.anchor,
            pull=0.0 if stack.pulls is None else float(stack.pulls[0]),
            shift=None if stack.shifts is None else stack.shifts[0],
            client=self.population.names[self.owners[at]],
        )

    def _client_seed(self, lane: int) -> tuple[int | str, ...]:
        name = self.population.names[self.owners[lane]]
        return self.population.site.job.seed, self.round, name

    def _seed(self, lane: int) -> tuple[int | str, ...]:
        return *self._client_seed(lane), *self.recipe(lane).objectives

    def _shifts(self, lanes: Index) -> Tensor | None:
        if self.shifts is None or lanes[0] >= len(self.shifts):
            return None
        shifted = torch.from_numpy(lanes[lanes < len(self.shifts)])
        shifts = self.shifts.new_zeros(len(lanes), self.shifts.shape[1])
        shifts[: len(shifted)] = self.shifts[shifted]
        return shifts
