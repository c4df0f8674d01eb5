"""A round's training, split over workers that each return the sums of their own clients."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedpareto.backends.wave_trainer import CohortReply, CohortRequest, WaveTrainer
from fedpareto.core.protocol.messages import Probe
from fedpareto.data.rows import Index
from fedpareto.federation.cohorts.accumulators import Accumulator
from fedpareto.federation.state import RunSetup
from fedpareto.training.holdings import Floats

from .base import Worker
from .shard import Shard


class ShardedTrainer(WaveTrainer):
    """`holders` gives each worker's clients. One after another, they are the roster's."""

    def __init__(self, setup: RunSetup, holders: Mapping[Worker, Sequence[str]]) -> None:
        self._stretches: dict[Worker, range] = {}
        preparing = []
        start = 0
        for worker, names in holders.items():
            self._stretches[worker] = range(start, start + len(names))
            start += len(names)
            own = replace(setup, clients={name: setup.clients[name] for name in names})
            preparing.append(worker.call(Shard.prepare_training, own))
        for wait in preparing:
            wait()

    def train(
        self, request: CohortRequest, updates: Accumulator, buffers: Accumulator
    ) -> CohortReply:
        training = []
        for worker, start, rows in self._split(request.clients):
            own = CohortRequest(
                common=request.common,
                clients=request.clients[rows] - start,
                batch_sizes=request.batch_sizes[rows],
                rounds=request.rounds[rows],
            )
            wait = worker.call(Shard.train, own, updates.partial(), buffers.partial())
            training.append((start, wait))
        replies = []
        for start, wait in training:
            reply, own_updates, own_buffers = wait()
            updates.merge(own_updates)
            buffers.merge(own_buffers)
            replies.append(replace(reply, clients=reply.clients + start))
        return CohortReply.together(replies)

    def losses(self, clients: Index, model: Probe) -> Floats:
        probing = [
            worker.call(Shard.losses, clients[rows] - start, model)
            for worker, start, rows in self._split(clients)
        ]
        return np.concatenate([wait() for wait in probing])

    def _split(self, clients: Index) -> Iterator[tuple[Worker, int, slice]]:
        """Yield each worker that has some of the clients, its first place, and which those are."""
        for worker, stretch in self._stretches.items():
            first, end = clients.searchsorted([stretch.start, stretch.stop])
            if first < end:
                yield worker, stretch.start, slice(first, end)
