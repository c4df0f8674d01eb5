"""A wave of simulated clients, whose lanes, rows and stored models are all whole arrays."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.protocol.messages import Train
from fedpareto.data.rows import Index
from fedpareto.training.client import Client
from fedpareto.training.engine.stack import Trained
from fedpareto.training.holdings import Floats
from fedpareto.training.planning import HELD_BACK, Plan
from fedpareto.training.round_store import PersonalModel
from fedpareto.training.wave import Wave, WaveReplies

from .lane_table import LaneTable
from .measuring import losses_on, training_losses
from .requests import Requests
from .round_table import GLOBAL, MISSING, RoundTable


class ArrayWave(Wave):
    """Runs a plan's lanes in stacks, with no work in Python for any one client.

    `warnings` holds those that the clients' replies would carry, each with its client's name.
    """

    def __init__(self, requests: Requests) -> None:
        population = requests.population
        holdings = population.holdings[requests.clients]
        super().__init__(requests.common, holdings, population.clients[0])
        self.population = population
        self.clients = requests.clients
        self.warnings: list[tuple[str, str]] = []
        self._requests = requests
        self._personal_vectors = torch.zeros(0, 0)
        self._personal_rows: Index = np.zeros(0, np.int64)
        """Each personal lane's row of `_personal_vectors`."""

    def table(self, plan: Plan) -> LaneTable:
        """Give the plan's lanes their batches, and the models that they start from."""
        population, request = self.population, self.request
        owners = self.clients[plan.owners]
        row_sets = population.sets.ids[owners, plan.rows]
        used, first_lanes, sets = np.unique(row_sets, return_index=True, return_inverse=True)
        batches = population.sets.draw(
            used,
            self._requests.widths()[plan.owners[first_lanes]],
            steps=request.steps,
            seed=(self._site.job.seed, request.round),
            owners=population.names[owners[first_lanes]].tolist(),
        )
        models = request.parameters[None]
        starts = np.full_like(owners, GLOBAL)
        if request.personal:
            accepted = self._accepted_rows(population.personal_models, Client.personal_model)
            starts[plan.global_count :] = accepted[plan.owners[plan.global_count :]]
            models = population.personal_models.parameters
            models[GLOBAL] = request.parameters  # so that both of Ditto's lanes share a stack
        return LaneTable(
            population=population,
            round=request.round,
            owners=owners,
            recipes=plan.recipes,
            follows=plan.follows,
            batches=batches,
            sets=sets,
            models=models,
            starts=starts,
            anchor=request.parameters,
            pulls=plan.pulls,
            shifts=plan.shifts,
        )

    def _train(self, plan: Plan) -> tuple[Tensor, Floats]:
        table, runtime, trainer = self.table(plan), self._runtime, self.population.trainer
        vectors = self.request.parameters.new_empty(plan.global_count, table.models.shape[1])
        losses = np.zeros((len(plan.owners), len(self.holdings.objectives)))
        if self.request.personal:
            self._make_room_for_personal_lanes(len(plan.lambdas))

        def write(lanes: Index, trained: Trained) -> None:
            losses[lanes] = trained.losses.cpu().numpy()
            split = int(lanes.searchsorted(plan.global_count))
            if split:
                trained.write(slice(split), vectors, lanes[:split])
            if split < len(lanes):
                rows = self._personal_rows[lanes[split:] - plan.global_count]
                trained.write(slice(split, None), self._personal_vectors, rows)

        def run(lanes: Index) -> None:
            trained = trainer.run_stack(table.stack(lanes))
            if trained:
                write(lanes, trained)
            else:
                losses[lanes] = np.nan

        jobs, alone = [], []
        for lanes in table.groups():
            if len(lanes) > 1 or runtime.runs_dense(table.recipe(lanes[0])):
                jobs.append(partial(run, lanes))
            else:
                alone.append(int(lanes[0]))
        trainer.run_all(jobs)
        if runtime.has_users_code:  # alone, a lane can leave out a batch that has no label
            alone += np.flatnonzero(np.isnan(losses).any(1)).tolist()
        outcomes = trainer.run([table.lane(at) for at in alone]) if alone else []
        for at, outcome in zip(alone, outcomes, strict=True):
            first = torch.zeros(1, losses.shape[1], dtype=torch.float64)
            first[0, runtime.columns_of(table.recipe(at))] = first.new_tensor(outcome.losses)
            write(np.array([at]), Trained([outcome.vector[None]], first))
        return vectors, losses

    def _make_room_for_personal_lanes(self, count: int) -> None:
        """With one lane for each client, its model goes straight to where it is kept."""
        models = self.population.personal_models
        if count == len(self.clients):
            self._personal_rows = self._claim_rows(models)
            self._personal_vectors = models.parameters
        else:
            self._personal_rows = np.arange(count)
            self._personal_vectors = models.parameters.new_empty(count, models.parameters.shape[1])

    def _keep_personal_models(self, lanes: Index) -> None:
        models = self.population.personal_models
        if self._personal_vectors is not models.parameters:
            rows = self._claim_rows(models)
            models.parameters.numpy()[rows] = self._personal_vectors.numpy()[lanes]

    def _exact_losses(self, clients: Index) -> Floats:
        return training_losses(self.population, self.clients[clients], self.request.parameters)

    def _held_back_losses(self, lanes: Index, owners: Index) -> Floats:
        return losses_on(
            self.population,
            self.clients[owners],
            side=HELD_BACK,
            models=self._personal_vectors,
            starts=self._personal_rows[lanes],
        )

    def _update_states(self) -> Tensor:
        def read(client: Client, request: Train) -> PersonalModel:
            return PersonalModel(client.update_state(request), buffers=torch.zeros(0))

        table = self.population.update_states
        rows = self._accepted_rows(table, read)
        return table.parameters[torch.from_numpy(rows)]

    def _keep_update_states(self, states: Tensor) -> None:
        table = self.population.update_states
        rows = self._claim_rows(table)
        table.parameters[torch.from_numpy(rows)] = states

    def _corrupt_clients(self) -> Mapping[int, Client]:
        places = np.flatnonzero(self.population.corrupt[self.clients]).tolist()
        return {place: self.population.clients[self.clients[place]] for place in places}

    def _stashed(self, replies: WaveReplies) -> Tensor:
        """The mean of sketches is the sketch of the mean, so the cohort takes whole updates."""
        return replies.updates

    def _accepted_rows(
        self, table: RoundTable, read: Callable[[Client, Train], PersonalModel]
    ) -> Index:
        """Find what each client goes on from. After a resume, it must be `read` from its file."""
        places, accepted = self.population.places[self.clients], self._requests.rounds[:, 0]
        rows = table.find(places, accepted)
        missing = np.flatnonzero(rows == MISSING).tolist()
        for at in missing:
            client, request = self.population.clients[self.clients[at]], self._requests.of(at)
            table.put(places[at], request.accepted, read(client, request), request.keep)
            self.warnings += [(client.name, text) for text in client.take_warnings()]
        return table.find(places, accepted) if missing else rows

    def _claim_rows(self, table: RoundTable) -> Index:
        places = self.population.places[self.clients]
        return table.claim(places, self.request.round, self._requests.rounds)
