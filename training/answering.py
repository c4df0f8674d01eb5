"""Clients that each have their own request and reply. A real client is such a wave, of one."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.protocol.messages import Train, Update
from fedpareto.core.seeds import generator
from fedpareto.data.rows import Index, Rows
from fedpareto.training.engine.lanes import Lane, Outcome, draw_batches
from fedpareto.training.engine.stack import as_rows

from .client import Client, holdings_of
from .holdings import Floats
from .planning import TRAIN, Plan
from .round_store import PersonalModel
from .wave import Wave, WaveReplies


def train(client: Client, request: Train) -> Update:
    """Do the request's work, and return what may leave the client."""
    client.state.bind()
    [reply] = ClientWave([client], [request]).messages()
    return reply


class ClientWave(Wave):
    """Some clients of one site, whose requests are for the same work on the same model.

    It serves any model. The trainer puts the lanes into stacks where that can be.
    """

    def __init__(self, clients: Sequence[Client], requests: Sequence[Train]) -> None:
        holdings = holdings_of(clients)
        only = requests[0].only
        if only is not None:
            for client in clients:
                client.require_held(only)
            holdings = holdings.only(only)
        super().__init__(requests[0], holdings, clients[0])
        self._clients = clients
        self._requests = requests
        self._global_outcomes: list[Outcome] = []
        self._personal_models: list[PersonalModel] = []

    def messages(self) -> list[Update]:
        """Train, and return each client's reply."""
        replies = self.answer(self.plan())
        return [self._message(replies, place) for place in range(len(self._clients))]

    def _message(self, replies: WaveReplies, place: int) -> Update:
        client, rows = self._clients[place], replies.rows_of(place)
        losses = dict(zip(self.holdings.objectives, replies.losses[place].tolist(), strict=True))
        outcomes = self._global_outcomes[rows]
        buffers = self.request.buffers
        if outcomes and len(buffers):
            buffers = torch.stack([outcome.buffers for outcome in outcomes]).mean(0)
        chosen = float(replies.lambdas[place])
        return Update(
            losses={
                name: losses[name] for name in client.splits.objectives if self._is_asked(name)
            },
            updates=replies.updates[rows] if outcomes else torch.zeros(0),
            buffers=buffers,
            chosen_lambda=None if math.isnan(chosen) else chosen,
            warnings=client.take_warnings(),
        )

    def _is_asked(self, objective: str) -> bool:
        return self.request.only in (None, objective)

    def _train(self, plan: Plan) -> tuple[Tensor, Floats]:
        lanes = [lane for place in range(len(self._clients)) for lane in self._lanes(plan, place)]
        # Each client's lanes run next to each other, and then go back into the plan's order.
        places = plan.owners.argsort(kind="stable").argsort()
        found = self._clients[0].trainer.run(lanes)
        outcomes = [found[at] for at in places]
        losses = np.zeros((len(lanes), len(self.holdings.objectives)))
        for row, recipe, outcome in zip(losses, plan.follows, outcomes, strict=True):
            row[self._runtime.columns_of(plan.recipes[recipe])] = outcome.losses
        self._global_outcomes = outcomes[: plan.global_count]
        self._personal_models = [
            PersonalModel(outcome.vector, outcome.buffers)
            for outcome in outcomes[plan.global_count :]
        ]
        vectors = [outcome.vector for outcome in self._global_outcomes]
        return as_rows(vectors) if vectors else torch.zeros(0, 0), losses

    def _lanes(self, plan: Plan, place: int) -> list[Lane]:
        """Give one client's lanes their rows and batches. Those with the same rows share both."""
        client, request, job = self._clients[place], self._requests[place], self._site.job
        seed = (job.seed, request.round, client.name)
        rng = generator(*seed)
        size = None if request.full_batch else max(job.local.batch_size, request.batch_size)
        personal_model = client.personal_model(request) if request.personal else None
        drawn: dict[Rows, Index] = {}
        lanes = []
        for at in np.flatnonzero(plan.owners == place).tolist():
            recipe = plan.recipes[plan.follows[at]]
            rows = client.splits.train
            if plan.rows[at] != TRAIN:
                rows = client.splits.by_objective[self.holdings.objectives[plan.rows[at]]]
            if rows not in drawn:
                drawn[rows] = draw_batches(len(rows), request.steps, size, rng)
            lane = Lane(
                recipe,
                parameters=request.parameters,
                buffers=request.buffers,
                rows=rows,
                batches=drawn[rows],
                client_seed=seed,
                anchor=request.parameters if plan.pulls[at] else None,
                pull=float(plan.pulls[at]),
                client=client.name,
            )
            if personal_model and at >= plan.global_count:
                lane.parameters = personal_model.parameters
                lane.buffers = personal_model.buffers
                lane.anchor = request.parameters
            elif plan.shifts is not None:
                lane.shift = plan.shifts[at]
            lanes.append(lane)
        return lanes

    def _exact_losses(self, clients: Index) -> Floats:
        return self._as_table([self._clients[at].probe(self.request).losses for at in clients])

    def _held_back_losses(self, lanes: Index, owners: Index) -> Floats:
        found = []
        for lane, owner in zip(lanes, owners, strict=True):
            client = self._clients[owner]
            found.append(client.losses(self._personal_models[lane], client.splits.held_back))
        return self._as_table(found)

    def _keep_personal_models(self, lanes: Index) -> None:
        for client, request, lane in zip(self._clients, self._requests, lanes, strict=True):
            client.keep_personal_model(request, self._personal_models[lane])

    def _update_states(self) -> Tensor:
        pairs = zip(self._clients, self._requests, strict=True)
        return as_rows([client.update_state(request) for client, request in pairs])

    def _keep_update_states(self, states: Tensor) -> None:
        for client, request, state in zip(self._clients, self._requests, states, strict=True):
            client.keep_update_state(request, state)

    def _corrupt_clients(self) -> Mapping[int, Client]:
        return {place: client for place, client in enumerate(self._clients) if client.attack}

    def _stashed(self, replies: WaveReplies) -> Tensor:
        for place, client in enumerate(self._clients):
            client.state.stash(self.request.round, replies.updates[replies.rows_of(place)])
        return self._site.sketcher(self.request)(replies.updates)

    def _as_table(self, losses: Sequence[Mapping[str, float]]) -> Floats:
        objectives = self.holdings.objectives
        return np.array([[found.get(name, 0.0) for name in objectives] for found in losses])
