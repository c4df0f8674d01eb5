"""One request to many simulated clients, and the waves in which they answer it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedpareto.core.protocol.messages import Train
from fedpareto.data.rows import Index
from fedpareto.training.planning import update_for

from .lane_table import runs_of
from .population import Population

WAVE_BYTES = 48 * 2**20
"""Clients are trained in waves whose lanes hold about this much, so that memory stays flat."""
STATE_COPIES = 3
"""A local update with a state holds the old one, the new one and a shift, for each client."""


@dataclass(frozen=True, kw_only=True)
class Requests:
    """What the requests of some `clients` have in `common`, and a row for each where they differ.

    `rounds` has a client's accepted round, and then those that it must keep, or 0.
    """

    population: Population
    common: Train
    clients: Index
    batch_sizes: Index
    rounds: Index

    def of(self, place: int) -> Train:
        """Return one client's own request."""
        accepted, *keep = self.rounds[place].tolist()
        own = {"accepted": accepted, "keep": keep, "batch_size": int(self.batch_sizes[place])}
        return self.common.model_copy(update=own)

    def widths(self) -> Index:
        """Return the rows in each client's batches."""
        rows: Index = self.population.rows[self.clients]
        if self.common.full_batch:
            return rows
        sizes = np.maximum(self.batch_sizes, self.population.site.job.local.batch_size)
        return np.minimum(rows, sizes, out=sizes)

    def in_waves(self, *, pooled: bool) -> Iterator[Self]:
        """Cut the clients into waves of neighbours. `pooled` lanes hold rows, and no model."""
        population, request, widths = self.population, self.common, self.widths()
        lanes = population.held[self.clients].sum(1) if request.by_objective else 1
        if request.personal:
            lanes += len(population.site.job.ditto_lambdas)
        if update_for(request, population.site).state_name:
            lanes += STATE_COPIES
        held = 4 * widths * population.runtime.input_size if pooled else request.parameters.nbytes
        batches = 1 if request.full_batch else request.steps
        sizes = lanes * (held + batches * widths * widths.itemsize)
        for stretch in runs_of((sizes.cumsum() - sizes) // WAVE_BYTES):
            yield replace(
                self,
                clients=self.clients[stretch],
                batch_sizes=self.batch_sizes[stretch],
                rounds=self.rounds[stretch],
            )
