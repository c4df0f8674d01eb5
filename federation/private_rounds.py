"""The frame around a round, for a run with differential privacy or secure sums."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fedpareto.core.errors import FedparetoError, UserError, listing
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Closing, Evaluate, Evaluation, NoisyScores
from fedpareto.federation.cohorts.base import Failure
from fedpareto.federation.cohorts.grid import GridCohort
from fedpareto.federation.cohorts.protected import MaskedCohort, NoisyCohort
from fedpareto.objectives.noisy_scores import score_from, width_of
from fedpareto.objectives.offsets import Floats
from fedpareto.privacy.secure_sum.unmasking import UnreadableSum
from fedpareto.privacy.sums import Blocks, pooled_evaluation
from fedpareto.strategies.base import Metrics

from .attendance import Attendance
from .checks import check_pooled
from .evaluation import Results, collect_pooled
from .exchange import Exchange
from .federation import Federation
from .rounds import Rounds
from .state import ServerState
from .sum_journal import SumJournal

if TYPE_CHECKING:
    from flwr.app import Message

MOST_VOID = 3
"""So many void rounds in a row stop the run, before it has spent all its numbers."""


def rounds_of(federation: Federation, journal: SumJournal | None = None) -> Rounds:
    if federation.experiment.private:
        return PrivateRounds(federation, journal or SumJournal())
    return Rounds(federation)


class PrivateRounds(Rounds):
    """A round whose sum cannot be read is void: its number is spent, and the model stays."""

    def __init__(self, federation: Federation, journal: SumJournal) -> None:
        super().__init__(federation)
        self._job = ClientJob.of(self.experiment)
        assert self._job.privacy is not None
        self._settings = self._job.privacy
        self._journal = journal
        self._void = 0
        self._chooses_lambda = False
        if problems := list(self._problems()):
            raise UserError(" ".join(problems[:5]))
        if self._job.masked and not self._job.noisy and self._settings.absent:
            federation.warnings.add(
                "With privacy.absent above 0 and no epsilon, the difference of two rounds can give "
                "an absent site's update away."
            )
        if self._job.offsets or self._job.baselines:
            federation.warnings.add(
                "In a private run, offsets and baselines stay at the sites. Each site's own report "
                "has them."
            )

    def configure_train(self, state: ServerState) -> GridCohort:
        self._await_regulars(state)
        return super().configure_train(state)

    def aggregate_train(
        self, before: ServerState, cohort: GridCohort
    ) -> tuple[ServerState, Metrics]:
        received = self.federation.received_bytes
        try:
            state, line = super().aggregate_train(before, cohort)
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
        return state, line | ({"losses": {}} if self._job.noisy else {})

    def evaluates(self, round: int) -> bool:
        return round == self.experiment.rounds if self._job.noisy else super().evaluates(round)

    def configure_evaluate(self, state: ServerState, closing: Closing | None = None) -> Exchange:
        """The sites are asked later, in as many exchanges as it takes."""
        return self.federation.prepare({})

    def aggregate_evaluate(
        self, state: ServerState, exchange: Exchange, arrived: Iterable[Message] | None = None
    ) -> Results:
        federation = self.federation
        if self._job.noisy and state.round < self.experiment.rounds:
            return Results()
        names, absent = self._await_regulars(state)
        try:
            pooled = self._pooled_scores(state, names, absent)
            cohort = self._cohort(state, names, absent, federation.quorum)
            measured = self.algorithm.evaluate(state, cohort)
        except UnreadableSum as error:
            federation.warnings.add(f"Round {state.round} has no figures: {error}.")
            return Results()
        results = collect_pooled(federation.setup.task, pooled)
        return replace(results, summary=results.summary | measured)

    def _await_regulars(self, state: ServerState) -> tuple[list[str], dict[str, Failure]]:
        """Wait for as many sites as the last round had, so that a restart changes nothing."""
        clients, accepted = self.federation.setup.clients, state.accepted
        last = [n for n, c in clients.items() if c.labelled and accepted.get(n, 0) == state.round]
        return self.federation.gather(max(len(last), self.federation.awaited))

    def _pooled_scores(
        self, state: ServerState, names: list[str], absent: dict[str, Failure]
    ) -> Evaluation:
        federation = self.federation
        attendance = self._attendance(state, absent, federation.quorum)

        def request(name: str) -> Evaluate:
            return Evaluate(**federation.about_model(state, name))

        if self._job.masked:
            return attendance.secure_sum("evaluate", names, request, self._read, by_rows=True)[1]
        sums: dict[str, Floats] = {}
        for reply in attendance.replies("evaluate", names, request, NoisyScores).values():
            sums |= {s: sums.get(s, 0) + np.array(vector) for s, vector in reply.sums.items()}
        return self._from_noisy(sums)

    def _read(self, means: Blocks) -> Evaluation:
        if self._job.noisy:
            return self._from_noisy({s: mean * sites for (_, s), (mean, sites) in means.items()})
        check_pooled(pooled := pooled_evaluation(means), self.federation.setup)
        return pooled

    def _from_noisy(self, sums: Mapping[str, Floats]) -> Evaluation:
        scores: dict[str, Any] = {}
        for name, vector in sums.items():
            spec = self.federation.setup.task.specs[name]
            if score := score_from(spec, vector.reshape(width_of(spec))):
                scores[name] = {"test": score}
        return Evaluation(scores={"global": scores})

    def _cohort(
        self, state: ServerState, names: list[str], absent: dict[str, Failure], quorum: int
    ) -> GridCohort:
        kind = MaskedCohort if self._job.masked else NoisyCohort
        return kind(state, names, self._attendance(state, absent, quorum))

    def _attendance(
        self, state: ServerState, absent: dict[str, Failure], quorum: int
    ) -> Attendance:
        return Attendance(
            self.federation, self._job, self._journal, state.round, dict(absent), quorum
        )

    def _problems(self) -> Iterator[str]:
        """Yield why the sites that have joined cannot make up this job's secure sums."""
        setup, settings = self.federation.setup, self._settings
        if not self._job.masked:
            return
        idle = [name for name, client in setup.clients.items() if not client.labelled]
        if len(idle) > settings.absent:
            yield f"{listing(idle)} holds no objective, and so would be absent from every sum."
        one_vector = self._job.work.returns in ("difference", "mixture")
        least = settings.min_sites + settings.absent * one_vector
        for name in () if self._job.noisy else setup.objectives:
            if (holders := sum(name in c.labelled for c in setup.clients.values())) < least:
                yield (
                    f"Only {holders} of the sites can hold {name}, and its secure sum needs "
                    f"{least}. Leave it out, lower privacy.min_sites, or add privacy.epsilon."
                )
