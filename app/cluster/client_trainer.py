"""Folding the replies of clients that a `Population` cannot hold, as with BatchNorm."""

import statistics
from collections import Counter
from collections.abc import Iterator

import numpy as np

from fedpareto.backends.roster import Roster
from fedpareto.backends.simulated import SimulatedClients
from fedpareto.backends.wave_trainer import CohortReply, CohortRequest, WaveTrainer
from fedpareto.core.errors import printable
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Losses, Probe, Train, Update
from fedpareto.data.rows import Index
from fedpareto.federation.cohorts.accumulators import Accumulator
from fedpareto.federation.cohorts.base import MODEL, Failure
from fedpareto.federation.exchange import Exchange
from fedpareto.federation.state import RunSetup
from fedpareto.training.holdings import Floats


class ClientTrainer(WaveTrainer):
    """Gives each client its own request, and checks its reply as the server would."""

    def __init__(
        self, clients: SimulatedClients, roster: Roster, *, setup: RunSetup, job: ClientJob
    ) -> None:
        self._clients = clients
        self._roster = roster
        self._setup = setup
        self._job = job
        self._names = {node: clients.name_of(node) for node in clients.get_node_ids()}
        by_name = {name: node for node, name in self._names.items()}
        self._nodes = np.array([by_name[name] for name in roster.names])

    def train(
        self, request: CohortRequest, updates: Accumulator, buffers: Accumulator
    ) -> CohortReply:
        nodes = self._nodes[request.clients].tolist()
        exchange = Exchange(
            grid=self._clients,
            requests=dict(zip(nodes, _own_requests(request), strict=True)),
            names=self._names,
            setup=self._setup,
            job=self._job,
            timeout=0,
            traffic=Counter(),
        )
        answered = []
        losses = []
        failures = {}
        lambdas = {}
        warnings = []
        for client, (node, reply) in zip(request.clients, exchange.replies(Update), strict=True):
            name = self._names[node]
            if isinstance(reply, Failure):
                failures[name] = reply
                continue
            self._add(name, reply, work=request.common, updates=updates, buffers=buffers)
            answered.append(client)
            losses.append(reply.losses)
            if reply.chosen_lambda is not None:
                lambdas[name] = reply.chosen_lambda
            warnings += [f"{name}: {printable(warning)}" for warning in reply.warnings]
        return CohortReply(
            clients=np.array(answered, np.int64),
            losses=self._as_table(losses),
            failures=failures,
            lambdas=lambdas,
            warnings=warnings,
        )

    def losses(self, clients: Index, model: Probe) -> Floats:
        losses = []
        for _, reply in self._clients.answers(dict.fromkeys(self._nodes[clients].tolist(), model)):
            assert isinstance(reply, Losses)
            losses.append(reply.losses)
        return self._as_table(losses)

    def _add(
        self, name: str, reply: Update, *, work: Train, updates: Accumulator, buffers: Accumulator
    ) -> None:
        client = self._setup.clients[name]
        losses = list(reply.losses.values())
        weight = client.weight(by_rows=updates.by_rows)
        if work.by_objective:
            weights = [client.weight(held, by_rows=updates.by_rows) for held in reply.losses]
            updates.add(list(reply.losses), reply.updates, weights, losses)
        elif work.returns != "nothing":
            updates.add([MODEL], reply.updates, [weight], [statistics.fmean(losses)])
        if len(reply.buffers):
            buffers.add([MODEL], reply.buffers[None], [weight], [0])

    def _as_table(self, losses: list[dict[str, float]]) -> Floats:
        objectives = self._roster.objectives
        rows = [[own.get(objective, 0.0) for objective in objectives] for own in losses]
        return np.array(rows, float).reshape(len(losses), len(objectives))


def _own_requests(request: CohortRequest) -> Iterator[Train]:
    common = request.common
    if common.returns == "gradients":
        common = common.model_copy(update={"sketch": 0})
    rows = zip(request.rounds.tolist(), request.batch_sizes.tolist(), strict=True)
    for (accepted, *keep), batch_size in rows:
        own = {"accepted": accepted, "keep": keep, "batch_size": batch_size}
        yield common.model_copy(update=own)
