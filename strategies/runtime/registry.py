"""Letting nodes in: the opening of a run, and every client that joins or returns later."""

import logging
import time
from collections.abc import Iterator, Mapping

from flwr.serverapp import Grid
from torch import Tensor

from fedpareto.core.errors import UserError, listing, printable, suggest
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.flower import NamedGrid
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings import Experiment
from fedpareto.core.warning_log import WarningLog

from ..base import algorithm_of
from ..cohort import Failure
from ..state import ClientInfo, RunSetup
from .costs import largest_message
from .exchange import Exchange, ReplyT
from .initial import draw_up
from .roles import assign, choose_corrupt
from .schema import agree, with_ramps

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
LEAST_JOIN_SECONDS = 120
"""A client loads its data while it joins, which may take longer than a round."""


class ClientRegistry:
    """Knows which node is which client, and takes each new node through its opening."""

    def __init__(self, experiment: Experiment, grid: Grid, run: str, warnings: WarningLog) -> None:
        self.nodes: dict[str, int] = {}
        """The newest node of each client that has joined."""
        self.names: dict[int, str] = {}
        self._experiment = experiment
        self._grid = grid
        self._run = run
        self._warnings = warnings
        self._job = ClientJob.of(experiment)
        self._settings = self._job.encode()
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
        schema, warnings = agree(self._experiment, described)
        self._warnings.add(*warnings)
        if self._job.model.is_tabular:
            request = messages.Count(run=self._run, settings=self._settings, agreed=schema)
            nodes = [
                node
                for node in self._strangers(described=False)
                if self.names.get(node) in described
            ]
            counts = self._ask(dict.fromkeys(nodes, request), messages.Counts, None)
            schema = with_ramps(schema, [reply for _, reply in counts])
        setup = draw_up(self._experiment, schema, initial)
        self.resume(setup, expected or sorted(described))
        self._require_holders(set().union(*self._assigned.values()), setup)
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
            self._grid.expect(largest_message(algorithm_of(self._experiment), setup, most))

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
        for node, joined in self._ask(requests, messages.Joined, setup):
            self._register(node, joined, setup)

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

    def _register(self, node: int, joined: messages.Joined, setup: RunSetup) -> None:
        name, before, warn = joined.name, setup.clients.get(joined.name), self._warnings.add
        labelled = {s: joined.labelled[s] for s in setup.objectives if s in joined.labelled}
        corrupt = before.corrupt if before else name in self._corrupt
        setup.clients[name] = ClientInfo(rows=joined.rows, labelled=labelled, corrupt=corrupt)
        if before and before != setup.clients[name]:
            warn(f"{name} is back with other data: {joined.rows} rows, was {before.rows}.")
        if not labelled:
            warn(f"{name} holds no objective, and takes no part in the training.")
        warn(*(f"{name}: {printable(warning)}" for warning in joined.warnings))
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
        request = messages.Describe(run=self._run, settings=self._settings)
        descriptions = dict(self._ask(dict.fromkeys(nodes, request), messages.Description, None))
        self.names |= {node: description.name for node, description in descriptions.items()}
        self._described |= descriptions.keys()
        return descriptions

    def _ask(
        self, requests: Mapping[int, messages.Request], kind: type[ReplyT], setup: RunSetup | None
    ) -> Iterator[tuple[int, ReplyT]]:
        """Yield the good replies. A node that gives a bad one is refused; a slow one is not."""
        timeout = max(self._experiment.timeout, LEAST_JOIN_SECONDS)
        exchange = Exchange(self._grid, requests, self.names, setup, timeout)
        for node, outcome in exchange.replies(kind) if requests else ():
            if not isinstance(outcome, Failure):
                yield node, outcome
            elif outcome.kind == "error" and (needs := listing(self._job.capabilities)):
                self._refuse(node, f"this job needs {needs}, so upgrade it ({outcome.reason:.80}).")
            elif outcome.kind != "timeout":
                self._refuse(node, f"{outcome.reason}.")

    def _refuse(self, node: int, reason: str) -> None:
        name = self.names.get(node, f"Node {node}")
        self._warnings.add(f"{name} cannot join: {reason}")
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
