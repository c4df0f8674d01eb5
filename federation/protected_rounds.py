"""The frame around a round, for a run whose sites answer each request only once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fedpareto.core.errors import FedparetoError, UserError
from fedpareto.core.protocol.messages import Closing, Evaluate, Request
from fedpareto.core.sums import Sums
from fedpareto.privacy.protection import pooled
from fedpareto.privacy.secure_sum.unmasking import UnreadableSum, reading_a_sum

from .algorithm import Front, Metrics
from .cohorts.base import Failure
from .cohorts.drawn import DrawnCohort
from .cohorts.protected import ProtectedCohort, ProtectedSketchCohort
from .cohorts.shared_noise import SharedNoiseCohort
from .evaluation import Results, collect_pooled
from .exchange import Exchange
from .federation import Federation
from .noisy_evaluation import noisy_results, unscored_results
from .poll import RoundPoll
from .queries.base import SummedQuery
from .queries.table import COMBINE, EVALUATE, FRONT
from .rounds import Rounds
from .state import ServerState
from .sum_journal import SumJournal

if TYPE_CHECKING:
    from flwr.app import Message

MOST_VOID = 3
"""So many void rounds in a row stop the run, before it has spent all its numbers."""


def rounds_of(federation: Federation, journal: SumJournal | None = None) -> Rounds:
    kind = ProtectedRounds if federation.protection.is_binding else Rounds
    return kind(federation, journal or SumJournal())


class ProtectedRounds(Rounds):
    """A round whose sum cannot be read is void: its number is spent, and the model stays."""

    def __init__(self, federation: Federation, journal: SumJournal) -> None:
        super().__init__(federation, journal)
        self._void = 0
        setup = federation.setup
        holdings = {name: client.labelled for name, client in setup.clients.items()}
        problems = list(federation.protection.problems(holdings, setup.objectives))
        if problems:
            raise UserError(" ".join(problems[:5]))
        federation.warnings.add(*federation.protection.warnings())

    def configure_train(self, state: ServerState) -> DrawnCohort:
        self._await_last_rounds_sites(state)
        return super().configure_train(state)

    def aggregate_train(
        self, before: ServerState, cohort: DrawnCohort
    ) -> tuple[ServerState, Metrics]:
        received = self.federation.received_bytes
        try:
            played = super().aggregate_train(before, cohort)
        except UnreadableSum as error:
            if self._void + 1 >= MOST_VOID:
                raise FedparetoError(
                    f"{error}, after {self._void} void rounds. The model so far is kept."
                ) from error
            self._void += 1
            return replace(before, round=before.round + 1), {
                "clients": 0,
                "upload_bytes": self.federation.received_bytes - received,
                "void": str(error),
                "missed": {name: failure.reason for name, failure in cohort.failures.items()},
                "idle": self.federation.setup.objectives,
            }
        self._void = 0
        return played

    def configure_evaluate(self, state: ServerState, closing: Closing | None = None) -> Exchange:
        """The sites are asked later, in as many exchanges as it takes."""
        return self.federation.prepare({})

    def aggregate_evaluate(
        self, state: ServerState, exchange: Exchange, arrived: Iterable[Message] | None = None
    ) -> Results:
        federation = self.federation
        if not federation.protection.may_evaluate(state.round):
            has_ended = state.round == federation.job.rounds
            return unscored_results(federation.setup, federation.job) if has_ended else Results()
        names, absent = self._await_last_rounds_sites(state)
        try:
            sums, sites = self._sum(
                EVALUATE,
                state,
                lambda name: Evaluate(**federation.about_model(state, name)),
                names=names,
                absent=absent,
            )
            results = self._results(sums, sites)
            cohort = self._cohort(state, names, absent, federation.quorum)
            measured = self.algorithm.evaluate(state, cohort) if state.round else {}
        except UnreadableSum as error:
            federation.warnings.add(f"Round {state.round} has no figures: {error}.")
            return Results()
        return replace(results, summary=results.summary | measured)

    def evaluate_front(self, state: ServerState, front: Front) -> list[Results]:
        names, absent = self._await_last_rounds_sites(state)
        request = self._front_request(state, front)
        try:
            sums, sites = self._sum(FRONT, state, lambda _: request, names=names, absent=absent)
            with reading_a_sum():
                points = FRONT.by_point(sums, len(front.mixes))
            return [self._results(point, sites) for point in points]
        except UnreadableSum as error:
            self.federation.warnings.add(f"The front has no figures: {error}.")
            return [Results()] * len(front.mixes)

    def _await_last_rounds_sites(self, state: ServerState) -> tuple[list[str], dict[str, Failure]]:
        """Wait for as many sites as the last round had, so that a restart changes nothing."""
        last = [
            name
            for name, client in self.federation.setup.clients.items()
            if client.labelled and state.accepted.get(name, 0) == state.round
        ]
        return self.federation.gather(max(len(last), self.federation.awaited))

    def _sum(
        self,
        query: SummedQuery[Any],
        state: ServerState,
        request_for: Callable[[str], Request],
        *,
        names: list[str],
        absent: dict[str, Failure],
    ) -> tuple[Sums, list[str]]:
        """Return the sites' scores together, and the sites that are in them."""
        federation = self.federation
        poll = RoundPoll(
            federation=federation,
            journal=self._journal,
            query=query,
            round=state.round,
            phase=query.phases[0],
            sites=names,
            request_for=request_for,
            failures=dict(absent),
            quorum=federation.quorum,
        )
        contributions = poll.collect(by_rows=True)
        sites = [site for contribution in contributions for site in contribution.sites]
        return pooled(contributions), sites

    def _results(self, sums: Sums, sites: list[str]) -> Results:
        setup, protection = self.federation.setup, self.federation.protection
        with reading_a_sum():
            if protection.gives_exact_figures:
                return collect_pooled(setup.task, EVALUATE.read(sums, setup.task))
            return noisy_results(sums, setup, protection, sites)

    def _cohort(
        self, state: ServerState, names: list[str], absent: dict[str, Failure], quorum: int
    ) -> DrawnCohort:
        protection = self.federation.protection
        kind = ProtectedCohort
        if protection.shares_noise:
            kind = SharedNoiseCohort
        elif COMBINE.is_asked(protection):
            kind = ProtectedSketchCohort
        return kind(
            self.federation, state, names=names, absent=absent, quorum=quorum, journal=self._journal
        )
