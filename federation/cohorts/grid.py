"""A cohort of fedpareto's own clients, which answer one by one through a Grid."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.errors import Diverged, listing, printable
from fedpareto.core.protocol.messages import Combination, Combine, Losses, Probe, Train, Update
from fedpareto.core.protocol.work import LocalWork
from fedpareto.federation.exchange import Exchange
from fedpareto.federation.federation import Federation
from fedpareto.federation.state import ServerState

from .accumulators import Accumulator, KeepsReplies, RunningMean, median
from .base import MODEL, Aggregate, ClientsLost, Cohort, Failure, short_of_quorum
from .loss_table import LossTable

if TYPE_CHECKING:
    from flwr.app import Message


class GridCohort(Cohort):
    """The clients drawn for a round, and the round's record.

    After `aggregate`, `losses` and `lambdas` cover the clients that still count, and `failures`
    the others. Flower's own loop sends `messages` itself, and sets `arrived` to their replies.
    """

    def __init__(
        self,
        federation: Federation,
        state: ServerState,
        names: Sequence[str],
        absent: Mapping[str, Failure],
        quorum: int,
    ) -> None:
        self.setup = federation.setup
        self.failures = dict(absent)
        self.losses: dict[str, dict[str, float]] = {}
        self.lambdas: dict[str, float] = {}
        self.arrived: Iterable[Message] | None = None
        self.outcome: Aggregate | None = None
        self._federation = federation
        self._state = state
        self._names = names
        self._quorum = quorum
        self._by_rows = False
        self._warnings: list[str] = []
        self._exchange: Exchange | None = None
        self._sketched: tuple[LocalWork, dict[str, Update]] | None = None

    def messages(self, work: LocalWork, patience: float) -> list[Message]:
        if work.returns == "mixture":  # the round must weigh first, so it sends its own
            return []
        self._exchange = self._prepare(work)
        return self._exchange.messages(patience)

    def aggregate(self, work: LocalWork, accumulator: Accumulator) -> Aggregate:
        self._by_rows, self.losses = accumulator.by_rows, {}
        buffers: Accumulator = RunningMean([MODEL])
        if accumulator.robust:
            buffers = KeepsReplies([MODEL], False, lambda replies: median(replies.updates))
        for name, reply in self._updates(work):
            self.losses[name], losses = reply.losses, list(reply.losses.values())
            if work.by_objective:
                weights = [self.weight(name, objective) for objective in reply.losses]
                accumulator.add(list(reply.losses), reply.updates, weights, losses)
            elif work.returns != "nothing":
                mean = statistics.fmean(losses)
                accumulator.add([MODEL], reply.updates, [self.weight(name)], [mean])
            if len(reply.buffers):
                buffers.add([MODEL], reply.buffers[None], [self.weight(name)], [0])
            if reply.chosen_lambda is not None:
                self.lambdas[name] = reply.chosen_lambda
            self._warnings += [f"{name}: {printable(warning)}" for warning in reply.warnings]
        self._require_quorum()
        table = self.reported()
        by_objective = table.medians() if accumulator.robust else table.means()
        keys = list(by_objective) if work.by_objective else accumulator.keys
        before = self._state.buffers
        self.outcome = Aggregate(
            keys=keys,
            means=accumulator.result(keys) if keys else torch.zeros(0, 0),
            losses=by_objective,
            buffers=buffers.result([MODEL])[0].to(before.dtype) if len(before) else before,
            failures=dict(self.failures),
            warnings=self._warnings + accumulator.warnings,
        )
        return self.outcome

    def shares(self, by_rows: bool) -> dict[str, float]:
        self._by_rows, held = by_rows, dict.fromkeys(self.setup.objectives, 0.0)
        for name in (names := self._members()):
            for objective in self.setup.clients[name].labelled:
                held[objective] += self.weight(name, objective)
        total = sum(map(self.weight, names))
        return {objective: weight / total for objective, weight in held.items() if weight}

    def combine(self, coefficients: Mapping[str, tuple[float, float]]) -> Tensor:
        assert self._sketched is not None
        totals = dict.fromkeys(coefficients, 0.0)
        for name, losses in self.losses.items():
            for objective in losses:
                totals[objective] += self.weight(name, objective)
        requests = {}
        for name, losses in self.losses.items():
            parts = {s: self.weight(name, s) / totals[s] for s in losses}
            requests[name] = Combine(
                run=self._federation.run,
                round=self._state.round,
                shared=[coefficients[objective][0] * part for objective, part in parts.items()],
                own=[coefficients[objective][1] * part for objective, part in parts.items()],
                task_specific=self._sketched[0].task_specific,
            )
        direction = torch.zeros_like(self._state.parameters, dtype=torch.float64)
        exchange = self._federation.prepare(requests)
        for _, reply in self._federation.receive(exchange, Combination, self.failures):
            direction += reply.update
        self._require_quorum()
        if len(self.losses) < len(requests):
            raise ClientsLost
        return direction

    def falls(self, parameters: Tensor) -> dict[str, float]:
        federation, trial = self._federation, replace(self._state, parameters=parameters)
        requests = {name: Probe(**federation.about_model(trial, name)) for name in self.losses}
        falls = {
            name: {s: self.losses[name][s] - loss for s, loss in reply.losses.items()}
            for name, reply in federation.receive(
                federation.prepare(requests), Losses, self.failures
            )
        }
        self._require_quorum()
        return self._tabulate(falls).means()

    def weight(self, name: str, objective: str | None = None) -> float:
        """How much a client counts in a mean."""
        if not self._by_rows:
            return 1.0
        client = self.setup.clients[name]
        return client.rows if objective is None else client.labelled[objective]

    def reported(self) -> LossTable:
        """Return the losses of the clients that still count."""
        return self._tabulate(self.losses)

    def _tabulate(self, figures: Mapping[str, Mapping[str, float]]) -> LossTable:
        objectives, clients = self.setup.objectives, self.setup.clients
        cells = [
            (row[s], self.weight(name, s)) if s in row else (0, 0)
            for name, row in figures.items()
            for s in objectives
        ]
        losses, weights = np.array(cells, float).T.reshape(2, len(figures), len(objectives))
        honest = np.array([not clients[name].corrupt for name in figures], bool)
        return LossTable(list(figures), objectives, losses, weights, honest)

    def _members(self) -> Sequence[str]:
        return [name for name in self._names if name not in self.failures]

    def _prepare(self, work: LocalWork) -> Exchange:
        return self._federation.prepare(self._requests(work, self._members()))

    def _requests(self, work: LocalWork, names: Iterable[str]) -> dict[str, Train]:
        federation, fields = self._federation, {**dict(work), "participants": len(self._names)}
        rows = sum(self.setup.clients[name].rows for name in self._names)
        share = (federation.experiment.local.round_rows or 0) / max(rows, 1)
        requests = {}
        for name in names:
            own = self.setup.clients[name].rows
            fields["batch_size"] = 0 if work.full_batch else round(share * own)
            requests[name] = Train(**federation.about_model(self._state, name), **fields)
        return requests

    def _updates(self, work: LocalWork) -> Iterator[tuple[str, Update]]:
        """Sketches are small and kept, so that a round which lost a client trains nobody again."""
        if self._sketched is None or self._sketched[0] != work:
            arrived = self.arrived if self._exchange else None
            exchange = self._exchange or self._prepare(work)
            replies = self._federation.receive(exchange, Update, self.failures, arrived)
            self._exchange = self.arrived = None
            if not work.sketch:
                return replies
            self._sketched = work, dict(replies)
        return (pair for pair in self._sketched[1].items() if pair[0] not in self.failures)

    def _require_quorum(self) -> None:
        """Forget the clients that were lost since they replied, and raise if too few are left."""
        self.losses = {name: f for name, f in self.losses.items() if name not in self.failures}
        self._require(len(self.losses))

    def require_present(self) -> None:
        """Raise before anybody is asked, if those at hand could not make the round count."""
        self._require(len(self._names))

    def _require(self, answered: int) -> None:
        lacking = self._federation.lacks_someone(self.failures)
        if answered >= self._quorum and not lacking:
            return
        broken = [name for name, failure in self.failures.items() if failure.kind == "not finite"]
        if answered + len(broken) >= self._quorum and len(broken) > answered:
            raise Diverged(f"the updates of {listing(broken)} are not finite")
        absent = listing(f"{name} ({failure.reason})" for name, failure in self.failures.items())
        needed = "all" if lacking else self._quorum
        text = f"{answered} of the clients answered, and {needed} are needed. Absent: {absent}."
        raise short_of_quorum(text, self.failures)
