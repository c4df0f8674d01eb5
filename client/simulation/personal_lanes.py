"""Ditto's personal models of a wave: a lane for each client and candidate lambda."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fedpareto.core.offsets import Floats

from ..client import recipe_of
from .measuring import losses_on
from .personal_models import MISSING
from .row_sets import HELD_BACK
from .wave_plan import WavePlan


class PersonalLanes:
    """Once its `jobs` have run, `keep_best` leaves each client its model of this round."""

    def __init__(self, plan: WavePlan) -> None:
        self._plan, population, request = plan, plan.population, plan.request
        models, shelves = population.models, population.shelves[plan.clients]
        starts = models.find(shelves, plan.asked.rounds[:, 0])
        plan.apart |= starts == MISSING  # after a resume, the model is still in its file
        self._here = here = np.flatnonzero(starts != MISSING)
        self.jobs: list[Callable[[], None]] = []
        if not len(here):
            return
        self._rows = models.claim(shelves[here], request.round, plan.asked.rounds[here])
        self._lambdas = population.lambdas[plan.clients[here]]
        self._places, self._choices = np.nonzero(~np.isnan(self._lambdas))
        self._owners = owners = here[self._places]
        table = plan.client_lanes(
            owners, population.by_objectives, lambda c: recipe_of(request, c.splits.objectives)
        )
        table = replace(
            table,
            models=models.parameters,
            starts=starts[owners],
            anchor=request.parameters,
            pulls=self._lambdas[self._places, self._choices],
        )
        self._first = np.zeros((len(owners), len(population.objectives)))
        self._trained, rows = models.parameters, self._rows
        if len(owners) > len(here):  # the candidates wait elsewhere until one is chosen
            self._trained = models.parameters.new_empty(len(owners), len(request.parameters))
            rows = np.arange(len(owners))
        self.jobs = plan.jobs(table, self._trained, rows, self._first)

    def keep_best(self) -> tuple[Floats, Floats]:
        """Return each client's lambda, and its losses at the first step."""
        plan, population, here = self._plan, self._plan.population, self._here
        lambdas, losses = np.full(len(plan.clients), np.nan), np.zeros(plan.held.shape)
        if not len(here):
            return lambdas, losses
        if population.runtime.has_users_code:
            plan.apart[self._owners[np.isnan(self._first).any(1)]] = True
        firsts, best = np.flatnonzero(self._choices == 0), np.zeros_like(here)
        if self._trained is not population.models.parameters:
            best = self._held_back_losses().argmin(1)
            population.models.parameters.numpy()[self._rows] = self._trained.numpy()[firsts + best]
        lambdas[here], losses[here] = self._lambdas[np.arange(len(here)), best], self._first[firsts]
        return lambdas, losses

    def _held_back_losses(self) -> Floats:
        """By client and candidate; infinite where there is nothing to choose, or no number."""
        plan, places, owners = self._plan, self._places, self._owners
        lanes = np.flatnonzero((np.bincount(places)[places] > 1) & ~plan.apart[owners])
        clients = plan.clients[owners[lanes]]
        found = losses_on(plan.population, clients, HELD_BACK, self._trained, lanes)
        totals = np.full(self._lambdas.shape, np.inf)
        totals[places[lanes], self._choices[lanes]] = np.fmin(found.sum(1), np.inf)
        return totals
