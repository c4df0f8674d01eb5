"""A cohort whose clients' replies come through a protection, as `Sums`."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedpareto.core.protocol.messages import Combine, Request
from fedpareto.core.protocol.work import LocalWork
from fedpareto.core.sums import Sums
from fedpareto.federation.federation import Federation
from fedpareto.federation.poll import RoundPoll
from fedpareto.federation.queries.base import SummedQuery
from fedpareto.federation.queries.table import COMBINE, ROUND_SUMS, TRAIN
from fedpareto.federation.state import ServerState
from fedpareto.federation.sum_journal import SumJournal
from fedpareto.privacy.protection import Contribution, pooled
from fedpareto.privacy.secure_sum.unmasking import UnreadableSum, reading_a_sum

from .accumulators import Accumulator
from .base import MODEL, Aggregate, CombinesUpdates, Failure, RowSum, SumsRows
from .drawn import DrawnCohort, RoundRecord


class ProtectedCohort(DrawnCohort, SumsRows):
    """It gets a contribution from each site, or one from all of them, and folds either alike."""

    def __init__(
        self,
        federation: Federation,
        state: ServerState,
        *,
        names: Sequence[str],
        absent: Mapping[str, Failure],
        quorum: int,
        journal: SumJournal,
    ) -> None:
        super().__init__(federation, state, names=names, absent=absent, quorum=quorum)
        self._journal = journal
        self._work: LocalWork | None = None
        self._answered: list[str] = []
        self._losses: dict[str, float] = {}

    def of_fold(self, state: ServerState, *, without: str | None) -> "ProtectedCohort":
        """Only a run without protection has folds, so its sites may be asked again."""
        return type(self)(self._federation, state, **self._without(without), journal=SumJournal())

    def aggregate(self, work: LocalWork, accumulator: Accumulator) -> Aggregate:
        self._by_rows = accumulator.by_rows
        contributions = self._collect(
            TRAIN,
            phase=work.phase,
            request_for=lambda name: self._requests(work, [name])[name],
            by_rows=self._by_rows,
        )
        if any(own.left_out and not own.sums.of_kind("loss") for own in contributions):
            raise UnreadableSum("no objective has privacy.min_sites holders in it")
        self._work = work
        self._answered = [site for contribution in contributions for site in contribution.sites]
        with reading_a_sum():
            self.outcome = self._fold(contributions, work, accumulator)
        return self.outcome

    def sum(self, phase: str, **fields: Any) -> RowSum:
        query = ROUND_SUMS[phase]
        about_model = partial(self._federation.about_model, self._state)
        contributions = self._collect(
            query,
            phase=phase,
            request_for=lambda name: query.request(**about_model(name) | fields),
            by_rows=False,
        )
        self._answered = [site for contribution in contributions for site in contribution.sites]
        self.outcome = Aggregate(
            keys=[],
            means=torch.zeros(0, 0),
            losses={},
            clients=self._answered,
            buffers=self._state.buffers,
            failures=dict(self.failures),
            warnings=[],
        )
        size = query.size(self.setup.task, self._federation.job, self._state.round)
        with reading_a_sum():
            total = query.read(pooled(contributions), size)
        alone = (own for own in contributions if len(own.sites) == 1)
        by_site = {own.sites[0]: query.read(own.sums, size) for own in alone}
        return RowSum(total, sites=len(self._answered), by_site=by_site)

    def noise_at_one_site(self, release: str) -> float:
        return self._federation.protection.noise_at_one_site(release)

    def record(self) -> RoundRecord:
        held = {s for name in self._answered for s in self.setup.clients[name].labelled}
        trained = self._losses.keys() or held
        sizes = [abs(loss) for loss in self._losses.values()]
        return RoundRecord(
            answered=self._answered,
            idle=[objective for objective in self.setup.objectives if objective not in trained],
            losses=self._losses,
            typical_loss=statistics.median(sizes) if sizes else None,
        )

    def _collect(
        self,
        query: SummedQuery[Any],
        *,
        phase: str,
        request_for: Callable[[str], Request],
        by_rows: bool,
    ) -> list[Contribution]:
        poll = RoundPoll(
            federation=self._federation,
            journal=self._journal,
            query=query,
            round=self._state.round,
            phase=phase,
            sites=self._not_failed(),
            request_for=request_for,
            failures=self.failures,
            quorum=self._quorum,
        )
        return poll.collect(by_rows=by_rows)

    def _fold(
        self, contributions: Sequence[Contribution], work: LocalWork, accumulator: Accumulator
    ) -> Aggregate:
        updated: set[str] = set()
        others = Sums()
        for contribution in contributions:
            updated.update(self._add_updates(contribution.sums, work, accumulator))
            others += Sums({k: own for k, own in contribution.sums.items() if k[0] != "update"})

        reported = others.of_kind("loss")
        objectives = self.setup.objectives
        self._losses = {s: float(reported[s].values[0]) for s in objectives if s in reported}
        buffers = self._state.buffers
        if ("buffers",) in others:
            change = _vector(others["buffers",].values, len(buffers))
            buffers = (buffers + change).to(buffers.dtype)

        keys = [key for key in accumulator.keys if key in updated]
        if work.returns != "nothing" and not keys:
            raise UnreadableSum("it holds no update")
        found = Aggregate(
            keys=keys,
            means=accumulator.result(keys) if keys else torch.zeros(0, 0),
            losses=self._losses,
            clients=self._answered,
            buffers=buffers,
            failures=dict(self.failures),
            warnings=accumulator.warnings,
        )
        if work.by_objective and self._step_noise:
            return self._as_noisy_sketches(found, work)
        return found

    def _add_updates(self, sums: Sums, work: LocalWork, accumulator: Accumulator) -> list[str]:
        """Hand one contribution's updates to the accumulator, and return their keys."""
        updates = sums.of_kind("update")
        width = work.update_width(len(self._state.parameters), noisy=bool(self._step_noise))
        if not work.by_objective:
            updates = {MODEL: sums["update",]} if work.returns != "nothing" else {}
        keys = [key for key in accumulator.keys if key in updates]
        if keys:
            rows = torch.stack([_vector(updates[key].values, width) for key in keys])
            weights = [float(updates[key].weight) if self._by_rows else 1.0 for key in keys]
            accumulator.add(keys, rows, weights, [math.nan] * len(keys))
        return keys

    def _as_noisy_sketches(self, found: Aggregate, work: LocalWork) -> Aggregate:
        """Say how much noise the sketches have. Each ends in a loss, if losses were asked for."""
        clients = self.setup.clients
        variances = {}
        for objective in found.keys:
            holders = [name for name in self._answered if objective in clients[name].labelled]
            total = sum(map(self.weight, holders))
            parts = [self.weight(name) / total / clients[name].rows for name in holders]
            variances[objective] = self._step_noise**2 * sum(part**2 for part in parts)
        losses = dict.fromkeys(found.keys, math.nan)
        if work.exact_losses:
            losses = dict(zip(found.keys, found.means[:, -1].clamp(min=0).tolist(), strict=True))
        sketches = found.means[:, : work.sketch]
        return replace(found, means=sketches, losses=losses, variances=variances)

    @property
    def _step_noise(self) -> float:
        return self._federation.protection.step_noise

    def _members(self) -> Sequence[str]:
        """A request must not depend on who is at hand, since it may have to be made again."""
        if self._work and self._work.phase == "train":
            return self._answered
        return [name for name, client in self.setup.clients.items() if client.labelled]


class ProtectedSketchCohort(ProtectedCohort, CombinesUpdates):
    """For a run whose sketched rounds have a second exchange."""

    def combine(self, coefficients: Mapping[str, tuple[float, float]]) -> Tensor:
        """All sites get the same coefficients, for their own could single one of them out."""
        assert self._work is not None
        pairs = [coefficients.get(name, (0.0, 0.0)) for name in self.setup.objectives]
        request = Combine(
            run=self._federation.run,
            round=self._state.round,
            shared=[shared for shared, _ in pairs],
            own=[own for _, own in pairs],
            task_specific=self._work.task_specific,
        )
        self._journal.fix(self._state.round, "combine", self._answered)
        [summed] = self._collect(
            COMBINE, phase="combine", request_for=lambda _: request, by_rows=False
        )
        with reading_a_sum():
            return _vector(summed.sums["update",].total, len(self._state.parameters))


def _vector(values: Any, size: int) -> Tensor:
    return torch.from_numpy(values.reshape(size))
