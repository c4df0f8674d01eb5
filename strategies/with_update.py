"""The server's side of FedProx, SCAFFOLD and every other line of `UPDATES`.

The methods themselves are in `training/updates/`.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

from fedpareto.core.protocol.work import WorkPlan
from fedpareto.core.settings.parts import Part
from fedpareto.federation.cohorts.base import MODEL, Cohort
from fedpareto.federation.state import RunSetup, ServerState
from fedpareto.training.updates.base import LocalUpdate, UpdateContext

from .base import Metrics
from .ditto import FedAvg

BROADCAST_SUM = "broadcast_sum"
"""The server keeps its vector as a sum, so that the mean stays right when a client joins late."""


class FedAvgWithUpdate(FedAvg):
    """FedAvg, whose clients follow the local update that has the strategy's name."""

    def round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        if not self.update.broadcasts:
            return super().round(state, cohort)
        setup, x = cohort.setup, state.parameters
        everyone = self._weight_of(setup.clients, setup)

        # The server's vector goes out with the model.
        total = state.moments.get(BROADCAST_SUM, x.new_zeros(len(x)))
        broadcast = (total / everyone).to(x.dtype)
        work = self.local_work(state.round, setup).model_copy(update={"broadcast": broadcast})
        aggregate = cohort.aggregate(work, self.accumulator([MODEL], state.round))
        [difference] = aggregate.means

        # Its next value follows from δ, and from the share of the clients that answered.
        answered = self._weight_of(aggregate.clients, setup)
        context = UpdateContext(model=x, broadcast=broadcast, steps=work.steps, lr=work.lr)
        broadcast = self.update.next_broadcast(difference, answered / everyone, context)

        # w ← w + η δ
        state = self.descend(state, -difference, self.rates(state.round).server, setup)
        return replace(state, moments={**state.moments, BROADCAST_SUM: broadcast * everyone}), {}

    @cached_property
    def update(self) -> LocalUpdate:
        return cast(LocalUpdate, self._member("update", self.experiment.strategy.name))

    @property
    def keeps_client_state(self) -> bool:
        return self.update.state_name is not None

    def members(self) -> dict[str, Part]:
        return {"update": self.update, **super().members()}

    def plan(self) -> WorkPlan:
        settings = self.update.model_dump(mode="json")
        choice = {"update": self.experiment.strategy.name, "update_settings": settings}
        return super().plan().model_copy(update=choice)

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        if self.update.broadcasts and not self.averaging.linear:
            yield (
                f"{self.label.capitalize()} keeps a mean over all clients, which it cannot work "
                f'out from what {self.averaging.label} gives. Use "mean", or choose "fedprox".'
            )

    def _weight_of(self, names: Collection[str], setup: RunSetup) -> int:
        """How much these clients count in a mean, together."""
        holders = [setup.clients[name] for name in names if setup.clients[name].labelled]
        return sum(client.rows for client in holders) if self.averaging.by_rows else len(holders)
