"""What a `WaveCohort` asks of whoever holds its clients: this process, or a cluster's workers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedpareto.core.protocol.messages import Probe, Train
from fedpareto.data.rows import Index
from fedpareto.federation.cohorts.accumulators import Accumulator
from fedpareto.federation.cohorts.base import Failure
from fedpareto.training.holdings import Floats


@dataclass(frozen=True, kw_only=True)
class CohortRequest:
    """What the requests of some `clients` have in `common`, and a row for each where they differ.

    `clients` are rising places in a roster. `rounds` has a client's accepted round, and then those
    that it must keep, or 0.
    """

    common: Train
    clients: Index
    batch_sizes: Index
    rounds: Index


@dataclass(frozen=True, kw_only=True)
class CohortReply:
    """The `clients` whose updates counted, by their places in a roster, and a row of `losses` each.

    `lambdas` has the one that each of them chose for its personal model, if there was a choice.
    """

    clients: Index
    losses: Floats
    failures: dict[str, Failure] = field(default_factory=dict)
    lambdas: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def together(cls, parts: Sequence[Self]) -> Self:
        return cls(
            clients=np.concatenate([part.clients for part in parts]),
            losses=np.concatenate([part.losses for part in parts]),
            failures={name: why for part in parts for name, why in part.failures.items()},
            lambdas={name: chosen for part in parts for name, chosen in part.lambdas.items()},
            warnings=[warning for part in parts for warning in part.warnings],
        )


class WaveTrainer(ABC):
    """Trains the clients of one roster."""

    @abstractmethod
    def train(
        self, request: CohortRequest, updates: Accumulator, buffers: Accumulator
    ) -> CohortReply:
        """Add the finite replies to the two accumulators, in name order.

        Gradients are added whole, also where the request asks for sketches of them.
        """

    @abstractmethod
    def losses(self, clients: Index, model: Probe) -> Floats:
        """Return a row for each client: its training losses at the model of a request."""
