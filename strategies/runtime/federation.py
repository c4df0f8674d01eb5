"""The clients of a run, by name, behind any Flower Grid."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid
from torch import Tensor

from fedpareto.core.errors import listing
from fedpareto.core.protocol.flower import NamedGrid
from fedpareto.core.protocol.messages import Request
from fedpareto.core.settings import Experiment
from fedpareto.core.warning_log import WarningLog

from ..cohort import Failure
from ..state import RunSetup, ServerState
from .exchange import Exchange, ReplyT
from .registry import POLL_SECONDS, ClientRegistry

log = logging.getLogger(__name__)

OFFLINE = Failure("offline", "it is not connected, or still busy")


def warnings_of(grid: Grid) -> WarningLog:
    return grid.warnings if isinstance(grid, NamedGrid) else WarningLog()


class Federation:
    """The clients that have joined a run. Making one opens the run, or takes its `setup` up."""

    def __init__(
        self,
        experiment: Experiment,
        grid: Grid,
        run: str,
        warnings: WarningLog | None = None,
        *,
        setup: RunSetup | None = None,
        initial: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.run = run
        self.experiment = experiment
        self.warnings = warnings or warnings_of(grid)
        self.received_bytes = 0
        self.retained: Sequence[ServerState] = ()
        """Other states that the run may go back to, so that clients keep their models of them."""
        self._grid = grid
        self._registry = ClientRegistry(experiment, grid, run, self.warnings)
        self.setup = setup or self._registry.open(initial)
        if setup:
            self._registry.resume(setup, experiment.client_names or sorted(setup.clients))
            self.gather(len(self._holders()))

    @property
    def quorum(self) -> int:
        """The replies that a round needs: `min_clients`, or else half of those asked."""
        holders = len(self._holders())
        asked = min(self.experiment.clients_per_round or holders, holders)
        return min(self.experiment.min_clients or -(-asked // 2), holders)

    def gather(self, least: int) -> tuple[list[str], dict[str, Failure]]:
        """Let newcomers in; return who is at hand and who is not. Wait a timeout for `least`."""
        deadline, told = time.monotonic() + self.experiment.timeout, False
        while True:
            self._registry.admit(self.setup)
            online, nodes = set(self._grid.get_node_ids()), self._registry.nodes
            holders = self._holders()
            absent = {name: OFFLINE for name in holders if nodes.get(name) not in online}
            if len(holders) - len(absent) >= least or time.monotonic() > deadline:
                return sorted(name for name in holders if name not in absent), absent
            if not told:
                log.info("Waiting for %s.", listing(absent))
            told = True
            time.sleep(POLL_SECONDS)

    def idle_clients(self) -> list[str]:
        """The clients that have joined and hold no objective."""
        return [name for name in self._registry.nodes if not self.setup.clients[name].labelled]

    def about_model(self, state: ServerState, client: str) -> dict[str, Any]:
        """Return the fields that every request with the global model has."""
        model = {"parameters": state.parameters, "buffers": state.buffers}
        return {
            "run": self.run,
            "round": state.round,
            "accepted": state.accepted.get(client, 0),
            "keep": [other.accepted[client] for other in self.retained if client in other.accepted],
            **model,
        }

    def prepare(self, requests: Mapping[str, Request]) -> Exchange:
        by_node = {self._registry.nodes[name]: requests[name] for name in sorted(requests)}
        names, timeout = self._registry.names, self.experiment.timeout
        return Exchange(self._grid, by_node, names, self.setup, timeout)

    def receive(
        self,
        exchange: Exchange,
        kind: type[ReplyT],
        failures: dict[str, Failure],
        arrived: Iterable[Message] | None = None,
    ) -> Iterator[tuple[str, ReplyT]]:
        """Yield checked replies lazily, in name order. Whoever gives none enters `failures`."""
        for node, outcome in exchange.replies(kind, arrived):
            if isinstance(outcome, Failure):
                failures[exchange.names[node]] = outcome
            else:
                yield exchange.names[node], outcome
        self.received_bytes += exchange.received_bytes

    def _holders(self) -> list[str]:
        return [name for name, client in self.setup.clients.items() if client.labelled]
