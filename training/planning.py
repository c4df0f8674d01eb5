"""What a request for training means: which lanes clients train, and what their updates are.

A lane is one copy of the model, with its own rows and loss. A wave is the clients that are planned
together. A real site is a wave of one, with or without noise, and a simulation has waves of
thousands. All go by this one plan, and differ only in how they run its lanes.
"""

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.errors import NotAgreed
from fedpareto.core.layout import Segment
from fedpareto.core.protocol.messages import Train
from fedpareto.data.rows import Index
from fedpareto.training.engine.lanes import Recipe
from fedpareto.training.updates.base import LocalUpdate, UpdateContext
from fedpareto.training.updates.proximal import Proximal

from .holdings import Floats, Holdings, distinct
from .mixing import mixture_of, weigh_heads
from .site import Site

TRAIN, HELD_BACK = -2, -1
"""Among a client's sets of rows, these two follow those that have each objective's label."""


def update_for(request: Train, site: Site) -> LocalUpdate:
    """The job's local update applies where a client trains one plain copy of the global model."""
    return site.update if request.returns == "difference" else _NO_UPDATE


_NO_UPDATE = LocalUpdate()


class Plan:
    """The lanes of a wave: first those that train the global model, and then the personal ones.

    Within each of the two, the lanes go client after client. `states` are those of the request's
    local update, with a row for each client.

    Attributes:
        owners: Each lane's client, by its place in the wave.
        rows: The rows that each lane draws its batches from: TRAIN, or an objective's place.
        recipes: The different ways in which the lanes train.
        follows: Each lane's place in `recipes`.
        pulls: How hard each lane is drawn toward the global model.
        global_count: How many lanes train the global model.
        shifts: What each of those adds to its gradients, a row each, if anything.
        lambdas: The candidate for Ditto's lambda that each personal lane tries.
    """

    def __init__(self, request: Train, holdings: Holdings, *, site: Site, states: Tensor) -> None:
        self.request = request
        self.holdings = holdings
        self.update = update_for(request, site)
        self._states = states
        self._context = _context_of(request, self.update)
        self.owners: Index = np.zeros(0, np.int64)
        self.rows: Index = np.zeros(0, np.int64)
        self.recipes: list[Recipe] = []
        self.follows: Index = np.zeros(0, np.int64)
        self.pulls: Floats = np.zeros(0)
        self.shifts: Tensor | None = None
        self.lambdas: Floats = np.zeros(0)

        if request.by_objective:
            self._add_objective_lanes()
        elif request.returns != "nothing":
            self._add_model_lanes()
        self.global_count = len(self.owners)
        if request.personal:
            self._add_personal_lanes(site.job.ditto_lambdas)

    def _add_objective_lanes(self) -> None:
        """A lane for each objective that a client holds, which sums that one's gradients."""
        owners, objectives = np.nonzero(self.holdings.held)
        raw = self.request.returns == "sketches"
        recipes = [
            self._recipe((name,))._replace(sum_gradients=True, raw=raw)
            for name in self.holdings.objectives
        ]
        self._add(owners, rows=objectives, recipes=recipes, follows=objectives, pulls=0.0)

    def _add_model_lanes(self) -> None:
        """A lane for each client, on the mean of its losses or on the request's mix of them."""
        request, holdings = self.request, self.holdings
        by_rows = request.mix is not None and request.mix.by_rows
        groups = holdings.coverage_groups if by_rows else holdings.objective_groups
        coverages, follows = self._one_of_each(groups)
        recipes = []
        for coverage in coverages:
            recipe = self._recipe(tuple(coverage))
            if request.returns == "mixture":
                recipe = recipe._replace(mixture=mixture_of(request, coverage, holdings.reach))
            recipes.append(recipe)
        correction = self.update.correction(self._states, self._context)
        if correction.shift is not None:
            self.shifts = correction.shift.expand(len(holdings), len(request.parameters))
        owners = np.arange(len(holdings))
        self._add(owners, rows=TRAIN, recipes=recipes, follows=follows, pulls=correction.pull)

    def _add_personal_lanes(self, lambdas: tuple[float, ...]) -> None:
        """Ditto: a lane for each client and candidate lambda, from the client's own model."""
        owners, choices = np.nonzero(self.holdings.candidates)
        coverages, follows = self._one_of_each(self.holdings.objective_groups)
        recipes = [self._recipe(tuple(coverage)) for coverage in coverages]
        corrections = [Proximal(mu=mu).correction(self._states, self._context) for mu in lambdas]
        pulls = np.array([correction.pull for correction in corrections])
        self.lambdas = np.array(lambdas)[choices]
        self._add(
            owners, rows=TRAIN, recipes=recipes, follows=follows[owners], pulls=pulls[choices]
        )

    def updates(self, vectors: Tensor, segment: Segment) -> Tensor:
        """Turn the global lanes' final vectors into the clients' updates, in place."""
        request, holdings = self.request, self.holdings
        if request.by_objective or not self.global_count:
            return vectors
        differences = vectors.sub_(request.parameters)
        if request.mix and request.mix.by_rows:
            has_gaps = (holdings.held & (holdings.coverage < 1)).any(1)
            for client in np.flatnonzero(has_gaps).tolist():
                changes = segment.views(differences[client])
                coverage = holdings.coverage_of(client)
                weigh_heads(changes, request, coverage=coverage, reach=holdings.reach)
        return differences

    def next_states(self, updates: Tensor) -> Tensor:
        """Return the states of the local update after this round, a row for each client."""
        return self.update.next_states(self._states, updates, self._context)

    def first_losses(self, by_lane: Floats) -> Floats:
        """Pick each client's losses from those of its lanes' first steps; 0 where not held."""
        held = self.holdings.held
        if self.request.by_objective:
            losses = np.zeros(held.shape)
            losses[held] = by_lane[np.arange(self.global_count), self.rows[: self.global_count]]
            return losses
        if self.global_count:
            return np.where(held, by_lane[: self.global_count], 0)
        return np.where(held, by_lane[self.first_personal_lanes()], 0)

    def first_personal_lanes(self) -> Index:
        """Return the place of each client's first personal lane, among the personal lanes."""
        counts = self.holdings.candidates.sum(1)
        firsts: Index = counts.cumsum() - counts
        return firsts

    def _recipe(self, objectives: tuple[str, ...]) -> Recipe:
        request = self.request
        return Recipe(
            objectives,
            steps=request.steps,
            lr=request.lr,
            sum_gradients=False,
            full_batch=request.full_batch,
        )

    def _one_of_each(self, groups: Index) -> tuple[list[dict[str, float]], Index]:
        """Return the coverage of one client of each group, and each client's place among those."""
        used, places = distinct(groups)
        examples = np.empty_like(used)
        examples[places] = np.arange(len(groups))
        return [self.holdings.coverage_of(client) for client in examples], places

    def _add(
        self,
        owners: Index,
        *,
        rows: Index | int,
        recipes: list[Recipe],
        follows: Index,
        pulls: Floats | float,
    ) -> None:
        self.owners = np.concatenate([self.owners, owners])
        self.rows = np.concatenate([self.rows, np.full(len(owners), rows)])
        self.follows = np.concatenate([self.follows, follows + len(self.recipes)])
        self.pulls = np.concatenate([self.pulls, np.full(len(owners), pulls)])
        self.recipes += recipes


def _context_of(request: Train, update: LocalUpdate) -> UpdateContext:
    if update.broadcasts and request.broadcast is None:
        raise NotAgreed("The job's local update needs a broadcast, and the request has none.")
    if update.state_name and request.accepted >= request.round:
        # Each repeat of such a request would build on the last, and so tell something new.
        raise NotAgreed("A request for training must go on from an earlier round than its own.")
    return UpdateContext(
        model=request.parameters,
        broadcast=torch.zeros(0) if request.broadcast is None else request.broadcast,
        steps=request.steps,
        lr=request.lr,
    )
