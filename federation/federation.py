"""The clients of a run, by name, behind any Flower Grid."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fedpareto.core.errors import SitesGone, listing
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import FoldUpdates, Masked, NoisyUpdate, Request, Update
from fedpareto.core.protocol.nodes import NamedNodes, OwnNodes
from fedpareto.core.settings import Experiment
from fedpareto.core.warning_log import WarningLog
from fedpareto.federation.cohorts.base import Failure
from fedpareto.federation.opening.arrivals import POLL_SECONDS
from fedpareto.federation.opening.joining import ClientRegistry
from fedpareto.privacy.choice import protection_of

from .exchange import Exchange, Nodes, ReplyT
from .state import RunSetup, ServerState

if TYPE_CHECKING:
    from flwr.app import Message

log = logging.getLogger(__name__)

REST_ROUNDS = (2, 8, 32, 128, 512)
"""How many rounds a client sits out after each timeout in a row."""
LONGEST_TIMEOUT = 30 * 86400
GRACE_SECONDS = 10
"""How long a round waits for a newcomer at most, so that a quick one misses nothing."""
OFFLINE = Failure("offline", "it is not connected, or still busy")


def warnings_of(grid: Nodes) -> WarningLog:
    return grid.warnings if isinstance(grid, NamedNodes) else WarningLog()


class Federation:
    """The clients that have joined a run. Making one opens the run, or takes its `setup` up."""

    def __init__(
        self,
        experiment: Experiment,
        grid: Nodes,
        run: str,
        warnings: WarningLog | None = None,
        *,
        setup: RunSetup | None = None,
        initial: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.run = run
        self.experiment = experiment
        self.job = ClientJob.of(experiment)
        self.protection = protection_of(self.job)
        self.warnings = warnings or warnings_of(grid)
        self.received_bytes = 0
        self.needs_everyone = False
        """Whether a round waits for every holder, though a bad reply only costs that client."""
        self.timeout = experiment.timeout
        self.waited = 0.0
        """The seconds that the current round has spent waiting for absent clients."""
        self.retained: Sequence[ServerState] = ()
        """Other states that the run may go back to, so that clients keep their models of them."""
        self._grid = grid
        self._strikes: Counter[str] = Counter()
        self._back_in: dict[str, int] = {}
        self._round = 0
        self._timed_out = False
        self._awaiting: list[str] = []
        self._resumed = setup is not None
        self._everyone: list[str] = []
        """Once they have all joined, the holders among nodes that never leave."""
        self._registry = ClientRegistry(
            experiment, grid, run=run, protection=self.protection, warnings=self.warnings
        )
        self.setup = setup or self._registry.open(initial)
        if setup:
            self._registry.resume(setup, experiment.client_names or sorted(setup.clients))

    def reassemble(self) -> None:
        """In a resumed run, give all its clients a timeout to come back."""
        if self._resumed:
            self.gather(len(self._holders()))
            self.await_joining(self._registry.join_seconds)

    @property
    def awaited(self) -> int:
        """How many clients a round waits for before it asks."""
        return len(self._holders()) if self.needs_everyone else self.quorum

    def lacks_someone(self, failures: Mapping[str, Failure]) -> bool:
        """Whether a client is absent that a round may not go without."""
        holders = self._holders() if self.needs_everyone else ()
        return any(failures[name].is_absence for name in holders if name in failures)

    def never_asked(self) -> dict[str, str]:
        """Say why each expected client is in no round: it never joined, or was removed."""
        if self._everyone:
            return {}
        clients, holders = self.setup.clients, set(self._holders())
        expected = self.experiment.client_names or ()
        unknown = {name: "it has not joined" for name in expected if name not in clients}
        gone = (name for name, client in clients.items() if client.labelled and name not in holders)
        return unknown | dict.fromkeys(gone, "it was removed from the federation")

    def require_enough_left(self) -> None:
        """Raise if those who were not removed can never make a quorum."""
        if len(self._holders()) < self.quorum:
            raise SitesGone(
                f"The run cannot go on without {listing(self.never_asked())}, since each round "
                f"needs {self.quorum} sites (privacy.absent). The model so far is kept, and can be "
                "used. To train it further, start a new run of the other sites with start_from."
            )

    @property
    def is_out_of_patience(self) -> bool:
        limit = self.experiment.give_up_after
        return limit is not None and self.waited >= limit

    def begin_waiting(self) -> None:
        self.waited, self._timed_out, self._awaiting = 0.0, False, []

    def pause(self) -> bool:
        """Wait a moment for an absent client. Return False if `give_up_after` forbids that."""
        if self.is_out_of_patience:
            return False
        time.sleep(POLL_SECONDS)
        self.waited += POLL_SECONDS
        return True

    def allow_more_time(self) -> None:
        """A client that a round needs and that is slower than the timeout would stall the run."""
        if self._timed_out:
            self._timed_out, self.timeout = False, min(2 * self.timeout, LONGEST_TIMEOUT)

    @property
    def quorum(self) -> int:
        """The replies that a round needs: `min_clients`, or else half of those asked."""
        holders = len(self._holders())
        most_absent = self.protection.most_absent
        if most_absent is not None:
            everyone = self.experiment.client_count or holders
            return max(everyone - most_absent, min(self.experiment.min_clients or 0, holders))
        asked = min(self.experiment.clients_per_round or holders, holders)
        return max(min(self.experiment.min_clients or -(-asked // 2), holders), 1)

    @property
    def traffic(self) -> Counter[str]:
        """The bytes of all the replies that were read from each client."""
        traffic: Counter[str] = Counter()
        for node, size in self._registry.traffic.items():
            traffic[self._registry.names.get(node, f"Node {node}")] += size
        return traffic

    def gather(self, least: int, round: int | None = None) -> tuple[list[str], dict[str, Failure]]:
        """Let newcomers in; return who is at hand and who is not. Wait a timeout for `least`.

        In a `round`, a client that was too slow of late rests, unless it is needed.
        """
        if self._everyone:
            return self._everyone, {}
        timeout = self.experiment.timeout
        deadline, self._round = time.monotonic() + timeout, round or self._round
        while True:
            if self._registry.admit(self.setup):
                self.await_joining(min(timeout / 2, GRACE_SECONDS, deadline - time.monotonic()))
            online, nodes = set(self._grid.get_node_ids()), self._registry.nodes
            holders = self._holders()
            absent = {name: OFFLINE for name in holders if nodes.get(name) not in online}
            if not absent or len(holders) - len(absent) >= least or time.monotonic() > deadline:
                break
            if self._awaiting != list(absent):
                log.info("Waiting for %s.", listing(absent))
            self._awaiting = list(absent)
            if not self.pause():
                break
        for name, back in self._back_in.items():
            if round and round < back and name in holders and len(holders) - len(absent) > least:
                absent[name] = Failure("resting", f"it was too slow, and rests until round {back}")
        present = sorted(name for name in holders if name not in absent)
        if isinstance(self._grid, OwnNodes) and not absent:
            self._everyone = present
        return present, absent

    def await_joining(self, seconds: float) -> None:
        """Wait so long at most for the newcomers that are at work on joining."""
        deadline = time.monotonic() + seconds
        while self._registry.joining and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 5)
            self._registry.admit(self.setup)

    def honest_holders(self) -> list[str]:
        return [name for name in self._holders() if not self.setup.clients[name].corrupt]

    def honest_at_hand(self, least: int, round: int) -> list[str]:
        present, _ = self.gather(least, round)
        return [name for name in present if not self.setup.clients[name].corrupt]

    def idle_clients(self) -> list[str]:
        """The clients that have joined and hold no objective."""
        return [name for name in self._registry.nodes if not self.setup.clients[name].labelled]

    def about_model(self, state: ServerState, client: str) -> dict[str, Any]:
        """Return the fields that every request with the global model has."""
        model: dict[str, Any] = {"parameters": state.parameters, "buffers": state.buffers}
        if state.fold:
            model["fold"] = state.fold
        return {
            "run": self.run,
            "round": state.round,
            "accepted": state.accepted.get(client, 0),
            "keep": [other.accepted[client] for other in self.retained if client in other.accepted],
            **model,
        }

    def prepare(self, requests: Mapping[str, Request]) -> Exchange:
        by_node = {self._registry.nodes[name]: requests[name] for name in sorted(requests)}
        return Exchange(
            grid=self._grid,
            requests=by_node,
            names=self._registry.names,
            setup=self.setup,
            job=self.job,
            timeout=self.timeout,
            traffic=self._registry.traffic,
        )

    def receive(
        self,
        exchange: Exchange,
        kind: type[ReplyT],
        failures: dict[str, Failure],
        arrived: Iterable[Message] | None = None,
    ) -> Iterator[tuple[str, ReplyT]]:
        """Yield checked replies lazily, in name order. Whoever gives none enters `failures`."""
        for node, outcome in exchange.replies(kind, arrived):
            name = exchange.names[node]
            if not isinstance(outcome, Failure):
                if isinstance(outcome, Update | FoldUpdates | NoisyUpdate | Masked):
                    self._strikes.pop(name, None)
                    self._back_in.pop(name, None)
                yield name, outcome
                continue
            failures[name] = outcome
            if outcome.kind == "timeout":
                self._timed_out = True
                self._rest(name)
        self.received_bytes += exchange.received_bytes

    def _rest(self, name: str) -> None:
        rounds = REST_ROUNDS[min(self._strikes[name], len(REST_ROUNDS) - 1)]
        self._strikes[name] += 1
        self._back_in[name] = self._round + 1 + rounds
        if self._strikes[name] == 2 and not self.needs_everyone:
            self.warnings.add(
                f"{name} keeps taking longer than timeout = {self.experiment.timeout:g} s, so it "
                "is asked less and less often. To keep it in every round, raise timeout."
            )

    def _holders(self) -> list[str]:
        """A client that was removed from the federation is neither awaited nor counted."""
        if self._everyone:
            return self._everyone
        removed = self._grid.removed() if isinstance(self._grid, NamedNodes) else ()
        removed = set(removed).difference(
            map(self._registry.names.get, self._grid.get_node_ids()) if removed else ()
        )
        clients = self.setup.clients
        return [name for name, client in clients.items() if client.labelled and name not in removed]
