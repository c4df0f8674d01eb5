"""What all cohorts of fedpareto's own clients share: their requests, and the round's record."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fedpareto.core.errors import Diverged, listing
from fedpareto.core.protocol.messages import Train
from fedpareto.core.protocol.work import LocalWork
from fedpareto.federation.federation import Federation
from fedpareto.federation.state import ServerState

from .base import Aggregate, Failure, KnowsHolders, short_of_quorum

if TYPE_CHECKING:
    from flwr.app import Message


@dataclass(frozen=True)
class RoundRecord:
    """Who `answered` in a round, and the `idle` objectives that none of those trained.

    `losses` are the honest clients' means, and `typical_loss` is a median over all. A round whose
    losses stayed at the sites has neither.
    """

    answered: Sequence[str]
    idle: list[str]
    losses: dict[str, float]
    typical_loss: float | None


class DrawnCohort(KnowsHolders):
    """The clients that were drawn for a round.

    After `aggregate`, `outcome` is what it returned. `failures` covers the clients that do not
    count, and `lambdas` has the one that each other client chose for its personal model.
    """

    def __init__(
        self,
        federation: Federation,
        state: ServerState,
        *,
        names: Sequence[str],
        absent: Mapping[str, Failure],
        quorum: int,
    ) -> None:
        self.setup = federation.setup
        self.failures = dict(absent)
        self.lambdas: dict[str, float] = {}
        self.outcome: Aggregate | None = None
        self.arrived: Iterable[Message] | None = None
        self._federation = federation
        self._state = state
        self._names = names
        self._quorum = quorum
        self._by_rows = False

    @abstractmethod
    def record(self) -> RoundRecord: ...

    def messages(self, work: LocalWork, patience: float) -> list[Message]:
        """Return the requests, if any, that Flower's own loop may send. It then sets `arrived`."""
        return []

    @abstractmethod
    def of_fold(self, state: ServerState, *, without: str | None) -> DrawnCohort:
        """Return the same clients, but for one, as a cohort for a fold's model."""

    def fetch_with(self, folds: Sequence[DrawnCohort], work: LocalWork) -> None:
        """Ask for this work in one exchange with the folds' cohorts, if that saves any."""

    @property
    def has_clients(self) -> bool:
        return bool(self._names)

    def require_present(self) -> None:
        """Raise before anybody is asked, if those at hand could not make the round count."""
        self._require(len(self._names))

    def shares(self, by_rows: bool) -> dict[str, float]:
        self._by_rows = by_rows
        members = self._members()
        held = dict.fromkeys(self.setup.objectives, 0.0)
        for name in members:
            for objective in self.setup.clients[name].labelled:
                held[objective] += self.weight(name, objective)
        total = sum(map(self.weight, members))
        return {objective: weight / total for objective, weight in held.items() if weight}

    def weight(self, name: str, objective: str | None = None) -> float:
        """How much a client counts in a mean."""
        return self.setup.clients[name].weight(objective, by_rows=self._by_rows)

    def _members(self) -> Sequence[str]:
        """List the clients that `shares` goes by."""
        return self._not_failed()

    def _without(self, name: str | None) -> dict[str, Any]:
        """Return the arguments that make a cohort of the other clients."""
        names = [other for other in self._names if other != name]
        quorum = self._quorum - (len(names) < len(self._names))
        return {"names": names, "absent": self.failures, "quorum": max(quorum, 1)}

    def _not_failed(self) -> list[str]:
        return [name for name in self._names if name not in self.failures]

    def _requests(self, work: LocalWork, names: Iterable[str]) -> dict[str, Train]:
        """Each client's batch is its share of `local.round_rows`."""
        federation = self._federation
        clients = self.setup.clients
        round_rows = 0 if work.full_batch else federation.experiment.local.round_rows or 0
        share = round_rows / max(sum(clients[name].rows for name in self._names), 1)
        fields = {**dict(work), "participants": len(self._names)}
        requests = {}
        for name in names:
            fields["batch_size"] = round(share * clients[name].rows)
            requests[name] = Train(**federation.about_model(self._state, name), **fields)
        return requests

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
