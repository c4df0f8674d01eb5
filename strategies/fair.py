"""Baselines that make one global model fairer by favouring the clients that it serves worst."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from fedpareto.core.protocol.work import LocalWork
from fedpareto.core.settings.parts import Part
from fedpareto.core.settings.values import NotNegative
from fedpareto.core.tensors import Tensor
from fedpareto.federation.cohorts.accumulators import Accumulator, KeepsReplies, Replies
from fedpareto.federation.state import RunSetup
from fedpareto.strategies.aggregators.base import Average
from fedpareto.strategies.maths.minnorm import median_scales
from fedpareto.strategies.maths.simplex import minimise_quadratic

from .ditto import FedAvg


class _OwnAverage(FedAvg):
    """FedAvg with its own way to average the differences."""

    ignores = "stop_below strategy.aggregator"

    def members(self) -> dict[str, Part]:
        return {}


class _Reweighted(_OwnAverage):
    """δ = Σ a_k δ_k / Σ a_k b_k, with a_k given as a logarithm so that it cannot overflow."""

    average: Average = "clients"

    @abstractmethod
    def weigh(self, round: int, loss: float, difference: Tensor) -> tuple[float, float]:
        """Return log a_k and b_k."""

    def local_work(self, round: int, setup: RunSetup | None) -> LocalWork:
        return self.work(round, "difference", exact_losses=True)

    def accumulator(self, keys: Sequence[str], round: int) -> Accumulator:
        return _ReweightedSum(keys, self.average == "rows", partial(self.weigh, round))


class _ReweightedSum(Accumulator):
    def __init__(
        self, keys: Sequence[str], by_rows: bool, weigh: Callable[..., tuple[float, float]]
    ) -> None:
        super().__init__(keys, by_rows)
        self._weigh = weigh
        self._total: Tensor | float = 0.0
        self._divisor, self._highest = 0.0, -math.inf

    def add(
        self, keys: list[str], updates: Tensor, weights: list[float], losses: list[float]
    ) -> None:
        exponent, part = self._weigh(losses[0], updates)
        shrink = math.exp(min(self._highest - exponent, 0))
        self._highest = max(self._highest, exponent)
        weight = weights[0] * math.exp(exponent - self._highest)
        self._total = weight * updates.double() + self._total * shrink
        self._divisor = self._divisor * shrink + weight * part

    def result(self, keys: list[str]) -> Tensor:
        assert not isinstance(self._total, float)
        return self._total / self._divisor


class Term(_Reweighted):
    """Tilted risk: weights exp(t · loss) (Li, Beirami, Sanjabi and Smith, ICLR 2021)."""

    tilt: float = 1.0

    def weigh(self, round: int, loss: float, difference: Tensor) -> tuple[float, float]:
        return self.tilt * loss, 1.0


class QFedAvg(_Reweighted):
    """q-FedAvg (Li, Sanjabi, Beirami and Smith, ICLR 2020), with L = 1 / η_L."""

    q: NotNegative = 1.0

    def weigh(self, round: int, loss: float, difference: Tensor) -> tuple[float, float]:
        loss, squares = max(loss, 1e-10), float(difference.double().square().sum())
        return self.q * math.log(loss), 1 + self.q * squares / (self.rates(round).local * loss)


class FedMGDAPlus(_OwnAverage):
    """FedMGDA+ (Hu, Shaloudegi, Zhang and Yu, 2020): each client, not each task, is an objective.

    Differences are brought to their median length, and weighted within ε of uniform.
    """

    epsilon: Annotated[float, Field(ge=0, le=1)] = 0.1

    def accumulator(self, keys: Sequence[str], round: int) -> Accumulator:
        return KeepsReplies(keys, False, self._min_norm)

    def _min_norm(self, replies: Replies) -> Tensor:
        differences = replies.updates.double()
        scales = differences.new_tensor(median_scales((differences @ differences.T).numpy()))
        scaled = (differences * scales[:, None])[scales > 0]
        uniform = 1 / len(scaled)
        bounds = max(uniform - self.epsilon, 0), min(uniform + self.epsilon, 1)
        weights = minimise_quadratic((scaled @ scaled.T).numpy(), np.zeros(len(scaled)), *bounds)
        return scaled.new_tensor(weights) @ scaled
