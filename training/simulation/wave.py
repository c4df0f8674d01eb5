"""The replies of many clients at once: `Client.finish` and `outgoing.release`, on arrays."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpareto.core.protocol.messages import Train
from fedpareto.data.rows import Index
from fedpareto.objectives.offsets import Floats
from fedpareto.training import outgoing
from fedpareto.training.client import answer_together
from fedpareto.training.engine.dense_stack import DenseStack

from .lane_table import LaneTable, runs_of
from .measuring import losses_on
from .personal_lanes import PersonalLanes
from .population import Population
from .row_sets import TRAIN
from .wave_plan import Asked, WavePlan

WAVE_BYTES = 48 * 2**20
"""Clients are trained in waves whose lanes hold about this much, so that memory stays flat."""
HUGE = 1e30
"""With a loss above this, each client's own update must be there to be checked."""


def waves(
    population: Population, request: Train, asked: Asked, *, sums_suffice: bool
) -> Iterator["Wave"]:
    """Train the clients, some neighbours at a time. If `sums_suffice`, a wave may pool updates."""
    runtime, clients = population.runtime, asked.clients
    pools = (
        sums_suffice
        and request.by_objective
        and (request.lr, request.steps, request.personal) == (0, 1, False)
        and runtime.runs_dense(population.measuring)
        and not population.corrupt[clients].any()
    )
    lanes = population.held[clients].sum(1) if request.by_objective else 1
    lanes += population.lambdas.shape[1] * request.personal
    widths = asked.widths(population, request)
    held = 4 * widths * runtime.input_size if pools else request.parameters.nbytes
    sizes = lanes * (held + widths * widths.itemsize * (1 if request.full_batch else request.steps))
    for stretch in runs_of((sizes.cumsum() - sizes) // WAVE_BYTES):
        wave = Wave(WavePlan(population, request, asked[stretch]))
        if not (pools and wave.pool()):
            wave.train()
        yield wave


class Wave:
    """Some clients' replies to a request.

    Attributes:
        losses: By client and objective; 0 where the objective is not held.
        updates: A row for each lane that trains the global model, client after client.
        owners: Each update's place among the wave's clients.
        keys: Each update's objective, or 0 for a difference.
        pooled: If given, each update is a mean over many clients, and this is their total weight.
        lambdas: The one that each client chose for its personal model.
    """

    def __init__(self, plan: WavePlan) -> None:
        self._plan, self._population, self._request = plan, plan.population, plan.request
        self.clients = plan.clients
        trains = np.full((len(plan.clients), 1), plan.request.returns != "nothing")
        self.owners, self.keys = np.nonzero(plan.held if plan.request.by_objective else trains)
        self.losses: Floats = np.zeros(plan.held.shape)
        self.lambdas: Floats = np.full(len(plan.clients), np.nan)
        self.updates = torch.zeros(0)
        self.pooled: Floats | None = None
        self.warnings: list[tuple[str, str]] = []

    def train(self) -> None:
        plan, population, request = self._plan, self._population, self._request
        lanes = np.arange(len(self.owners))
        self.updates = request.parameters.new_empty(len(lanes), len(request.parameters))
        table, targets = self._shared_lanes(), [(self.updates, lanes)]
        if personal := PersonalLanes.of(plan):
            table, targets = table.then(personal.table), [*targets, personal.target]
        losses = plan.train(table, targets)
        first, rest = losses[: len(lanes)], losses[len(lanes) :]
        if personal:
            self.lambdas[personal.clients], self.losses[personal.clients] = personal.keep_best(rest)
        if request.by_objective:
            self.losses[self.owners, self.keys] = first[lanes, self.keys]
        elif len(lanes):
            self.losses = first
            self._subtract_the_start()
        self.losses[~plan.held] = 0
        if population.runtime.has_users_code:  # alone, a lane can leave out a batch with no label
            plan.apart |= np.isnan(self.losses).any(1)
        self._take_exact_losses()
        if plan.apart.any():
            self._answer_apart()
        for at in population.corrupt[self.clients].nonzero()[0].tolist():
            client, updates = population.clients[self.clients[at]], self._updates_of(at)
            updates.copy_(outgoing.tampered(updates, request, client))
        if request.returns == "sketches":
            self.updates = population.site.sketcher(request)(self.updates)

    def pool(self) -> bool:
        """Take each objective's mean gradient in one go. If one is not finite, return False."""
        plan, population, request = self._plan, self._population, self._request
        order = self.keys.argsort(kind="stable")
        owners, keys = self.owners[order], self.keys[order]
        table, weights = plan.objective_lanes(owners, keys), plan.asked.weights[owners, keys]
        sketch = population.site.sketcher(request) if request.returns == "sketches" else None

        def job(lanes: Index) -> tuple[Index, Floats, Tensor]:
            objectives, targets = np.unique(keys[lanes], return_inverse=True)
            totals = np.bincount(targets, weights[lanes]).astype(float)
            stack = DenseStack(population.runtime, table.stack(lanes))
            found = stack.gradients(targets, weights[lanes] / totals[targets], len(objectives))
            losses, means = found.losses.cpu().numpy(), found.parts[0].cpu()
            self.losses[owners[lanes], keys[lanes]] = losses[np.arange(len(lanes)), keys[lanes]]
            return objectives, totals, sketch(means) if sketch else means

        jobs = [partial(job, lanes) for lanes in table.groups(pooled=True)]
        objectives, totals, means = zip(*population.trainer.run_all(jobs), strict=True)
        self._take_exact_losses()
        self.updates = torch.cat(means)
        if not (abs(self.losses).max() < HUGE and self.updates.sum().isfinite()):
            return False
        self.keys, self.pooled = np.concatenate(objectives), np.concatenate(totals)
        return True

    def keep(self, chosen: NDArray[np.bool_]) -> None:
        """Drop the other clients' replies."""
        rows = chosen[self.owners]
        self.owners, self.keys = (chosen.cumsum() - 1)[self.owners[rows]], self.keys[rows]
        self.clients, self.updates = self.clients[chosen], self.updates[torch.from_numpy(rows)]
        self.losses, self.lambdas = self.losses[chosen], self.lambdas[chosen]

    def _shared_lanes(self) -> LaneTable:
        plan, population, request = self._plan, self._population, self._request
        if request.by_objective:
            return plan.objective_lanes(self.owners, self.keys)
        by_rows = request.mix and request.mix.by_rows
        kinds = population.by_coverage if by_rows else population.by_objectives
        return plan.client_lanes(self.owners, kinds, lambda client: client.shared_recipe(request))

    def _subtract_the_start(self) -> None:
        population, request = self._population, self._request
        self.updates.sub_(request.parameters)
        if request.mix and request.mix.by_rows:
            gaps = population.labelled[self.clients] < population.rows[self.clients, None]
            for at in np.flatnonzero((gaps & self._plan.held).any(1)):
                population.clients[self.clients[at]].weigh_heads(self.updates[at], request)

    def _take_exact_losses(self) -> None:
        if self._request.exact_losses:
            x, starts = self._request.parameters[None], np.zeros_like(self.clients)
            self.losses = losses_on(self._population, self.clients, TRAIN, x, starts)

    def _answer_apart(self) -> None:
        asked, apart = self._plan.asked, np.flatnonzero(self._plan.apart).tolist()
        clients, plans = [self._population.clients[at] for at in self.clients[apart]], []
        for at, client in zip(apart, clients, strict=True):
            accepted, *keep = asked.rounds[at].tolist()
            own = {"accepted": accepted, "keep": keep, "batch_size": int(asked.batch_sizes[at])}
            plans.append(client.plan(self._request.model_copy(update=own)))
        for at, client, reply in zip(apart, clients, answer_together(clients, plans), strict=True):
            self.losses[at] = [reply.losses.get(name, 0) for name in self._population.objectives]
            self.lambdas[at] = np.nan if reply.chosen_lambda is None else reply.chosen_lambda
            if reply.updates.numel():
                self._updates_of(at).copy_(reply.updates)
            self.warnings += [(client.name, text) for text in reply.warnings]

    def _updates_of(self, owner: int) -> Tensor:
        return self.updates[slice(*self.owners.searchsorted([owner, owner + 1]))]
