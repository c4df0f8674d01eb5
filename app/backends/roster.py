"""What the server knows of many simulated clients, as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedpareto.data.rows import Index
from fedpareto.federation.state import RunSetup
from fedpareto.training.holdings import Flags, Floats


@dataclass(frozen=True, kw_only=True)
class Roster:
    """Each array has a row for each client that holds an objective, in name order.

    Attributes:
        rows: A client's training rows.
        labelled: Those of them that have each objective's label, or 0 if it is not held.
        held: Which client holds which objective.
    """

    objectives: list[str]
    names: NDArray[np.object_]
    rows: Index
    labelled: Index
    held: Flags
    corrupt: Flags

    @classmethod
    def of(cls, setup: RunSetup, names: Sequence[str]) -> Self:
        objectives = setup.objectives
        clients = [setup.clients[name] for name in names]
        labelled = np.zeros((len(clients), len(objectives)), np.int64)
        for column, objective in enumerate(objectives):
            labelled[:, column] = [client.labelled.get(objective, 0) for client in clients]
        return cls(
            objectives=objectives,
            names=np.array(names, object),
            rows=np.array([client.rows for client in clients], np.int64),
            labelled=labelled,
            held=labelled > 0,
            corrupt=np.array([client.corrupt for client in clients], bool),
        )

    def weights(self, clients: Index, *, by_rows: bool) -> Floats:
        """Return how much each client counts in each objective's mean."""
        table = self.labelled if by_rows else self.held
        return table[clients].astype(float)

    def client_weights(self, clients: Index, *, by_rows: bool) -> Floats:
        """Return how much each client counts in the mean of the models."""
        if by_rows:
            return self.rows[clients].astype(float)
        return np.ones(len(clients))
