"""The objectives' averaged updates Δ_s of one round: held whole, or known by their sketches."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fedpareto.core.protocol.messages import Combination, Combine, Update
from fedpareto.core.sketch import shared_buckets

from .aggregators import Averager
from .maths.minnorm import Floats
from .runtime.federation import Federation
from .tally import Tally


class Jacobian(ABC):
    """`gram` covers the shared parameters; `own_squares` is each ‖Δ_s‖² on the private ones."""

    objectives: list[str]
    gram: Floats
    own_squares: Floats

    @abstractmethod
    def combine(self, coefficients: Floats, own: float) -> Tensor | None:
        """Return Σ c_s Δ_s on the shared parameters, and `own` · Δ_s on the private ones.

        None means that a client was lost; the Gram matrix is then that of the others.
        """

    def _measure(self, shared: Tensor, private: Tensor) -> None:
        self.gram = (shared @ shared.T).numpy()
        self.own_squares = private.square().sum(1).numpy()


class Whole(Jacobian):
    def __init__(
        self, averager: Averager, federation: Federation, tally: Tally, private: list[bool]
    ) -> None:
        setup = federation.setup
        for name, reply in tally:
            _add(averager, tally, name, reply)
        self.objectives, self._updates = averager.result()
        self._mask = setup.task.layout.parameters.mask(private) if any(private) else None
        if self._mask is None:
            self._measure(self._updates, self._updates[:, :0])
        else:
            self._measure(self._updates[:, ~self._mask], self._updates[:, self._mask])

    def combine(self, coefficients: Floats, own: float) -> Tensor:
        direction = torch.from_numpy(coefficients) @ self._updates
        if self._mask is None:
            return direction
        return torch.where(self._mask, own * self._updates.sum(0), direction)


class Sketched(Jacobian):
    """The clients keep their updates, and each returns its own part of the combination."""

    def __init__(
        self, round: int, federation: Federation, tally: Tally, private: list[bool]
    ) -> None:
        self._round = round
        self._federation = federation
        self._tally = tally
        self._private = private
        self._replies = dict(iter(tally))
        self._average()

    def combine(self, coefficients: Floats, own: float) -> Tensor | None:
        weight, by_objective = (
            self._tally.weight,
            dict(zip(self.objectives, coefficients, strict=True)),
        )
        totals = {
            objective: sum(
                weight(n, objective) for n, r in self._replies.items() if objective in r.losses
            )
            for objective in self.objectives
        }
        requests = {}
        for name, reply in self._replies.items():
            parts = {
                objective: weight(name, objective) / totals[objective] for objective in reply.losses
            }
            requests[name] = Combine(
                run=self._federation.run,
                round=self._round,
                shared=[by_objective[objective] * part for objective, part in parts.items()],
                own=[own * part for part in parts.values()],
                private=self._private,
            )
        direction = torch.zeros(len(self._federation.setup.initial.parameters), dtype=torch.float64)
        for _, combination in self._federation.ask(requests, Combination):
            direction += combination.update
        self._tally.require_quorum()
        if len(self._tally.losses) == len(self._replies):
            return direction
        self._replies = {name: self._replies[name] for name in self._tally.losses}
        self._average()
        return None

    def _average(self) -> None:
        averager = Averager(self._federation.setup.objectives, "mean")
        for name, reply in self._replies.items():
            _add(averager, self._tally, name, reply)
        self.objectives, sketches = averager.result()
        shared = shared_buckets(sketches.shape[1], any(self._private))
        self._measure(sketches[:, :shared], sketches[:, shared:])


def _add(averager: Averager, tally: Tally, name: str, reply: Update) -> None:
    weights = [tally.weight(name, objective) for objective in reply.losses]
    averager.add(list(reply.losses), reply.updates, weights, list(reply.losses.values()))
