"""Letting nodes in: the opening of a run, and every client that joins or returns later."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from fedpareto.core.errors import UserError, listing, printable, suggest
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.nodes import NamedNodes, OwnNodes
from fedpareto.core.schema import Schema
from fedpareto.core.settings import Experiment
from fedpareto.core.warning_log import WarningLog
from fedpareto.federation.algorithm import algorithm_in
from fedpareto.federation.cohorts.base import Failure
from fedpareto.federation.costs import largest_message
from fedpareto.federation.exchange import Exchange, Nodes
from fedpareto.federation.queries.table import query_of
from fedpareto.federation.roles import assign, choose_corrupt
from fedpareto.federation.state import ClientInfo, RunSetup
from fedpareto.privacy.protection import Protection

from .agreeing import Agreeing, Disagreement, SitesDropped
from .arrivals import Arrivals
from .descriptions import packed
from .initial import check_beforehand, draw_up, scored_schema
from .schema import odd_one_out, unstated_positives


class ClientRegistry:
    """Knows which node is which client, and takes each new node through its opening.

    `nodes` gives the newest node of each client that has joined.
    """

    def __init__(
        self,
        experiment: Experiment,
        grid: Nodes,
        *,
        run: str,
        protection: Protection,
        warnings: WarningLog,
    ) -> None:
        self.nodes: dict[str, int] = {}
        self.names: dict[int, str] = {}
        self.traffic: Counter[int] = Counter()
        self.joining: dict[str, tuple[int, Exchange]] = {}
        """The requests that late nodes are working on, by message id."""
        self._experiment = experiment
        self._grid = grid
        self._warnings = warnings
        self._protection = protection
        self._job = protection.job
        self._offer: dict[str, Any] = {
            "run": run,
            "settings": self._job.encode(),
            "work": self._job.work,
        }
        self._settled: set[int] = set()
        self._described: set[int] = set()
        self._assigned: dict[str, list[str]] = {}
        self._corrupt: set[str] = set()
        self._resplit: set[str] = set()
        needs_all = protection.most_absent is not None or experiment.needs_everyone
        self._arrivals = Arrivals(experiment, grid, warnings=warnings, needs_all=needs_all)
        self.join_seconds = self._arrivals.join_seconds

    def open(self, initial: Mapping[str, Tensor] | None) -> RunSetup:
        """Wait for the expected clients, fix the task, and have them all join."""
        expected = self._experiment.client_names
        count = self._experiment.client_count
        if count is None:
            raise UserError("Set data.clients to the clients' names, or to how many to wait for.")
        if not initial:
            check_beforehand(self._experiment, self._protection)
        described: dict[str, messages.Description] = {}
        known = set(expected or ())
        schema = None
        while schema is None:
            request = messages.Describe(**self._offer)
            fresh = [node for node in self._unjoined() if node not in self._described]
            for node, description in self._ask(dict.fromkeys(fresh, request), None):
                if expected is None or description.name in known:
                    described[description.name] = packed(description)
                else:
                    self._refuse(node, f"it is not expected.{suggest(description.name, known)}")
            absent = known - described.keys()
            present = len(described)
            if self._arrivals.wait(count - present, absent=absent, present=present):
                continue
            if self._job.only_scores:
                schema = scored_schema(self._experiment)
            else:
                schema = self._agree(described)
        setup = draw_up(self._experiment, schema, initial)
        self._warnings.add(*unstated_positives(self._experiment, setup.task))
        self.resume(setup, expected or sorted(described))
        self._require_holders(set().union(*self._assigned.values()), setup)
        absent = set(described)
        described.clear()
        while absent:
            self._admit_now(setup)
            absent -= self.nodes.keys()
            if not self._arrivals.wait(len(absent), absent=absent, present=len(self.nodes)):
                break
        self._require_holders(
            {s for client in setup.clients.values() for s in client.labelled}, setup
        )
        return setup

    def resume(self, setup: RunSetup, clients: list[str]) -> None:
        self._assigned = assign(self._experiment, clients, setup.objectives)
        self._corrupt = choose_corrupt(self._experiment, clients)
        self._resplit = set(setup.origin.resplit)
        if isinstance(self._grid, NamedNodes):
            most = max(map(len, self._assigned.values()))
            algorithm = algorithm_in(self._experiment)
            self._grid.expect(largest_message(algorithm, self._protection, setup, most))

    def admit(self, setup: RunSetup) -> bool:
        """Take the newcomers a step further, without waiting. Return whether one was just asked."""
        if isinstance(self._grid, OwnNodes) or self._in_process:
            self._admit_now(setup)
            return False
        for message in self._grid.pull_messages(list(self.joining)) if self.joining else ():
            node, exchange = self.joining.pop(message.metadata.reply_to_message_id)
            kind = self._reply_to(exchange.requests[node])
            self._take(node, exchange.read(node, message, kind), setup)
        requests = self._next_requests(setup)
        if requests:
            exchange = self._exchange(requests, setup)
            ids = self._grid.push_messages(exchange.messages())
            self.joining |= {
                key: (node, exchange) for key, node in zip(ids, requests, strict=False) if key
            }
        return bool(requests)

    @property
    def _in_process(self) -> bool:
        return isinstance(self._grid, NamedNodes) and self._grid.in_process

    def _agree(self, described: dict[str, messages.Description]) -> Schema | None:
        """Fix the schema. Return None, and take sites out of `described`, if it must wait."""
        nodes = {self.names[n]: n for n in self._unjoined() if self.names.get(n) in described}

        def ask(request: messages.Request, kind: type[messages.Reply]) -> dict[str, Any]:
            replies = self._ask(dict.fromkeys(nodes.values(), request), None, kind)
            return {self.names[node]: reply for node, reply in replies}

        agreeing = Agreeing(
            experiment=self._experiment,
            protection=self._protection,
            offer=self._offer,
            descriptions=described,
            ask=ask,
        )
        try:
            return agreeing.schema()
        except SitesDropped as dropped:
            for name in dropped.sites:
                del described[name]
                self._described.discard(nodes.get(name, -1))
        except Disagreement as error:
            odd = None if self._in_process else odd_one_out(self._experiment, agreeing.descriptions)
            if odd is None:
                raise
            del described[odd]
            self._refuse_client(odd, str(error))
        finally:
            self._warnings.add(*agreeing.warnings)
        return None

    def _refuse_client(self, name: str, reason: str) -> None:
        for node in self._unjoined():
            if self.names.get(node) == name:
                self._refuse(node, reason)
        self._arrivals.note_refusal(name, reason)

    def _reply_to(self, request: messages.Request) -> type[messages.Reply]:
        return self._protection.disclosure(query_of(request)).reply

    def _admit_now(self, setup: RunSetup) -> None:
        requests = self._next_requests(setup)
        for kind in (messages.Describe, messages.Join):
            list(self._ask({node: r for node, r in requests.items() if isinstance(r, kind)}, setup))

    def _next_requests(self, setup: RunSetup) -> dict[int, messages.Request]:
        """A node with no name is asked for it, and one with a name is invited."""
        own_data = self._job.data.source in ("table", "python")
        has_fixed_sites = (
            self._protection.most_absent is not None or self._job.data.folds == "sites"
        )
        open_to_all = own_data and not has_fixed_sites
        requests: dict[int, messages.Request] = {}
        for node in sorted(self._unjoined(), key=lambda node: self.names.get(node, "")):
            name = self.names.get(node)
            if name is None:
                requests[node] = messages.Describe(**self._offer)
            elif name in self._assigned or open_to_all:
                requests[node] = self._invitation(name, setup)
            else:
                self._refuse(node, f"it is not expected.{suggest(name, self._assigned)}")
        return requests

    def _invitation(self, name: str, setup: RunSetup) -> messages.Join:
        if name not in self._assigned:
            everyone = [*self._assigned, name]
            self._assigned[name] = assign(self._experiment, everyone, setup.objectives)[name]
        client = setup.clients.get(name)
        assigned = self._assigned[name]
        if client and client.labelled and not self._protection.is_binding:
            assigned = list(client.labelled)
        return messages.Join(
            **self._offer,
            task=setup.task,
            assigned=assigned,
            corrupt=client.corrupt if client else name in self._corrupt,
            earlier_runs=setup.origin.runs,
            is_resplit=name in self._resplit,
            **vars(setup.initial),
        )

    def _unjoined(self) -> list[int]:
        """List the nodes that have not joined, and are not at it."""
        busy = {node for node, _ in self.joining.values()}
        nodes = [n for n in self._grid.get_node_ids() if n not in self._settled and n not in busy]
        if isinstance(self._grid, NamedNodes):
            self.names |= {node: name for node in nodes if (name := self._grid.name_of(node))}
        return nodes

    def _exchange(
        self, requests: Mapping[int, messages.Request], setup: RunSetup | None
    ) -> Exchange:
        return Exchange(
            grid=self._grid,
            requests=requests,
            names=self.names,
            setup=setup,
            job=self._job,
            timeout=self.join_seconds,
            traffic=self.traffic,
        )

    def _ask(
        self,
        requests: Mapping[int, messages.Request],
        setup: RunSetup | None,
        kind: type[messages.Reply] | None = None,
    ) -> Iterator[tuple[int, Any]]:
        """Send requests of one kind, and yield the good replies."""
        if requests:
            kind = kind or self._reply_to(next(iter(requests.values())))
            for node, outcome in self._exchange(requests, setup).replies(kind):
                self._take(node, outcome, setup)
                if not isinstance(outcome, Failure):
                    yield node, outcome

    def _take(self, node: int, outcome: messages.Reply | Failure, setup: RunSetup | None) -> None:
        """A node that gives a bad reply is refused. A slow one is asked again."""
        if isinstance(outcome, messages.Description):
            self.names[node] = outcome.name
            self._described.add(node)
        elif isinstance(outcome, messages.Joined) and setup:
            self._register(node, outcome, setup)
        elif isinstance(outcome, Failure) and outcome.kind != "timeout":
            self._refuse(node, f"{outcome.reason}.")

    def _register(self, node: int, joined: messages.Joined, setup: RunSetup) -> None:
        name = joined.name
        before = setup.clients.get(name)
        warn = self._warnings.add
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

    def _refuse(self, node: int, reason: str) -> None:
        name = self.names.get(node, f"Node {node}")
        self._warnings.add(f"{name} cannot join: {reason}")
        self._arrivals.note_refusal(name, reason)
        self._settled.add(node)
        if isinstance(self._grid, NamedNodes):
            self._grid.dismiss(node, reason)

    def _require_holders(self, held: set[str], setup: RunSetup) -> None:
        orphans = [name for name in setup.objectives if name not in held]
        if orphans and (not held or not self._job.only_scores):
            raise UserError(
                f"Nobody holds the objective {listing(orphans)}. Assign it to a client "
                f"(data.assignment) that has at least {self._experiment.data.min_count} training "
                "rows with its label (data.min_count)."
            )
