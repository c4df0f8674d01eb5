"""What a round's replies say beside their updates: who came, losses, buffers, choices."""

import logging
import statistics
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from fedpareto.core.errors import Diverged, NoQuorum, listing, printable
from fedpareto.core.protocol.messages import Update
from fedpareto.core.settings import Experiment

from .aggregators import Averager
from .runtime.checks import NOT_FINITE
from .runtime.federation import Federation

log = logging.getLogger(__name__)


class Tally:
    """Passes a round's replies on, one at a time, and raises at their end if too few came."""

    def __init__(
        self,
        experiment: Experiment,
        federation: Federation,
        replies: Iterable[tuple[str, Update]],
        quorum: int,
    ) -> None:
        self.losses: dict[str, dict[str, float]] = {}
        """By client, and then by objective."""
        self.lambdas: dict[str, float] = {}
        self._by_rows = experiment.averages_by_rows
        self._federation = federation
        self._replies = replies
        self._quorum = quorum
        self._robust = experiment.strategy.aggregator != "mean"
        self._buffers = Averager(["buffers"], "median" if self._robust else "mean")

    def __iter__(self) -> Iterator[tuple[str, Update]]:
        for name, reply in self._replies:
            self.losses[name] = reply.losses
            if reply.chosen_lambda is not None:
                self.lambdas[name] = reply.chosen_lambda
            if len(reply.buffers):
                self._buffers.add(["buffers"], reply.buffers[None], [self.weight(name)], [0])
            for warning in reply.warnings:
                log.warning("%s: %s", name, printable(warning))
            yield name, reply
        self.require_quorum()

    def require_quorum(self) -> None:
        """Forget the clients that were lost since they replied, and raise if too few are left."""
        missed, quorum = self._federation.missed, self._quorum
        for name in missed.keys() & self.losses.keys():
            del self.losses[name]
        if len(self.losses) >= quorum:
            return
        broken = [name for name, why in missed.items() if NOT_FINITE in why]
        if len(self.losses) + len(broken) >= quorum:
            raise Diverged(f"the updates of {listing(broken)} are not finite")
        absent = listing(f"{name} ({why})" for name, why in missed.items())
        raise NoQuorum(
            f"{len(self.losses)} clients answered and {quorum} are needed. Absent: {absent}."
        )

    def weight(self, name: str, objective: str | None = None) -> float:
        """How much a client counts in a mean."""
        if not self._by_rows:
            return 1.0
        client = self._federation.setup.clients[name]
        return client.rows if objective is None else client.labelled[objective]

    def buffers(self, before: Tensor) -> Tensor:
        return self._buffers.result()[1][0].to(before.dtype) if len(before) else before

    def mean_losses(self, clients: Iterable[str]) -> dict[str, float]:
        """Average each objective's loss over those of the clients that hold it."""
        sums: dict[str, list[float]] = {}
        for name in clients:
            for objective, loss in self.losses[name].items():
                weight, total = self.weight(name, objective), sums.setdefault(objective, [0.0, 0.0])
                total[0] += weight * loss
                total[1] += weight
        objectives = self._federation.setup.objectives
        return {name: sums[name][0] / sums[name][1] for name in objectives if name in sums}

    def trusted_losses(self, objectives: Sequence[str]) -> dict[str, float]:
        """The losses that steer a rule: means, or medians under a robust aggregator."""
        if not self._robust:
            means = self.mean_losses(self.losses)
            return {name: means[name] for name in objectives}
        reported = self.losses.values()
        return {o: statistics.median(own[o] for own in reported if o in own) for o in objectives}

    def typical_loss(self) -> float:
        return statistics.median(abs(f) for own in self.losses.values() for f in own.values())
