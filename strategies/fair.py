"""Baselines that make one global model fairer by favouring the clients that it serves worst."""

import math
import statistics
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .maths.minnorm import median_scales
from .maths.schedules import Rates, rates
from .maths.simplex import minimise_quadratic
from .runtime.adapter import RoundStrategy
from .state import ServerState, Step
from .tally import Tally


class _Reweighted(RoundStrategy):
    """w ← w + η Σ a_k δ_k / Σ a_k b_k, with a_k given as a logarithm so that it cannot overflow."""

    @abstractmethod
    def _weigh(self, loss: float, difference: Tensor, step: Rates) -> tuple[float, float]:
        """Return log a_k and b_k."""

    def step(self, progress: ServerState, replies: Tally) -> Step:
        step = rates(self.experiment, progress.round + 1)
        total = torch.zeros_like(progress.parameters, dtype=torch.float64)
        divisor, highest = 0.0, -math.inf
        for name, reply in replies:
            loss = statistics.fmean(reply.losses.values())
            exponent, part = self._weigh(loss, reply.updates[0], step)
            shrink, highest = math.exp(min(highest - exponent, 0)), max(highest, exponent)
            weight = replies.weight(name) * math.exp(exponent - highest)
            total.mul_(shrink).add_(reply.updates[0], alpha=weight)
            divisor = divisor * shrink + weight * part
        return Step(progress.parameters + step.server * total / divisor)

    def wishes(self) -> dict[str, Any]:
        return {"returns": "difference", "exact_losses": True}


class Term(_Reweighted):
    """Tilted risk: weights exp(t · loss) (Li, Beirami, Sanjabi and Smith, ICLR 2021)."""

    name = "term"

    def _weigh(self, loss: float, difference: Tensor, step: Rates) -> tuple[float, float]:
        return self.experiment.strategy.tilt * loss, 1.0


class QFedAvg(_Reweighted):
    """q-FedAvg (Li, Sanjabi, Beirami and Smith, ICLR 2020), with L = 1 / η_L."""

    name = "qffl"

    def _weigh(self, loss: float, difference: Tensor, step: Rates) -> tuple[float, float]:
        q, loss = self.experiment.strategy.q, max(loss, 1e-10)
        squares = float(difference.double().square().sum())
        return q * math.log(loss), 1 + q * squares / (step.local * loss)


class FedMGDAPlus(RoundStrategy):
    """FedMGDA+ (Hu, Shaloudegi, Zhang and Yu, 2020): each client, not each task, is an objective.

    Differences are brought to their median length, and weighted within ε of uniform.
    """

    name = "fedmgda+"

    def step(self, progress: ServerState, replies: Tally) -> Step:
        differences = torch.cat([reply.updates for _, reply in replies]).double()
        scales = torch.from_numpy(median_scales((differences @ differences.T).numpy()))
        scaled = (differences * scales[:, None])[scales > 0]
        uniform, epsilon = 1 / len(scaled), self.experiment.strategy.epsilon
        bounds = max(uniform - epsilon, 0), min(uniform + epsilon, 1)
        weights = minimise_quadratic((scaled @ scaled.T).numpy(), np.zeros(len(scaled)), *bounds)
        eta = rates(self.experiment, progress.round + 1).server
        return Step(progress.parameters + eta * torch.from_numpy(weights) @ scaled)

    def wishes(self) -> dict[str, Any]:
        return {"returns": "difference"}
