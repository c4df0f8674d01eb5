"""A cohort whose clients each send their own exact reply, through a Grid."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.errors import printable
from fedpareto.core.protocol.messages import (
    Combination,
    Combine,
    FoldUpdates,
    Losses,
    Probe,
    Train,
    Update,
)
from fedpareto.core.protocol.work import LocalWork
from fedpareto.federation.exchange import Exchange
from fedpareto.federation.federation import Federation
from fedpareto.federation.queries.folds import replies_in, together
from fedpareto.federation.state import ServerState

from .accumulators import Accumulator, for_buffers
from .base import MODEL, Aggregate, ClientsLost, CombinesUpdates, Failure, ProbesLosses
from .drawn import DrawnCohort, RoundRecord
from .loss_table import LossTable

if TYPE_CHECKING:
    from flwr.app import Message


class GridCohort(DrawnCohort, CombinesUpdates, ProbesLosses):
    """Replies are folded as they come, so that memory does not grow with the clients."""

    def __init__(
        self,
        federation: Federation,
        state: ServerState,
        *,
        names: Sequence[str],
        absent: Mapping[str, Failure],
        quorum: int,
    ) -> None:
        super().__init__(federation, state, names=names, absent=absent, quorum=quorum)
        self._losses: dict[str, dict[str, float]] = {}
        """By client that still counts, and by objective."""
        self._warnings: list[str] = []
        self._sent: Exchange | None = None
        self._fetched: tuple[LocalWork, dict[str, Update]] | None = None
        """Replies that are held: sketches, or those that came together with other folds'."""

    def of_fold(self, state: ServerState, *, without: str | None) -> GridCohort:
        return GridCohort(self._federation, state, **self._without(without))

    def fetch_with(self, folds: Sequence[DrawnCohort], work: LocalWork) -> None:
        cohorts = [self, *cast(Sequence[GridCohort], folds)]
        by_client: dict[str, list[Train]] = {}
        replies: list[dict[str, Update]] = []
        for cohort in cohorts:
            for name, request in cohort._requests(work, cohort._not_failed()).items():
                by_client.setdefault(name, []).append(request)
            replies.append({})
            cohort._fetched = work, replies[-1]
        exchange = self._federation.prepare({n: together(own) for n, own in by_client.items()})
        for name, reply in self._federation.receive(exchange, FoldUpdates, self.failures):
            for request, update in zip(by_client[name], replies_in(reply), strict=True):
                replies[request.fold][name] = update

    def messages(self, work: LocalWork, patience: float) -> list[Message]:
        if work.returns == "mixture" or self._federation.job.fold_count:
            return []  # such a round has more to ask, so it sends its own
        self._sent = self._prepare(work)
        return self._sent.messages(patience)

    def aggregate(self, work: LocalWork, accumulator: Accumulator) -> Aggregate:
        self._by_rows = accumulator.by_rows
        self._losses = {}
        buffers = for_buffers(accumulator, MODEL)
        for name, reply in self._updates(work):
            self._add_reply(name, reply, work, accumulator)
            if len(reply.buffers):
                buffers.add([MODEL], reply.buffers[None], [self.weight(name)], [0])
        self._require_quorum()

        table = self._tabulate(self._losses)
        losses = table.medians() if accumulator.robust else table.means()
        keys = list(losses) if work.by_objective else accumulator.keys
        before = self._state.buffers
        self.outcome = Aggregate(
            keys=keys,
            means=accumulator.result(keys) if keys else torch.zeros(0, 0),
            losses=losses,
            clients=table.names,
            buffers=buffers.result([MODEL])[0].to(before.dtype) if len(before) else before,
            failures=dict(self.failures),
            warnings=self._warnings + accumulator.warnings,
        )
        return self.outcome

    def combine(self, coefficients: Mapping[str, tuple[float, float]]) -> Tensor:
        assert self._fetched is not None
        totals = dict.fromkeys(coefficients, 0.0)
        for name, held in self._losses.items():
            for objective in held:
                totals[objective] += self.weight(name, objective)
        requests = {}
        for name, held in self._losses.items():
            parts = {s: self.weight(name, s) / totals[s] for s in held}
            requests[name] = Combine(
                run=self._federation.run,
                round=self._state.round,
                fold=self._state.fold,
                shared=[coefficients[objective][0] * part for objective, part in parts.items()],
                own=[coefficients[objective][1] * part for objective, part in parts.items()],
                task_specific=self._fetched[0].task_specific,
            )

        direction = torch.zeros_like(self._state.parameters, dtype=torch.float64)
        exchange = self._federation.prepare(requests)
        for _, reply in self._federation.receive(exchange, Combination, self.failures):
            direction += reply.update
        self._require_quorum()
        if len(self._losses) < len(requests):
            raise ClientsLost
        return direction

    def falls(self, parameters: Tensor) -> dict[str, float]:
        federation = self._federation
        trial = replace(self._state, parameters=parameters)
        requests = {name: Probe(**federation.about_model(trial, name)) for name in self._losses}
        falls = {}
        for name, reply in federation.receive(federation.prepare(requests), Losses, self.failures):
            falls[name] = {s: self._losses[name][s] - loss for s, loss in reply.losses.items()}
        self._require_quorum()
        return self._tabulate(falls).means()

    def record(self) -> RoundRecord:
        return self._tabulate(self._losses).record()

    def _add_reply(
        self, name: str, reply: Update, work: LocalWork, accumulator: Accumulator
    ) -> None:
        self._losses[name] = reply.losses
        losses = list(reply.losses.values())
        if work.by_objective:
            weights = [self.weight(name, objective) for objective in reply.losses]
            accumulator.add(list(reply.losses), reply.updates, weights, losses)
        elif work.returns != "nothing":
            accumulator.add([MODEL], reply.updates, [self.weight(name)], [statistics.fmean(losses)])
        if reply.chosen_lambda is not None:
            self.lambdas[name] = reply.chosen_lambda
        self._warnings += [f"{name}: {printable(warning)}" for warning in reply.warnings]

    def _tabulate(self, figures: Mapping[str, Mapping[str, float]]) -> LossTable:
        objectives = self.setup.objectives
        cells = [
            (row[s], self.weight(name, s)) if s in row else (0, 0)
            for name, row in figures.items()
            for s in objectives
        ]
        losses, weights = np.array(cells, float).T.reshape(2, len(figures), len(objectives))
        honest = np.array([not self.setup.clients[name].corrupt for name in figures], bool)
        return LossTable(
            names=list(figures),
            objectives=objectives,
            losses=losses,
            weights=weights,
            honest=honest,
        )

    def _prepare(self, work: LocalWork) -> Exchange:
        return self._federation.prepare(self._requests(work, self._not_failed()))

    def _updates(self, work: LocalWork) -> Iterator[tuple[str, Update]]:
        """Sketches are small and kept, so that a round which lost a client trains nobody again."""
        if self._fetched is None or self._fetched[0] != work:
            arrived = self.arrived if self._sent else None
            exchange = self._sent or self._prepare(work)
            replies = self._federation.receive(exchange, Update, self.failures, arrived)
            self._sent = self.arrived = None
            if not work.sketch:
                return replies
            self._fetched = work, dict(replies)
        return (pair for pair in self._fetched[1].items() if pair[0] not in self.failures)

    def _require_quorum(self) -> None:
        """Forget the clients that were lost since they replied, and raise if too few are left."""
        for name in self.failures:
            self._losses.pop(name, None)
        self._require(len(self._losses))
