"""The memory back end's cohort, which trains, checks and averages a wave as whole tensors."""

import itertools
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic_core import to_json
from torch import Tensor

from fedpareto.core.errors import printable
from fedpareto.core.protocol.limits import LARGEST, NotFinite, finite_rows
from fedpareto.core.protocol.messages import Combination, Losses, Train, Update, size_of
from fedpareto.core.protocol.work import LocalWork
from fedpareto.data.rows import Index
from fedpareto.federation.cohorts.accumulators import Accumulator, RunningMean
from fedpareto.federation.cohorts.base import MODEL, Aggregate, Failure
from fedpareto.federation.cohorts.grid import GridCohort
from fedpareto.federation.cohorts.loss_table import LossTable
from fedpareto.federation.exchange import dropped
from fedpareto.federation.federation import Federation
from fedpareto.federation.rounds import Rounds
from fedpareto.federation.state import ServerState
from fedpareto.objectives.offsets import Floats
from fedpareto.training.simulation.measuring import losses_on
from fedpareto.training.simulation.population import Population
from fedpareto.training.simulation.row_sets import TRAIN
from fedpareto.training.simulation.wave import Wave, waves
from fedpareto.training.simulation.wave_plan import Asked

_NO_LOSSES = size_of(Losses(losses={}))
_NO_UPDATE = size_of(Update(losses={}, updates=torch.zeros(0), buffers=torch.zeros(0)))
"""The bytes of replies that hold nothing."""


class WaveRounds(Rounds):
    """Rounds whose training needs no messages. Evaluation still asks client by client."""

    def __init__(self, federation: Federation, population: Population) -> None:
        super().__init__(federation)
        self._population = population
        self._places = dict(zip(population.names, itertools.count()))

    def _cohort(
        self, state: ServerState, names: list[str], absent: dict[str, Failure], quorum: int
    ) -> GridCohort:
        places = np.fromiter(map(self._places.__getitem__, names), np.int64, len(names))
        return WaveCohort(self.federation, state, self._population, places, quorum)


