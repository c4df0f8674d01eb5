"""A simulation's cohort, which keeps its books as arrays and sends no client a message."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.protocol.messages import Probe, Train
from fedpareto.core.protocol.work import LocalWork
from fedpareto.data.rows import Index
from fedpareto.federation.cohorts.accumulators import Accumulator, for_buffers
from fedpareto.federation.cohorts.base import (
    MODEL,
    Aggregate,
    CombinesUpdates,
    Failure,
    ProbesLosses,
)
from fedpareto.federation.cohorts.drawn import DrawnCohort, RoundRecord
from fedpareto.federation.cohorts.loss_table import LossTable
from fedpareto.federation.federation import Federation
from fedpareto.federation.rounds import Rounds
from fedpareto.federation.state import ServerState
from fedpareto.federation.sum_journal import SumJournal
from fedpareto.training.holdings import Floats
from fedpareto.training.sketch import Sketcher
from fedpareto.training.updates.base import update_of

from .roster import Roster
from .wave_trainer import CohortRequest, WaveTrainer


def names_for_waves(federation: Federation) -> list[str]:
    """Have all clients join, and list those that train. List none if each must be asked alone."""
    names, absent = federation.gather(0)
    trains_lanes = federation.job.work.returns != "sums"
    if absent or federation.protection.is_binding or not trains_lanes:
        return []
    return names


class WaveRounds(Rounds):
    """Rounds whose training needs no messages. Evaluation still asks client by client."""

    def __init__(
        self, federation: Federation, journal: SumJournal, *, roster: Roster, trainer: WaveTrainer
    ) -> None:
        super().__init__(federation, journal)
        self._roster = roster
        self._trainer = trainer
        self._places = dict(zip(roster.names, itertools.count()))

    def _cohort(
        self, state: ServerState, names: list[str], absent: dict[str, Failure], quorum: int
    ) -> DrawnCohort:
        places = np.fromiter(map(self._places.__getitem__, names), np.int64, len(names))
        return WaveCohort(
            self.federation,
            state,
            roster=self._roster,
            trainer=self._trainer,
            clients=places,
            quorum=quorum,
        )


class WaveCohort(DrawnCohort, CombinesUpdates, ProbesLosses):
    """Gives what a `GridCohort` of the same clients would, and counts what they would upload."""

    def __init__(
        self,
        federation: Federation,
        state: ServerState,
        *,
        roster: Roster,
        trainer: WaveTrainer,
        clients: Index,
        quorum: int,
    ) -> None:
        super().__init__(
            federation, state, names=roster.names[clients].tolist(), absent={}, quorum=quorum
        )
        self._roster = roster
        self._trainer = trainer
        self._clients = clients
        """Those that have not failed, by their places in the roster."""
        self._rows = int(roster.rows[clients].sum())
        self._warnings: list[str] = []
        self._reported: LossTable | None = None
        self._whole: tuple[list[str], Tensor, Tensor] | None = None

    def of_fold(self, state: ServerState, *, without: str | None) -> "WaveCohort":
        return WaveCohort(
            self._federation,
            state,
            roster=self._roster,
            trainer=self._trainer,
            clients=self._clients[self._roster.names[self._clients] != without],
            quorum=self._without(without)["quorum"],
        )

    def aggregate(self, work: LocalWork, accumulator: Accumulator) -> Aggregate:
        self._by_rows = accumulator.by_rows
        if self.failures:  # in another fold
            names = self._roster.names[self._clients]
            self._clients = self._clients[[name not in self.failures for name in names]]
            self._require(len(self._clients))
        buffers = for_buffers(accumulator, MODEL)
        reply = self._trainer.train(self._request_for(work), accumulator, buffers)
        self._clients = reply.clients
        self._warnings += reply.warnings
        self.failures |= reply.failures
        self.lambdas |= reply.lambdas
        self._require(len(self._clients))
        table = self._table(reply.losses)
        self._reported = table
        self._count_uploads(work)

        by_objective = table.medians() if accumulator.robust else table.means()
        keys = list(by_objective) if work.by_objective else accumulator.keys
        means = accumulator.result(keys) if keys else torch.zeros(0, 0)
        if work.sketch and work.returns == "gradients":  # the mean of sketches is the mean's sketch
            task_specific = self.setup.task.layout.parameters.mask(work.task_specific)
            self._whole = keys, means, task_specific
            seed = self._federation.job.seed
            means = Sketcher.draw(seed, self._state.round, work.sketch, task_specific)(means)
        before = self._state.buffers
        self.outcome = Aggregate(
            keys=keys,
            means=means,
            losses=by_objective,
            clients=table.names,
            buffers=buffers.result([MODEL])[0].to(before.dtype) if len(before) else before,
            failures=dict(self.failures),
            warnings=self._warnings + accumulator.warnings,
        )
        return self.outcome

    def shares(self, by_rows: bool) -> dict[str, float]:
        self._by_rows = by_rows
        weights = self._roster.weights(self._clients, by_rows=by_rows)
        total = self._roster.client_weights(self._clients, by_rows=by_rows).sum()
        shares = zip(self.setup.objectives, (weights.sum(0) / total).tolist(), strict=True)
        return {objective: share for objective, share in shares if share}

    def combine(self, coefficients: Mapping[str, tuple[float, float]]) -> Tensor:
        assert self._whole is not None
        keys, means, task_specific = self._whole
        shared, heads = means.new_tensor([coefficients[key] for key in keys]).T @ means
        self._federation.received_bytes += len(self._clients) * self._state.parameters.nbytes
        return torch.where(task_specific, heads, shared)

    def falls(self, parameters: Tensor) -> dict[str, float]:
        assert self._reported is not None
        trial = replace(self._state, parameters=parameters)
        probe = Probe(**self._federation.about_model(trial, ""))
        losses = self._trainer.losses(self._clients, probe)
        return self._table(self._reported.losses - losses).means()

    def record(self) -> RoundRecord:
        assert self._reported is not None
        return self._reported.record()

    def _table(self, figures: Floats) -> LossTable:
        return LossTable(
            names=self._roster.names[self._clients].tolist(),
            objectives=self.setup.objectives,
            losses=figures,
            weights=self._roster.weights(self._clients, by_rows=self._by_rows),
            honest=~self._roster.corrupt[self._clients],
        )

    def _request_for(self, work: LocalWork) -> CohortRequest:
        federation = self._federation
        clients = self._clients
        about = federation.about_model(self._state, "")
        share = (federation.experiment.local.round_rows or 0) / max(self._rows, 1)
        rounds = np.zeros((len(clients), 1), np.int64)
        if work.personal or update_of(federation.job.work).state_name:
            names = self._roster.names[clients].tolist()
            states = [self._state, *federation.retained]
            accepted = [[state.accepted.get(name, 0) for name in names] for state in states]
            rounds = np.array(accepted, np.int64).T
        return CohortRequest(
            common=Train(**about, **dict(work), participants=len(self._names)),
            clients=clients,
            batch_sizes=np.rint(share * self._roster.rows[clients]).astype(np.int64),
            rounds=rounds,
        )

    def _count_uploads(self, work: LocalWork) -> None:
        """Count the bytes of the vectors in the replies that were used."""
        self._federation.received_bytes += len(self._clients) * self._state.buffers.nbytes
        if work.returns == "nothing":
            return
        updates = len(self._clients)
        if work.by_objective:
            updates = int(self._roster.held[self._clients].sum())
        parameters = self._state.parameters
        numbers = updates * (work.sketch or len(parameters))
        self._federation.received_bytes += numbers * parameters.itemsize
