"""Federated (stochastic) multi-gradient descent: Yang, Liu, Liu, Dong and Momma, NeurIPS 2023."""

from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from .aggregators import Averager
from .gathering import Jacobian, Sketched, Whole
from .linesearch import backtrack
from .maths.schedules import rates
from .maths.stationarity import measure, true_stationarity
from .runtime.adapter import RoundStrategy
from .state import ServerState, Step
from .tally import Tally
from .weighing import Weigher, Weighing


class FMGDA(RoundStrategy):
    """Each client sums K full gradients per objective; the server finds one step for all."""

    name: ClassVar[str] = "fmgda"
    _full_batch: ClassVar[bool] = True

    def step(self, progress: ServerState, replies: Tally) -> Step:
        experiment, federation, round = self.experiment, self.federation, progress.round + 1
        objectives, (local_lr, server_lr) = federation.setup.objectives, rates(experiment, round)

        # Δ_s: the average over the clients that hold objective s.
        updates: Jacobian
        if experiment.strategy.sketch:
            updates = Sketched(round, federation, replies, self._private())
        else:
            averager = Averager(
                objectives, experiment.strategy.aggregator, experiment.assumed_corrupt
            )
            updates = Whole(averager, federation, replies, self._private())

        # λ minimises ‖Σ λ_s Δ_s‖², or follows another rule, and d = Σ λ_s Δ_s.
        direction = None
        while direction is None:
            losses = replies.trusted_losses(updates.objectives)
            weighing = self._weigh(round, objectives, updates, losses, progress.rule_state)
            direction = updates.combine(weighing.coefficients, own=local_lr / server_lr)

        # x ← x − η d.
        eta = self._step_size(progress, replies, updates, weighing, direction)
        log = {
            "weights": dict(zip(updates.objectives, weighing.weights.tolist(), strict=True)),
            "step_size": eta,
            **measure(updates, experiment.local_steps, normalized=experiment.normalizes),
        }
        return Step(progress.parameters - eta * direction, weighing.state, log)

    def wishes(self) -> dict[str, Any]:
        settings = self.experiment.strategy
        reads_losses = (
            settings.rule not in ("min-norm", "linear") or settings.aggregator == "k-loss"
        )
        return {
            "returns": "gradients",
            "full_batch": self._full_batch,
            "exact_losses": reads_losses or self.name == "mgda",
            "sketch": settings.sketch,
            "private": self._private() if settings.sketch else [],
        }

    def extras(self, progress: ServerState) -> dict[str, float]:
        if not self.experiment.strategy.true_stationarity:
            return {}
        return true_stationarity(self.experiment, self.federation, progress)

    @cached_property
    def _weigh(self) -> Weigher:
        return Weigher(self.experiment)

    def _private(self) -> list[bool]:
        own_heads = self.experiment.strategy.heads == "own"
        return [own_heads and flag for flag in self.federation.setup.private()]

    def _step_size(
        self,
        progress: ServerState,
        replies: Tally,
        updates: Jacobian,
        weighing: Weighing,
        d: Tensor,
    ) -> float:
        return rates(self.experiment, progress.round + 1).server


class FSMGDA(FMGDA):
    """FMGDA on mini-batches."""

    name = "fsmgda"
    _full_batch = False


class SMGDA(FSMGDA):
    """FSMGDA with K = 1 (Liu and Vicente, 2021)."""

    name = "smgda"


class MGDA(FMGDA):
    """FMGDA with K = 1 and a backtracking line search."""

    name = "mgda"

    def _step_size(
        self,
        progress: ServerState,
        replies: Tally,
        updates: Jacobian,
        weighing: Weighing,
        d: Tensor,
    ) -> float:
        falls = updates.gram @ weighing.coefficients + updates.own_squares
        slopes = dict(zip(updates.objectives, falls.tolist(), strict=True))
        # Only plain min-norm lowers every objective. Other weights trade one against another.
        settings = self.experiment.strategy
        every = settings.rule == "min-norm" and not settings.min_weight
        conditions = np.eye(len(slopes)) if every else weighing.coefficients[None]
        decay = self.experiment.local.weight_decay
        return backtrack(self.federation, progress, replies, d, slopes, conditions, decay)
