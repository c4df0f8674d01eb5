"""The clients of a simulation as arrays, with a row for each client."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedpareto.data.rows import Index
from fedpareto.training.client import Client
from fedpareto.training.engine.lanes import Recipe
from fedpareto.training.state import PersonalModel

from .personal_models import PersonalModels
from .row_sets import TRAIN, RowSets


@dataclass(frozen=True)
class Kinds:
    """Clients that are alike in some way: each client's kind, and one client of each kind."""

    of: Index
    examples: Index

    @classmethod
    def by(cls, table: NDArray[np.generic]) -> "Kinds":
        _, examples, kinds = np.unique(table, axis=0, return_index=True, return_inverse=True)
        return cls(kinds.ravel(), examples)


class Population:
    """The joined clients that hold an objective, in name order.

    Attributes:
        held: The matrix A.
        labelled: A client's training rows that have each objective's label.
        lambdas: Ditto's lambdas that a client chooses among, filled up with NaN.
        shelves: A client's place in `models`.
    """

    def __init__(
        self, clients: Sequence[Client], models: PersonalModels, shelves: Sequence[int]
    ) -> None:
        self.clients, self.models, self.shelves = clients, models, np.array(shelves)
        self.site, self.trainer = clients[0].site, clients[0].trainer
        self.runtime = runtime = self.trainer.runtime
        self.objectives = list(runtime.task.specs)
        self.names = np.array([client.name for client in clients], object)
        self.corrupt = np.array([client.attack is not None for client in clients])
        self.sets = sets = RowSets([client.splits for client in clients], self.objectives)
        self.held = sets.ids[:, :TRAIN] >= 0
        self.labelled = sets.counts[sets.ids[:, :TRAIN]] * self.held
        self.rows = sets.counts[sets.ids[:, TRAIN]]
        self.lambdas = np.full((len(clients), len(self.site.job.ditto_lambdas)), np.nan)
        if self.lambdas.size:
            for row, client in zip(self.lambdas, clients, strict=True):
                row[: len(client.splits.lambdas)] = client.splits.lambdas
            models.begin(PersonalModel(clients[0].join.parameters, clients[0].join.buffers))
        if runtime.row_bytes:
            runtime.row_bytes[sets.store] = max(runtime.row_bytes.values())
        self.measuring = _measuring(clients[0])

    @staticmethod
    def can_hold(clients: Sequence[Client]) -> bool:
        """Whether every lane of these clients can be stacked, and none has buffers to average."""
        trainer, recipe = clients[0].trainer, _measuring(clients[0])
        held = {name for client in clients for name in client.splits.objectives}
        return (
            held == set(recipe.objectives)
            and trainer.stack_key(recipe) is not None
            and not trainer.runtime.layout.buffers.slots
            and RowSets.can_hold([client.splits for client in clients])
        )

    @cached_property
    def by_objectives(self) -> Kinds:
        return Kinds.by(self.held)

    @cached_property
    def by_coverage(self) -> Kinds:
        """Clients are alike if the same share of their rows has each label."""
        return Kinds.by(self.labelled / self.rows[:, None])


def _measuring(client: Client) -> Recipe:
    """A lane that takes all its rows and all objectives, and moves nothing."""
    return Recipe(tuple(client.join.task.specs), 1, 0.0, sum_gradients=False, full_batch=True)
