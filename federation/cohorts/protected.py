"""The cohorts of a private run: one that gets noisy replies, and one that gets only their sum."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fedpareto.core.protocol.messages import Combine, NoisyUpdate, Train, Update
from fedpareto.core.protocol.work import LocalWork
from fedpareto.federation.attendance import Attendance
from fedpareto.federation.state import ServerState
from fedpareto.privacy.dp.accounting import Mechanism
from fedpareto.privacy.secure_sum.unmasking import UnreadableSum
from fedpareto.privacy.sums import Blocks, Label

from .accumulators import Accumulator
from .base import MODEL, Aggregate
from .grid import GridCohort

if TYPE_CHECKING:
    from flwr.app import Message


class NoisyCohort(GridCohort):
    """Under differential privacy no loss leaves a site, but with a sketch. Others count as 0."""

    def __init__(self, state: ServerState, names: Sequence[str], attendance: Attendance) -> None:
        super().__init__(attendance.federation, state, names, {}, attendance.quorum)
        self.failures = attendance.failures
        self._attendance = attendance
        self._trained = False

    def messages(self, work: LocalWork, patience: float) -> list[Message]:
        return []

    def aggregate(self, work: LocalWork, accumulator: Accumulator) -> Aggregate:
        self.outcome = self._with_noise_levels(work, self._fold(work, accumulator))
        self._trained = work.phase == "train"
        return self.outcome

    def _fold(self, work: LocalWork, accumulator: Accumulator) -> Aggregate:
        return super().aggregate(work, accumulator)

    def _updates(self, work: LocalWork) -> Iterator[tuple[str, Update]]:
        replies = self._attendance.replies(
            work.phase, self._asked(), partial(self._request, work), NoisyUpdate
        )
        for name, reply in replies.items():
            losses = dict.fromkeys(self.setup.clients[name].labelled, 0.0)
            yield name, Update(losses=losses, updates=reply.updates, buffers=self._state.buffers)

    def _with_noise_levels(self, work: LocalWork, found: Aggregate) -> Aggregate:
        """Take the losses off the ends of noisy sketches, and say how much noise those have."""
        if not (self._attendance.job.noisy and work.by_objective):
            return found
        mechanism = Mechanism.of(self._attendance.job)
        deviation = mechanism.noise_multiplier * mechanism.settings.clip / mechanism.settings.rate
        variances, clients = {}, self.setup.clients
        for objective in found.keys:
            holders = [name for name in self.losses if objective in clients[name].labelled]
            total = sum(map(self.weight, holders))
            parts = (self.weight(name) / total / clients[name].rows for name in holders)
            variances[objective] = deviation**2 * sum(part**2 for part in parts)
        means, ends = found.means[:, : work.sketch], found.means[:, work.sketch :].sum(1)
        losses = dict(zip(found.keys, ends.clamp(min=0).tolist(), strict=True))
        return replace(found, means=means, losses=losses, variances=variances)

    def _request(self, work: LocalWork, name: str) -> Train:
        return self._requests(work, [name])[name]

    def _asked(self) -> Sequence[str]:
        return super()._members()

    def _members(self) -> Sequence[str]:
        """A request must not depend on who is at hand, since it may have to be made again."""
        if self._trained:
            return list(self.losses)
        return [name for name, client in self.setup.clients.items() if client.labelled]


class MaskedCohort(NoisyCohort):
    """Each of its sites is taken to have reported the mean losses."""

    def _fold(self, work: LocalWork, accumulator: Accumulator) -> Aggregate:
        self._by_rows, before = accumulator.by_rows, self._state.buffers
        width = (work.sketch or len(self._state.parameters)) + (
            self._attendance.job.noisy and work.exact_losses
        )

        def unpack(means: Blocks) -> Aggregate:
            losses = {
                name: float(means["loss", name].values[0]) if ("loss", name) in means else 0.0
                for name in self.setup.objectives
                if ("loss", name) in means or ("update", name) in means
            }
            rows = [_vector(means, ("update", name), width) for name in losses if work.by_objective]
            if not work.by_objective and work.returns != "nothing":
                rows = [_vector(means, ("update",), width)]
            moved = _vector(means, ("buffers",), len(before)) if ("buffers",) in means else 0
            return Aggregate(
                keys=list(losses) if work.by_objective else [MODEL] * len(rows),
                means=torch.stack(rows) if rows else torch.zeros(0, 0),
                losses=losses,
                buffers=(before + moved).to(before.dtype),
                failures=dict(self.failures),
                warnings=[],
            )

        names, found = self._attendance.secure_sum(
            work.phase, self._asked(), partial(self._request, work), unpack, by_rows=self._by_rows
        )
        unknown = self._attendance.job.noisy and not work.by_objective
        known = dict.fromkeys(self.setup.objectives, 0.0) if unknown else found.losses
        if not known:
            raise UnreadableSum("no objective has privacy.min_sites holders in it")
        clients = self.setup.clients
        self.losses = {n: {s: known[s] for s in clients[n].labelled if s in known} for n in names}
        self._sketched = work, {}
        return found

    def combine(self, coefficients: Mapping[str, tuple[float, float]]) -> Tensor:
        """All sites get the same coefficients, for their own could single one of them out."""
        assert self._sketched is not None
        pairs = [coefficients.get(name, (0.0, 0.0)) for name in self.setup.objectives]
        request = Combine(
            run=self._federation.run,
            round=self._state.round,
            shared=[shared for shared, _ in pairs],
            own=[own for _, own in pairs],
            task_specific=self._sketched[0].task_specific,
        )
        self._attendance.journal.fix(self._state.round, "combine", list(self.losses))
        unpack = partial(_vector, label=("update",), size=len(self._state.parameters))
        names, mean = self._attendance.secure_sum(
            "combine", (), lambda _: request, unpack, by_rows=False
        )
        return mean * len(names)


def _vector(means: Blocks, label: Label, size: int) -> Tensor:
    return torch.from_numpy(means[label].values.reshape(size))
