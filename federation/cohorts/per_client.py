"""Clients as objectives (Mohri, Sivek and Suresh, 2019): `data.assignment = "per-client"`.

The clients train the run's one objective as ever. Only the server keeps their updates apart.
"""

from dataclasses import replace
from typing import Any

from fedpareto.core.protocol.work import LocalWork
from fedpareto.core.tensors import Tensor
from fedpareto.federation.state import ClientInfo, RunSetup

from .accumulators import Accumulator, KeepsReplies, Replies
from .base import Aggregate, Cohort


def per_client(setup: RunSetup) -> RunSetup:
    """Return the setup in which each client that holds the one objective has its own copy."""
    [spec] = setup.task.objectives
    holders = {name: client for name, client in sorted(setup.clients.items()) if client.labelled}
    specs = [spec.model_copy(update={"name": name}) for name in holders]
    task = setup.task
    return replace(
        setup,
        task=type(task)(
            input_shape=task.input_shape,
            objectives=specs,
            features=task.features,
            layout=task.layout,
        ),
        clients={
            name: ClientInfo(rows=own.rows, labelled={name: own.rows}, corrupt=own.corrupt)
            for name, own in holders.items()
        },
        reach=dict.fromkeys(holders, setup.reach[spec.name]),
    )


class PerClientCohort(Cohort):
    """Shows an algorithm each client's update and loss as those of an objective."""

    def __init__(self, cohort: Cohort) -> None:
        self.setup = per_client(cohort.setup)
        self._losses: dict[str, float] = {}
        self._cohort = cohort

    def aggregate(self, work: LocalWork, accumulator: Accumulator) -> Aggregate:
        """Each objective has one holder, so the accumulator has nothing to average."""
        kept: list[Replies] = []

        def keep(replies: Replies) -> Tensor:
            kept.append(replies)
            return replies.updates[0]

        keeping = KeepsReplies(self._cohort.setup.objectives, accumulator.by_rows, keep)
        found = self._cohort.aggregate(work, keeping)
        [replies] = kept
        names = list(found.clients)
        self._losses = dict(zip(names, replies.losses.tolist(), strict=True))
        return replace(found, keys=names, means=replies.updates.double(), losses=self._losses)

    def with_losses(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Add the clients' losses to a round's figures. Stationarity holds only if all answered."""
        if len(self._losses) < len(self.setup.objectives):
            metrics = {key: own for key, own in metrics.items() if "stationar" not in key}
        return metrics | {"losses": self._losses}