class WaveCohort(GridCohort):
    """Gives what a `GridCohort` of the same clients would, and counts what they would upload."""

    def __init__(
        self,
        federation: Federation,
        state: ServerState,
        population: Population,
        clients: Index,
        quorum: int,
    ) -> None:
        super().__init__(federation, state, population.names[clients].tolist(), {}, quorum)
        self._population = population
        self._clients = clients
        """Those that have not failed, by their places in the population."""
        self._rows = int(population.rows[clients].sum())
        self._reported: LossTable | None = None
        self._whole: tuple[list[str], Tensor, Tensor] | None = None

    def aggregate(self, work: LocalWork, accumulator: Accumulator) -> Aggregate:
        self._by_rows, state = accumulator.by_rows, self._state
        about = self._federation.about_model(state, "")
        request = Train(**about, **dict(work), participants=len(self._names))
        sums_suffice = isinstance(accumulator, RunningMean)
        done = waves(self._population, request, self._asked(work), sums_suffice=sums_suffice)
        clients, losses = zip(*(self._fold(wave, work, accumulator) for wave in done), strict=True)
        self._clients = np.concatenate(clients)
        self._require(len(self._clients))
        self._reported = table = self._table(np.concatenate(losses))
        by_objective = table.medians() if accumulator.robust else table.means()
        keys = list(by_objective) if work.by_objective else accumulator.keys
        means = accumulator.result(keys) if keys else torch.zeros(0, 0)
        if work.sketch and work.returns == "gradients":  # the mean of sketches is the mean's sketch
            self._whole = keys, means, self.setup.task.layout.parameters.mask(work.task_specific)
            means = self._population.site.sketcher(request)(means)
        warnings = self._warnings + accumulator.warnings
        self.outcome = Aggregate(
            keys, means, by_objective, state.buffers, dict(self.failures), warnings
        )
        return self.outcome

    def shares(self, by_rows: bool) -> dict[str, float]:
        self._by_rows, clients = by_rows, self._clients
        held = self._weights(clients).sum(0) / self._client_weights(clients).sum()
        shares = zip(self.setup.objectives, held.tolist(), strict=True)
        return {objective: share for objective, share in shares if share}

    def combine(self, coefficients: Mapping[str, tuple[float, float]]) -> Tensor:
        assert self._whole is not None
        keys, means, task_specific = self._whole
        shared, heads = means.new_tensor([coefficients[key] for key in keys]).T @ means
        reply = Combination(update=self._state.parameters)
        self._federation.received_bytes += len(self._clients) * size_of(reply)
        return torch.where(task_specific, heads, shared)

    def falls(self, parameters: Tensor) -> dict[str, float]:
        clients = self._clients
        losses = losses_on(self._population, clients, TRAIN, parameters[None], 0 * clients)
        self._count(_NO_LOSSES, clients, losses)
        return self._table(self.reported().losses - losses).means()

    def reported(self) -> LossTable:
        assert self._reported is not None
        return self._reported

    def _table(self, figures: Floats) -> LossTable:
        names, corrupt = self._population.names, self._population.corrupt
        clients, objectives = self._clients, self.setup.objectives
        weights = self._weights(clients)
        return LossTable(names[clients].tolist(), objectives, figures, weights, ~corrupt[clients])

    def _asked(self, work: LocalWork) -> Asked:
        federation, clients = self._federation, self._clients
        share = (federation.experiment.local.round_rows or 0) / max(self._rows, 1)
        sizes = np.rint(share * self._population.rows[clients]).astype(np.int64)
        names = self._population.names[clients].tolist()
        states = [self._state, *federation.retained] if work.personal else []
        accepted = [list(map(state.accepted.get, names, itertools.repeat(0))) for state in states]
        rounds = np.array(accepted or np.zeros((1, len(names))), np.int64).T
        return Asked(clients, sizes, rounds, self._weights(clients))

    def _fold(self, wave: Wave, work: LocalWork, accumulator: Accumulator) -> tuple[Index, Floats]:
        """Drop the replies that are not finite, and add the others. Return whose those are."""
        sound: NDArray[np.bool_] = abs(wave.losses).max(1) < LARGEST
        if wave.pooled is None:
            sound[wave.owners[~finite_rows(wave.updates)]] = False
        if not sound.all():
            names = self._population.names[wave.clients[~sound]]
            self.failures |= dict.fromkeys(names, dropped(NotFinite()))
            wave.keep(sound)
        if len(wave.updates):
            self._add(wave, work, accumulator)
        if work.personal and self._population.lambdas.shape[1] > 1:
            names = self._population.names[wave.clients]
            self.lambdas |= zip(names, wave.lambdas.tolist(), strict=True)
        told = (pair for pair in wave.warnings if pair[0] not in self.failures)
        self._warnings += [f"{name}: {printable(text)}" for name, text in told]
        x = self._state.parameters
        self._count(_NO_UPDATE, wave.clients, wave.losses)
        self._federation.received_bytes += len(wave.owners) * (work.sketch or len(x)) * x.itemsize
        if work.personal:
            self._federation.received_bytes += _digits(wave.lambdas) - len("null") * len(
                wave.clients
            )
        return wave.clients, wave.losses

    def _add(self, wave: Wave, work: LocalWork, accumulator: Accumulator) -> None:
        if wave.pooled is not None:
            weights, losses = wave.pooled, np.zeros_like(wave.pooled)
        elif work.by_objective:
            weights = self._weights(wave.clients)[wave.owners, wave.keys]
            losses = wave.losses[wave.owners, wave.keys]
        else:
            weights = self._client_weights(wave.clients)
            losses = wave.losses.sum(1) / self._population.held[wave.clients].sum(1)
        keys = self.setup.objectives if work.by_objective else [MODEL]
        accumulator.add_many(keys, wave.keys, wave.updates, weights, losses)

    def _weights(self, clients: Index) -> Floats:
        """How much each client counts in each objective's mean."""
        table = self._population.labelled if self._by_rows else self._population.held
        return table[clients].astype(float)

    def _client_weights(self, clients: Index) -> Floats:
        rows = self._population.rows
        return rows[clients].astype(float) if self._by_rows else np.ones(len(clients))

    def _count(self, empty: int, clients: Index, losses: Floats) -> None:
        """Count the bytes of replies that would take so many if they were `empty` of losses."""
        held = self._population.held[clients]
        keys = [len(to_json(name).decode() + ":,") for name in self.setup.objectives]
        frames = len(clients) * (empty - len(","))
        self._federation.received_bytes += frames + int(held.sum(0) @ keys) + _digits(losses[held])


def _digits(numbers: Floats) -> int:
    """Count the characters that these numbers take in a message."""
    return len(to_json(numbers.tolist())) - len("[]") - max(len(numbers) - 1, 0)
