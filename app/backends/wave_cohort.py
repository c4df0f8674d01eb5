"""The memory back end's cohort, which trains, checks and averages many clients as whole tensors.

The clients that go together are a wave.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.errors import printable
from fedpareto.core.protocol.limits import LARGEST, NotFinite, finite_rows
from fedpareto.core.protocol.messages import Train
from fedpareto.core.protocol.work import LocalWork
from fedpareto.data.rows import Index
from fedpareto.federation.cohorts.accumulators import Accumulator, RunningMean
from fedpareto.federation.cohorts.base import (
    MODEL,
    Aggregate,
    CombinesUpdates,
    Failure,
    ProbesLosses,
)
from fedpareto.federation.cohorts.drawn import DrawnCohort, RoundRecord
from fedpareto.federation.cohorts.loss_table import LossTable
from fedpareto.federation.exchange import dropped
from fedpareto.federation.federation import Federation
from fedpareto.federation.rounds import Rounds
from fedpareto.federation.state import ServerState
from fedpareto.federation.sum_journal import SumJournal
from fedpareto.training.holdings import Flags, Floats
from fedpareto.training.planning import update_for
from fedpareto.training.simulation.array_wave import ArrayWave
from fedpareto.training.simulation.measuring import training_losses
from fedpareto.training.simulation.pooling import can_pool, pool
from fedpareto.training.simulation.population import Population
from fedpareto.training.simulation.requests import Requests
from fedpareto.training.wave import WaveReplies


class WaveRounds(Rounds):
    """Rounds whose training needs no messages. Evaluation still asks client by client."""

    def __init__(self, federation: Federation, journal: SumJournal, population: Population) -> None:
        super().__init__(federation, journal)
        folds = range(1, federation.job.fold_count + 1)
        self._populations = [population, *map(population.in_fold, folds)]
        self._places = dict(zip(population.names, itertools.count()))

    def _cohort(
        self, state: ServerState, names: list[str], absent: dict[str, Failure], quorum: int
    ) -> DrawnCohort:
        places = np.fromiter(map(self._places.__getitem__, names), np.int64, len(names))
        return WaveCohort(
            self.federation, state, populations=self._populations, clients=places, quorum=quorum
        )


class WaveCohort(DrawnCohort, CombinesUpdates, ProbesLosses):
    """Gives what a `GridCohort` of the same clients would, and counts what they would upload.

    `populations` has the clients as they train the final model, and then each fold's. They weigh
    the same in all.
    """

    def __init__(
        self,
        federation: Federation,
        state: ServerState,
        *,
        populations: Sequence[Population],
        clients: Index,
        quorum: int,
    ) -> None:
        population = populations[0]
        super().__init__(
            federation, state, names=population.names[clients].tolist(), absent={}, quorum=quorum
        )
        self._populations = populations
        self._population = population
        self._clients = clients
        """Those that have not failed, by their places in the population."""
        self._rows = int(population.rows[clients].sum())
        self._warnings: list[str] = []
        self._reported: LossTable | None = None
        self._whole: tuple[list[str], Tensor, Tensor] | None = None

    def of_fold(self, state: ServerState, *, without: str | None) -> "WaveCohort":
        return WaveCohort(
            self._federation,
            state,
            populations=self._populations,
            clients=self._clients[self._population.names[self._clients] != without],
            quorum=self._without(without)["quorum"],
        )

    def aggregate(self, work: LocalWork, accumulator: Accumulator) -> Aggregate:
        self._by_rows = accumulator.by_rows
        if self.failures:  # in another fold
            names = self._population.names[self._clients]
            self._clients = self._clients[[name not in self.failures for name in names]]
            self._require(len(self._clients))
        state = self._state
        about = self._federation.about_model(state, "")
        request = Train(**about, **dict(work), participants=len(self._names))
        requests = self._requests_for(request)
        pooled = isinstance(accumulator, RunningMean) and can_pool(requests)
        waves = map(ArrayWave, requests.in_waves(pooled=pooled))
        folded = (self._fold(wave, accumulator, pooled=pooled) for wave in waves)
        clients, losses = zip(*folded, strict=True)
        self._clients = np.concatenate(clients)
        self._require(len(self._clients))
        table = self._table(np.concatenate(losses))
        self._reported = table
        self._count_uploads(work)
        by_objective = table.medians() if accumulator.robust else table.means()
        keys = list(by_objective) if work.by_objective else accumulator.keys
        means = accumulator.result(keys) if keys else torch.zeros(0, 0)
        if work.sketch and work.returns == "gradients":  # the mean of sketches is the mean's sketch
            self._whole = keys, means, self.setup.task.layout.parameters.mask(work.task_specific)
            means = self._population.site.sketcher(request)(means)
        warnings = self._warnings + accumulator.warnings
        self.outcome = Aggregate(
            keys=keys,
            means=means,
            losses=by_objective,
            clients=table.names,
            buffers=state.buffers,
            failures=dict(self.failures),
            warnings=warnings,
        )
        return self.outcome

    def shares(self, by_rows: bool) -> dict[str, float]:
        self._by_rows = by_rows
        clients = self._clients
        held = self._weights(clients).sum(0) / self._client_weights(clients).sum()
        shares = zip(self.setup.objectives, held.tolist(), strict=True)
        return {objective: share for objective, share in shares if share}

    def combine(self, coefficients: Mapping[str, tuple[float, float]]) -> Tensor:
        assert self._whole is not None
        keys, means, task_specific = self._whole
        shared, heads = means.new_tensor([coefficients[key] for key in keys]).T @ means
        self._federation.received_bytes += len(self._clients) * self._state.parameters.nbytes
        return torch.where(task_specific, heads, shared)

    def falls(self, parameters: Tensor) -> dict[str, float]:
        assert self._reported is not None
        losses = training_losses(self._populations[self._state.fold], self._clients, parameters)
        return self._table(self._reported.losses - losses).means()

    def record(self) -> RoundRecord:
        assert self._reported is not None
        return self._reported.record()

    def _table(self, figures: Floats) -> LossTable:
        return LossTable(
            names=self._population.names[self._clients].tolist(),
            objectives=self.setup.objectives,
            losses=figures,
            weights=self._weights(self._clients),
            honest=~self._population.corrupt[self._clients],
        )

    def _requests_for(self, request: Train) -> Requests:
        federation, population, clients = self._federation, self._population, self._clients
        share = (federation.experiment.local.round_rows or 0) / max(self._rows, 1)
        rounds = np.zeros((len(clients), 1), np.int64)
        if request.personal or update_for(request, population.site).state_name:
            names = population.names[clients].tolist()
            states = [self._state, *federation.retained]
            accepted = [[state.accepted.get(name, 0) for name in names] for state in states]
            rounds = np.array(accepted, np.int64).T
        return Requests(
            population=self._populations[self._state.fold],
            common=request,
            clients=clients,
            batch_sizes=np.rint(share * population.rows[clients]).astype(np.int64),
            rounds=rounds,
        )

    def _fold(
        self, wave: ArrayWave, accumulator: Accumulator, *, pooled: bool
    ) -> tuple[Index, Floats]:
        """Train a wave, and add its finite replies. Return whose those are, and their losses."""
        population, plan = self._population, wave.plan()
        means = pool(wave, plan, self._weights(wave.clients)) if pooled else None
        if means:
            no_losses = np.zeros_like(means.weights)
            objectives = self.setup.objectives
            accumulator.add_many(objectives, means.keys, means.means, means.weights, no_losses)
            return wave.clients, means.losses
        clients, replies = self._without_failures(wave.clients, wave.answer(plan))
        if len(replies.updates):
            self._add(clients, replies, accumulator, by_objective=wave.request.by_objective)
        if wave.request.personal and len(population.site.job.ditto_lambdas) > 1:
            self.lambdas |= zip(population.names[clients], replies.lambdas.tolist(), strict=True)
        for name, text in wave.warnings:
            if name not in self.failures:
                self._warnings.append(f"{name}: {printable(text)}")
        return clients, replies.losses

    def _without_failures(self, clients: Index, replies: WaveReplies) -> tuple[Index, WaveReplies]:
        """Drop the replies that are not finite, and note their clients as failed."""
        sound: Flags = abs(replies.losses).max(1) < LARGEST
        if len(replies.updates):
            sound[replies.owners[~finite_rows(replies.updates)]] = False
        if sound.all():
            return clients, replies
        names = self._population.names[clients[~sound]]
        self.failures |= dict.fromkeys(names, dropped(NotFinite()))
        return clients[sound], replies.only(sound)

    def _add(
        self, clients: Index, replies: WaveReplies, accumulator: Accumulator, *, by_objective: bool
    ) -> None:
        if by_objective:
            keys = self.setup.objectives
            weights = self._weights(clients)[replies.owners, replies.keys]
            losses = replies.losses[replies.owners, replies.keys]
        else:
            keys = [MODEL]
            weights = self._client_weights(clients)
            losses = replies.losses.sum(1) / self._population.held[clients].sum(1)
        accumulator.add_many(keys, replies.keys, replies.updates, weights, losses)

    def _count_uploads(self, work: LocalWork) -> None:
        """Count the bytes of the vectors in the replies that were used."""
        if work.returns == "nothing":
            return
        updates = len(self._clients)
        if work.by_objective:
            updates = int(self._population.held[self._clients].sum())
        parameters = self._state.parameters
        numbers = updates * (work.sketch or len(parameters))
        self._federation.received_bytes += numbers * parameters.itemsize

    def _weights(self, clients: Index) -> Floats:
        """How much each client counts in each objective's mean."""
        table = self._population.labelled if self._by_rows else self._population.held
        return table[clients].astype(float)

    def _client_weights(self, clients: Index) -> Floats:
        rows = self._population.rows
        return rows[clients].astype(float) if self._by_rows else np.ones(len(clients))
