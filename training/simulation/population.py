"""The clients of a simulation as arrays, with a row for each client."""

from collections.abc import Sequence

import numpy as np
import torch

from fedpareto.training.client import Client, holdings_of
from fedpareto.training.engine.lanes import Recipe
from fedpareto.training.planning import TRAIN
from fedpareto.training.round_store import PersonalModel

from .buffered_state import SharedState
from .row_sets import JoinedStores, RowSets


class Population:
    """The joined clients that hold an objective, in name order.

    Attributes:
        held: Which client holds which objective.
        labelled: A client's training rows that have each objective's label.
        places: A client's place in the tables of personal models and of update states.
        measuring: The recipe of a lane that takes all its rows and objectives, and moves nothing.
    """

    def __init__(
        self,
        clients: Sequence[Client],
        shared: SharedState,
        places: Sequence[int],
        joined: JoinedStores | None = None,
    ) -> None:
        example = clients[0]
        self._shared = shared
        self.clients = clients
        self.site = example.site
        self.trainer = example.trainer
        self.runtime = example.trainer.runtime
        self.objectives = list(self.runtime.task.specs)
        self.names = np.array([client.name for client in clients], object)
        self.corrupt = np.array([client.attack is not None for client in clients])
        self.holdings = holdings_of(clients)
        self.held = self.holdings.held
        self.sets = RowSets([client.splits for client in clients], self.objectives, joined)
        self.labelled = np.where(self.held, self.sets.counts[self.sets.ids[:, :TRAIN]], 0)
        self.rows = self.sets.counts[self.sets.ids[:, TRAIN]]
        self.measuring = _measuring(example)
        if self.runtime.row_bytes:
            self.runtime.row_bytes[self.sets.store] = max(self.runtime.row_bytes.values())

        self.places = np.array(places)
        self.personal_models = shared.personal_models
        self.update_states = shared.update_states
        if self.site.job.ditto_lambdas:
            self.personal_models.begin(PersonalModel(example.join.parameters, example.join.buffers))
        if self.site.update.state_name:
            zeros = torch.zeros_like(example.join.parameters)
            self.update_states.begin(PersonalModel(zeros, buffers=torch.zeros(0)))

    def in_fold(self, fold: int) -> "Population":
        """Return the same clients, as they train a fold's model."""
        clients = [client.in_fold(fold) for client in self.clients]
        return Population(clients, self._shared.folds[fold], self.places.tolist(), self.sets.joined)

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


def _measuring(client: Client) -> Recipe:
    objectives = tuple(client.join.task.specs)
    return Recipe(objectives, steps=1, lr=0.0, sum_gradients=False, full_batch=True)
