"""All simulated clients' personal models, or their updates' states, as the rows of one tensor."""

import numpy as np
import torch
from torch import Tensor

from fedpareto.data.rows import Index
from fedpareto.training.round_store import PersonalModel

VERSIONS = 6
"""A client's newest model, the accepted one, and as many as a request may ask it to keep."""
GLOBAL, INITIAL, MISSING = 0, 1, -1
"""The rows of the round's global model, of the initial one, and of a model that is not here."""
FIRST_BYTES = 2**30
"""Up to this size, there is room for two models of each client from the start."""


class RoundTable:
    """Finds each model by its client's place and the round that made it.

    A row is reused once its model is no longer needed, and the tensor grows when none is free.
    """

    def __init__(self, clients: int) -> None:
        self.parameters = self._buffers = torch.zeros(0, 0)
        self._rounds = np.full((clients, VERSIONS), MISSING)
        self._rows = np.full((clients, VERSIONS), MISSING)
        self._free = np.zeros(0, np.int64)

    def begin(self, initial: PersonalModel) -> None:
        if not len(self.parameters):
            self.parameters, self._buffers = (v.repeat(2, 1) for v in vars(initial).values())
            self._grow(min(2 * len(self._rows), FIRST_BYTES // initial.parameters.nbytes))

    def find(self, clients: Index, rounds: Index) -> Index:
        """Return each client's row for its round. Round 0 is the initial model."""
        rows = np.where(self._rounds[clients] == rounds[:, None], self._rows[clients], MISSING)
        return np.where(rounds == 0, INITIAL, rows.max(1))

    def claim(self, clients: Index, round: int, older: Index) -> Index:
        """Return a row for each client's model of this round, and keep only its `older` ones."""
        rounds, rows = self._rounds[clients], self._rows[clients]
        kept = (rounds[:, :, None] == older[:, None]).any(2) & (rounds != round)
        self._free = np.concatenate([self._free, rows[~kept & (rows != MISSING)]])
        if (lacking := len(clients) - len(self._free)) > 0:
            self._grow(max(lacking, len(self.parameters)))
        self._free, claimed = self._free[: -len(clients)], self._free[-len(clients) :]
        rounds[~kept] = rows[~kept] = MISSING
        vacant = np.arange(len(clients)), kept.argmin(1)
        rounds[vacant], rows[vacant] = round, claimed
        self._rounds[clients], self._rows[clients] = rounds, rows
        return claimed

    def get(self, client: int, round: int) -> PersonalModel | None:
        """The model is a view, which holds until the client's next model is stored."""
        rows = self._rows[client, self._rounds[client] == round]
        return (
            PersonalModel(self.parameters[rows[0]], self._buffers[rows[0]]) if len(rows) else None
        )

    def put(self, client: int, round: int, model: PersonalModel, older: list[int]) -> None:
        self.begin(model)
        [row] = self.claim(np.array([client]), round, np.array([older], np.int64))
        self.parameters[row], self._buffers[row] = model.parameters, model.buffers

    def _grow(self, more: int) -> None:
        """New rows take no memory until they are written to."""
        count = len(self.parameters)

        def grown(old: Tensor) -> Tensor:
            shape = count + more, old.shape[1]
            new = torch.from_numpy(np.empty(shape, old.numpy().dtype))  # numpy takes large pages
            new[:count] = old
            return new

        self.parameters, self._buffers = grown(self.parameters), grown(self._buffers)
        self._free = np.concatenate([np.arange(count, count + more)[::-1], self._free])
