"""The clients of a run, as an algorithm sees them: by name, through one `ask`."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping

from flwr.app import Message
from flwr.serverapp import Grid
from torch import Tensor

from fedpareto.core.errors import listing
from fedpareto.core.protocol.messages import Request
from fedpareto.core.settings import Experiment

from .exchange import Exchange, ReplyT
from .registry import POLL_SECONDS, ClientRegistry
from .setup import RunSetup

log = logging.getLogger(__name__)

OFFLINE = "it is not connected, or still busy"


class Federation:
    def __init__(
        self,
        experiment: Experiment,
        grid: Grid,
        run: str,
        *,
        setup: RunSetup | None = None,
        initial: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Open a run, or with its `setup` take one up again."""
        self.run = run
        self.missed: dict[str, str] = {}
        """Why each client is absent from the current round."""
        self.received_bytes = 0
        self._experiment = experiment
        self._grid = grid
        self._registry = ClientRegistry(experiment, grid, run)
        self.setup = setup or self._registry.open(initial)
        if setup:
            self._registry.resume(setup, experiment.client_names or sorted(setup.clients))
            self.gather(len(self._holders()))

    @property
    def quorum(self) -> int:
        """The replies that a round needs: `min_clients`, or else half of those asked."""
        holders = len(self._holders())
        asked = min(self._experiment.clients_per_round or holders, holders)
        return min(self._experiment.min_clients or -(-asked // 2), holders)

    def gather(self, least: int) -> list[str]:
        """Let newcomers in, and return the clients at hand. Wait a timeout for `least` of them."""
        deadline, told = time.monotonic() + self._experiment.timeout, False
        while True:
            self._registry.admit(self.setup)
            online, nodes = set(self._grid.get_node_ids()), self._registry.nodes
            holders = self._holders()
            self.missed = {name: OFFLINE for name in holders if nodes.get(name) not in online}
            if len(holders) - len(self.missed) >= least or time.monotonic() > deadline:
                return sorted(name for name in holders if name not in self.missed)
            if not told:
                log.info("Waiting for %s.", listing(self.missed))
            told = True
            time.sleep(POLL_SECONDS)

    def idle_clients(self) -> list[str]:
        """The clients that have joined and hold no objective."""
        return [name for name in self._registry.nodes if not self.setup.clients[name].labelled]

    def ask(
        self, requests: Mapping[str, Request], kind: type[ReplyT]
    ) -> Iterator[tuple[str, ReplyT]]:
        """Yield checked replies lazily, in name order. Whoever gives none enters `missed`."""
        return self.receive(self.prepare(requests), kind)

    def prepare(self, requests: Mapping[str, Request]) -> Exchange:
        by_node = {self._registry.nodes[name]: requests[name] for name in sorted(requests)}
        names, timeout = self._registry.names, self._experiment.timeout
        return Exchange(self._grid, by_node, names, self.setup, timeout)

    def receive(
        self, exchange: Exchange, kind: type[ReplyT], arrived: Iterable[Message] | None = None
    ) -> Iterator[tuple[str, ReplyT]]:
        for node, reply in exchange.replies(kind, arrived):
            yield exchange.names[node], reply
        self.missed |= {exchange.names[node]: why for node, why in exchange.failures.items()}
        self.received_bytes += exchange.received_bytes

    def _holders(self) -> list[str]:
        return [name for name, client in self.setup.clients.items() if client.labelled]
