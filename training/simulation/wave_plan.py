"""The batches and lanes of some clients in one round: `Client.plan`, on arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import accumulate, pairwise, starmap

import numpy as np
from torch import Tensor

from fedpareto.core.protocol.messages import Train
from fedpareto.data.rows import Index
from fedpareto.objectives.offsets import Floats
from fedpareto.training.client import Client, recipe_of
from fedpareto.training.engine.lanes import Recipe
from fedpareto.training.engine.runners import run_stacked

from .lane_table import LaneTable, distinct
from .personal_models import GLOBAL
from .population import Kinds, Population
from .row_sets import TRAIN


@dataclass(frozen=True)
class Asked:
    """What differs between the clients' requests, with a row for each client.

    `rounds` has the accepted one, and then those to keep, or 0. `weights` says how much a client
    counts in each objective's mean.
    """

    clients: Index
    batch_sizes: Index
    rounds: Index
    weights: Floats

    def __getitem__(self, chosen: slice) -> "Asked":
        return Asked(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def widths(self, population: Population, request: Train) -> Index:
        """Return the rows in each client's batches."""
        rows: Index = population.rows[self.clients]
        sizes = np.maximum(self.batch_sizes, population.site.job.local.batch_size)
        return rows if request.full_batch else np.minimum(rows, sizes, out=sizes)


class WavePlan:
    """Draws a wave's batches, and lays out its lanes. An owner is a client's place in the wave.

    `apart` flags the clients that must answer by themselves, as they do on the other back ends.
    """

    def __init__(self, population: Population, request: Train, asked: Asked) -> None:
        self.population, self.request, self.asked = population, request, asked
        self.clients = clients = asked.clients
        self.held = population.held[clients]
        self.apart = np.zeros(len(clients), bool)
        sets = population.sets.ids[clients]
        needed = np.zeros(sets.shape, bool)
        needed[:, :TRAIN] = self.held & request.by_objective
        needed[:, TRAIN] = request.personal or not request.by_objective
        self._sets, firsts = np.unique(sets[needed], return_index=True)
        owners = np.nonzero(needed)[0][firsts]
        self._batches = population.sets.draw(
            self._sets,
            asked.widths(population, request)[owners],
            request.steps,
            (population.site.job.seed, request.round),
            population.names[clients[owners]].tolist(),
        )

    def objective_lanes(self, owners: Index, objectives: Index) -> LaneTable:
        """Each of these lanes sums the gradients of one objective."""
        names = self.population.objectives
        recipes = [recipe_of(self.request, (name,), sum_gradients=True) for name in names]
        return self._table(owners, objectives, recipes, objectives)

    def client_lanes(
        self, owners: Index, kinds: Kinds, recipe: Callable[[Client], Recipe]
    ) -> LaneTable:
        """Each of these lanes trains on all its owner's objectives. Those of a kind do it alike."""
        used, follows = distinct(kinds.of[self.clients[owners]])
        recipes = [recipe(self.population.clients[at]) for at in kinds.examples[used]]
        return self._table(owners, TRAIN, recipes, follows)

    def train(self, table: LaneTable, targets: Sequence[tuple[Tensor, Index]]) -> Floats:
        """Train the lanes, and return their first losses.

        The first lanes' vectors go to the rows that the first target names, and so on.
        """
        runtime, jobs = self.population.runtime, []
        losses = np.zeros((len(table.owners), len(self.population.objectives)))
        ends = list(accumulate((len(rows) for _, rows in targets), initial=0))

        def job(lanes: Index) -> None:
            trained = run_stacked(runtime, table.stack(lanes))
            losses[lanes] = trained.losses.cpu().numpy()
            stretches = starmap(slice, pairwise(lanes.searchsorted(ends).tolist()))
            for (into, rows), first, own in zip(targets, ends, stretches, strict=False):
                trained.write(own, into, rows[lanes[own] - first])

        for lanes in table.groups() if len(losses) else ():
            if len(lanes) > 1 or runtime.runs_dense(table.recipes[table.follows[lanes[0]]]):
                jobs.append(partial(job, lanes))
            else:
                self.apart[self.clients.searchsorted(table.owners[lanes])] = True
        self.population.trainer.run_all(jobs)
        return losses

    def _table(
        self, owners: Index, columns: Index | int, recipes: Sequence[Recipe], follows: Index
    ) -> LaneTable:
        population, request, clients = self.population, self.request, self.clients[owners]
        sets = self._sets.searchsorted(population.sets.ids[clients, columns])
        start = request.parameters[None], np.full_like(owners, GLOBAL)
        return LaneTable(
            population, request.round, clients, recipes, follows, self._batches, sets, *start
        )
