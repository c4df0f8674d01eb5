"""Ditto's personal models of a wave: a lane for each client and candidate lambda."""

from dataclasses import replace

import numpy as np

from fedpareto.data.rows import Index
from fedpareto.objectives.offsets import Floats
from fedpareto.training.client import recipe_of

from .measuring import losses_on
from .personal_models import GLOBAL, MISSING
from .row_sets import HELD_BACK
from .wave_plan import WavePlan


class PersonalLanes:
    """The `table` of the lanes of some `clients` of a wave, and the `target` of their vectors."""

    def __init__(self, plan: WavePlan, clients: Index, starts: Index) -> None:
        self._plan, population, request = plan, plan.population, plan.request
        self.clients, models = clients, population.models
        shelves = population.shelves[plan.clients[clients]]
        self._rows = models.claim(shelves, request.round, plan.asked.rounds[clients])
        self._lambdas = population.lambdas[plan.clients[clients]]
        self._places, self._choices = np.nonzero(~np.isnan(self._lambdas))
        self._owners = owners = clients[self._places]
        models.parameters[GLOBAL] = request.parameters  # so both of Ditto's lanes share a stack
        table = plan.client_lanes(
            owners, population.by_objectives, lambda c: recipe_of(request, c.splits.objectives)
        )
        self.table = replace(
            table,
            models=models.parameters,
            starts=starts[self._places],
            anchor=request.parameters,
            pulls=self._lambdas[self._places, self._choices],
        )
        self.target = models.parameters, self._rows
        if len(owners) > len(clients):  # the candidates wait elsewhere until one is chosen
            candidates = models.parameters.new_empty(len(owners), len(request.parameters))
            self.target = candidates, np.arange(len(owners))

    @classmethod
    def of(cls, plan: WavePlan) -> "PersonalLanes | None":
        """After a resume, a client's model is still in its file, so that client answers apart."""
        if not plan.request.personal:
            return None
        shelves = plan.population.shelves[plan.clients]
        starts = plan.population.models.find(shelves, plan.asked.rounds[:, 0])
        plan.apart |= starts == MISSING
        clients = np.flatnonzero(starts != MISSING)
        return cls(plan, clients, starts[clients]) if len(clients) else None

    def keep_best(self, losses: Floats) -> tuple[Floats, Floats]:
        """Given the lanes' first losses, return each client's chosen lambda and its losses."""
        population, trained = self._plan.population, self.target[0]
        if population.runtime.has_users_code:
            self._plan.apart[self._owners[np.isnan(losses).any(1)]] = True
        firsts, best = np.flatnonzero(self._choices == 0), np.zeros_like(self.clients)
        if trained is not population.models.parameters:
            best = self._held_back_losses().argmin(1)
            population.models.parameters.numpy()[self._rows] = trained.numpy()[firsts + best]
        return self._lambdas[np.arange(len(best)), best], losses[firsts]

    def _held_back_losses(self) -> Floats:
        """By client and candidate; infinite where there is nothing to choose, or no number."""
        plan, places, owners = self._plan, self._places, self._owners
        lanes = np.flatnonzero((np.bincount(places)[places] > 1) & ~plan.apart[owners])
        clients = plan.clients[owners[lanes]]
        found = losses_on(plan.population, clients, HELD_BACK, self.target[0], lanes)
        totals = np.full(self._lambdas.shape, np.inf)
        totals[places[lanes], self._choices[lanes]] = np.fmin(found.sum(1), np.inf)
        return totals
