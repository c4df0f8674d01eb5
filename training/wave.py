"""A wave is the clients that answer a request together. This says what their replies are."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.protocol.messages import Train
from fedpareto.data.rows import Index

from .client import Client
from .holdings import Flags, Floats, Holdings
from .outgoing import tampered
from .planning import Plan, update_for


@dataclass(frozen=True, kw_only=True)
class WaveReplies:
    """The replies of a wave's clients, as arrays.

    Attributes:
        losses: By client and objective; 0 where the objective is not held.
        lambdas: The one that each client chose for its personal model, or NaN.
        updates: A row for each lane that trained the global model, client after client.
        owners: Each update's client, by its place in the wave.
        keys: Each update's objective, or 0 for a difference.
    """

    losses: Floats
    lambdas: Floats
    updates: Tensor
    owners: Index
    keys: Index

    def rows_of(self, client: int) -> slice:
        """Say which of the updates are one client's."""
        return slice(*self.owners.searchsorted([client, client + 1]))

    def only(self, clients: Flags) -> "WaveReplies":
        """Drop the other clients' replies."""
        rows = clients[self.owners]
        places = clients.cumsum() - 1
        return WaveReplies(
            losses=self.losses[clients],
            lambdas=self.lambdas[clients],
            updates=self.updates[torch.from_numpy(rows)],
            owners=places[self.owners[rows]],
            keys=self.keys[rows],
        )


class Wave(ABC):
    """Answers a request by its plan. A subclass only runs lanes, measures and stores.

    `example` is any one of the clients. They all share its site, and so its model and trainer.
    """

    def __init__(self, request: Train, holdings: Holdings, example: Client) -> None:
        self.request = request
        self.holdings = holdings
        self._site = example.site
        self._runtime = example.trainer.runtime

    def plan(self) -> Plan:
        if update_for(self.request, self._site).state_name:
            states = self._update_states()
        else:
            states = torch.zeros(len(self.holdings), 0)
        return Plan(self.request, self.holdings, site=self._site, states=states)

    def answer(self, plan: Plan) -> WaveReplies:
        """Train, store what the clients keep, and return what may leave them."""
        request = self.request
        vectors, lane_losses = self._train(plan)
        lambdas = np.full(len(self.holdings), np.nan)
        if request.personal:
            best = self._best_personal_lanes(plan)
            self._keep_personal_models(best)
            lambdas = plan.lambdas[best]
        updates = plan.updates(vectors, self._runtime.layout.parameters)
        if plan.update.state_name:
            self._keep_update_states(plan.next_states(updates))
        replies = WaveReplies(
            losses=self.reported_losses(plan, lane_losses),
            lambdas=lambdas,
            updates=updates,
            owners=plan.owners[: plan.global_count],
            keys=plan.rows[: plan.global_count].clip(0),
        )
        for place, client in self._corrupt_clients().items():
            own = updates[replies.rows_of(place)]
            own.copy_(tampered(own, request, client))
        if request.returns == "sketches":
            return replace(replies, updates=self._site.sketcher(request)(updates))
        if request.sketch:
            return replace(replies, updates=self._stashed(replies))
        return replies

    def _best_personal_lanes(self, plan: Plan) -> Index:
        """Of each client's candidates, choose the one with the least loss on its held-back rows."""
        firsts = plan.first_personal_lanes()
        owners = plan.owners[plan.global_count :]
        if len(owners) == len(firsts):
            return firsts
        lanes = np.flatnonzero(np.bincount(owners)[owners] > 1)
        owners = owners[lanes]
        losses = self._held_back_losses(lanes, owners).sum(1)
        by_candidate = np.full(self.holdings.candidates.shape, np.inf)
        by_candidate[owners, lanes - firsts[owners]] = np.fmin(losses, np.inf)  # NaN is never best
        best: Index = firsts + by_candidate.argmin(1)
        return best

    def reported_losses(self, plan: Plan, lane_losses: Floats) -> Floats:
        """Those of the first batch, unless exact ones are asked for or that batch had no label."""
        if self.request.exact_losses:
            return self._exact_losses(np.arange(len(self.holdings)))
        losses = plan.first_losses(lane_losses)
        unknown = np.isnan(losses)
        if self._runtime.has_users_code and unknown.any():
            clients = np.flatnonzero(unknown.any(1))
            losses[unknown] = self._exact_losses(clients)[unknown[clients]]
        return losses

    @abstractmethod
    def _train(self, plan: Plan) -> tuple[Tensor, Floats]:
        """Return the global lanes' vectors, and all lanes' first losses by objective.

        The personal lanes' models stay at hand until the best ones are kept.
        """

    @abstractmethod
    def _exact_losses(self, clients: Index) -> Floats:
        """Return the global model's losses on all training rows of some clients."""

    @abstractmethod
    def _held_back_losses(self, lanes: Index, owners: Index) -> Floats:
        """Return the losses of some personal lanes' models, on their owners' held-back rows."""

    @abstractmethod
    def _keep_personal_models(self, lanes: Index) -> None:
        """Store the model of one personal lane for each client."""

    @abstractmethod
    def _update_states(self) -> Tensor:
        """Return the state of the local update that each client goes on from."""

    @abstractmethod
    def _keep_update_states(self, states: Tensor) -> None:
        """Store each client's next state."""

    @abstractmethod
    def _corrupt_clients(self) -> Mapping[int, Client]:
        """Return the clients that attack, by their places in the wave."""

    @abstractmethod
    def _stashed(self, replies: WaveReplies) -> Tensor:
        """Hold whole updates for a later combination, and return what stands in for them now."""
