"""Letting nodes in: the opening of a run, and every client that joins or returns later."""

import logging
import time
from collections.abc import Mapping

from flwr.serverapp import Grid
from torch import Tensor

from fedpareto.core.errors import UserError, listing, printable, suggest
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.flower import NamedGrid
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import for_clients

from .costs import largest_message
from .exchange import NO_ANSWER, Exchange
from .initial import draw_up
from .roles import assign, choose_corrupt
from .schema import agree
from .setup import ClientInfo, RunSetup

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
LEAST_JOIN_SECONDS = 120
"""A client loads its data while it joins, which may take longer than a round."""


class ClientRegistry:
    def __init__(self, experiment: Experiment, grid: Grid, run: str) -> None:
        self.nodes: dict[str, int] = {}
        """The newest node of each client that has joined."""
        self.names: dict[int, str] = {}
        self._experiment = experiment
        self._grid = grid
        self._run = run
        self._settings = for_clients(experiment)
        self._settled: set[int] = set()
        self._described: set[int] = set()
        self._refused: dict[str, str] = {}
        self._assigned: dict[str, list[str]] = {}
        self._corrupt: set[str] = set()

    def open(self, initial: Mapping[str, Tensor] | None) -> RunSetup:
        """Wait for every expected client, fix the task, and have them all join."""
        expected, count = self._experiment.client_names, self._experiment.client_count
        if count is None:
            raise UserError("Set data.clients to the clients' names, or to how many to wait for.")
        described: dict[str, messages.Description] = {}
        known, since, told = set(expected or ()), time.monotonic(), None
        while len(described) < count:
            for node, description in self._describe(self._strangers(described=True)).items():
                if expected is None or description.name in known:
                    described[description.name] = description
                else:
                    self._refuse(node, f"it is not expected.{suggest(description.name, known)}")
            told = self._wait(since, told, count - len(described), known - described.keys())
        setup = draw_up(self._experiment, agree(self._experiment, described), initial)
        self.resume(setup, expected or sorted(described))
        self._require_holders({name for own in self._assigned.values() for name in own}, setup)
        while absent := described.keys() - self.nodes.keys():
            self.admit(setup)
            absent -= self.nodes.keys()
            told = self._wait(since, told, len(absent), absent)
        self._require_holders({name for s in setup.clients.values() for name in s.labelled}, setup)
        return setup

    def resume(self, setup: RunSetup, clients: list[str]) -> None:
        self._assigned = assign(self._experiment, clients, setup.objectives)
        self._corrupt = choose_corrupt(self._experiment, clients)
        if isinstance(self._grid, NamedGrid):
            most = max(map(len, self._assigned.values()))
            self._grid.expect(largest_message(self._experiment, setup, most))

    def admit(self, setup: RunSetup) -> None:
        """Have every new node join."""
        strangers = self._strangers(described=False)
        self._describe([node for node in strangers if node not in self.names])
        open_to_all = self._experiment.data.source in ("table", "python")
        requests = {}
        for node in sorted(set(strangers) & self.names.keys(), key=self.names.__getitem__):
            name = self.names[node]
            if name in self._assigned or open_to_all:
                requests[node] = self._invitation(name, setup)
            else:
                self._refuse(node, f"it is not expected.{suggest(name, self._assigned)}")
        if requests:
            exchange = self._exchange(requests, setup)
            for node, joined in exchange.replies(messages.Joined):
                self._seat(node, joined, setup)
            self._refuse_failures(exchange)

    def _invitation(self, name: str, setup: RunSetup) -> messages.Join:
        if name not in self._assigned:
            everyone = [*self._assigned, name]
            self._assigned[name] = assign(self._experiment, everyone, setup.objectives)[name]
        client = setup.clients.get(name)
        return messages.Join(
            run=self._run,
            settings=self._settings,
            task=setup.task,
            assigned=list(client.labelled) if client and client.labelled else self._assigned[name],
            corrupt=client.corrupt if client else name in self._corrupt,
            **vars(setup.initial),
        )

    def _seat(self, node: int, joined: messages.Joined, setup: RunSetup) -> None:
        name, before = joined.name, setup.clients.get(joined.name)
        labelled = {own: joined.labelled[own] for own in setup.objectives if own in joined.labelled}
        corrupt = before.corrupt if before else name in self._corrupt
        setup.clients[name] = client = ClientInfo(
            rows=joined.rows, labelled=labelled, corrupt=corrupt
        )
        if before and before != client:
            log.warning(
                "%s is back with other data: %d rows, was %d.", name, client.rows, before.rows
            )
        if not labelled:
            log.warning("%s holds no objective, and takes no part in the training.", name)
        for warning in joined.warnings:
            log.warning("%s: %s", name, printable(warning))
        for objective, reached in joined.reach.items():
            setup.reach[objective] = sorted({*setup.reach.get(objective, ()), *reached})
        self.nodes[name] = node
        self._settled.add(node)

    def _strangers(self, *, described: bool) -> list[int]:
        """List the nodes that have not joined; with `described`, only those that said nothing."""
        nodes = [node for node in self._grid.get_node_ids() if node not in self._settled]
        if described:
            nodes = [node for node in nodes if node not in self._described]
        if isinstance(self._grid, NamedGrid):
            self.names |= {node: name for node in nodes if (name := self._grid.name_of(node))}
        return nodes

    def _describe(self, nodes: list[int]) -> dict[int, messages.Description]:
        if not nodes:
            return {}
        request = messages.Describe(run=self._run, settings=self._settings)
        exchange = self._exchange(dict.fromkeys(nodes, request), None)
        descriptions = dict(exchange.replies(messages.Description))
        self.names |= {node: own.name for node, own in descriptions.items()}
        self._described |= descriptions.keys()
        self._refuse_failures(exchange)
        return descriptions

    def _exchange(
        self, requests: Mapping[int, messages.Request], setup: RunSetup | None
    ) -> Exchange:
        timeout = max(self._experiment.timeout, LEAST_JOIN_SECONDS)
        return Exchange(self._grid, requests, self.names, setup, timeout)

    def _refuse_failures(self, exchange: Exchange) -> None:
        for node, reason in exchange.failures.items():
            if reason != NO_ANSWER:
                self._refuse(node, f"{reason}.")

    def _refuse(self, node: int, reason: str) -> None:
        name = self.names.get(node, f"Node {node}")
        log.warning("%s cannot join: %s", name, reason)
        self._refused[name] = reason
        self._settled.add(node)
        if isinstance(self._grid, NamedGrid):
            self._grid.dismiss(node, reason)

    def _wait(self, since: float, told: int | None, count: int, absent: set[str]) -> int | None:
        """Pause for absent clients. A Flower node that fails stays failed, so give up on it."""
        if not count:
            return None
        whom = listing(sorted(absent)) or f"{count} more"
        if not isinstance(self._grid, NamedGrid):
            all_tried = self._refused and len(self._refused) >= count
            if all_tried or time.monotonic() - since > max(
                self._experiment.timeout, LEAST_JOIN_SECONDS
            ):
                reasons = "".join(
                    f" {name}: {why}" for name, why in list(self._refused.items())[:1]
                )
                raise UserError(f"The run cannot start without {whom}.{reasons}")
        if told != count and (told is None or count <= 3):
            log.info("Waiting for %s.", whom)
        time.sleep(POLL_SECONDS)
        return count

    def _require_holders(self, held: set[str], setup: RunSetup) -> None:
        if orphans := [name for name in setup.objectives if name not in held]:
            raise UserError(
                f"Nobody holds the objective {listing(orphans)}. Assign it to a client "
                f"(data.assignment) that has at least {self._experiment.data.min_count} training "
                "rows with its label (data.min_count)."
            )
