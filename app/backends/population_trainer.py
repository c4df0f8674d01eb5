"""Training, checking and averaging many clients as whole tensors. Those go together in waves."""

import numpy as np

from fedpareto.core.errors import printable
from fedpareto.core.protocol.limits import LARGEST, NotFinite, finite_rows
from fedpareto.core.protocol.messages import Probe
from fedpareto.data.rows import Index
from fedpareto.federation.cohorts.accumulators import Accumulator, RunningMean
from fedpareto.federation.cohorts.base import MODEL
from fedpareto.federation.exchange import dropped
from fedpareto.training.holdings import Flags, Floats
from fedpareto.training.simulation.array_wave import ArrayWave
from fedpareto.training.simulation.measuring import training_losses
from fedpareto.training.simulation.pooling import can_pool, pool
from fedpareto.training.simulation.population import Population
from fedpareto.training.simulation.requests import Requests
from fedpareto.training.wave import WaveReplies

from .roster import Roster
from .wave_trainer import CohortReply, CohortRequest, WaveTrainer


class PopulationTrainer(WaveTrainer):
    """The `population` and the `roster` have the same clients. They weigh the same in all folds."""

    def __init__(self, population: Population, roster: Roster) -> None:
        folds = range(1, population.site.job.fold_count + 1)
        self._by_fold = [population, *map(population.in_fold, folds)]
        self._roster = roster

    def train(
        self, request: CohortRequest, updates: Accumulator, buffers: Accumulator
    ) -> CohortReply:
        requests = Requests(
            population=self._by_fold[request.common.fold],
            common=request.common,
            clients=request.clients,
            batch_sizes=request.batch_sizes,
            rounds=request.rounds,
        )
        pooled = isinstance(updates, RunningMean) and can_pool(requests)
        waves = map(ArrayWave, requests.in_waves(pooled=pooled))
        return CohortReply.together([self._fold(wave, updates, pooled=pooled) for wave in waves])

    def losses(self, clients: Index, model: Probe) -> Floats:
        return training_losses(self._by_fold[model.fold], clients, model.parameters)

    def _fold(self, wave: ArrayWave, accumulator: Accumulator, *, pooled: bool) -> CohortReply:
        """Train a wave, and add its finite replies."""
        plan = wave.plan()
        if pooled:
            weights = self._roster.weights(wave.clients, by_rows=accumulator.by_rows)
            means = pool(wave, plan, weights)
            if means:
                no_losses = np.zeros_like(means.weights)
                objectives = self._roster.objectives
                accumulator.add_many(objectives, means.keys, means.means, means.weights, no_losses)
                return CohortReply(clients=wave.clients, losses=means.losses)

        replies = wave.answer(plan)
        is_finite = _finite_replies(replies)
        clients = wave.clients[is_finite]
        failures = {}
        if not is_finite.all():
            replies = replies.only(is_finite)
            failed = self._roster.names[wave.clients[~is_finite]]
            failures = dict.fromkeys(failed, dropped(NotFinite()))
        if len(replies.updates):
            self._add(clients, replies, accumulator, by_objective=wave.request.by_objective)
        lambdas = {}
        if wave.request.personal and len(wave.population.site.job.ditto_lambdas) > 1:
            lambdas = dict(zip(self._roster.names[clients], replies.lambdas.tolist(), strict=True))
        warnings = [
            f"{name}: {printable(text)}" for name, text in wave.warnings if name not in failures
        ]
        return CohortReply(
            clients=clients,
            losses=replies.losses,
            failures=failures,
            lambdas=lambdas,
            warnings=warnings,
        )

    def _add(
        self, clients: Index, replies: WaveReplies, accumulator: Accumulator, *, by_objective: bool
    ) -> None:
        roster = self._roster
        if by_objective:
            keys = roster.objectives
            table = roster.weights(clients, by_rows=accumulator.by_rows)
            weights = table[replies.owners, replies.keys]
            losses = replies.losses[replies.owners, replies.keys]
        else:
            keys = [MODEL]
            weights = roster.client_weights(clients, by_rows=accumulator.by_rows)
            losses = replies.losses.sum(1) / roster.held[clients].sum(1)
        accumulator.add_many(keys, replies.keys, replies.updates, weights, losses)


def _finite_replies(replies: WaveReplies) -> Flags:
    is_finite: Flags = abs(replies.losses).max(1) < LARGEST
    if len(replies.updates):
        is_finite[replies.owners[~finite_rows(replies.updates)]] = False
    return is_finite
