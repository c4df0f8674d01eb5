"""A shortcut for rounds that take one gradient and only average it: no lane needs its own."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedpareto.data.rows import Index
from fedpareto.training.engine.dense_stack import DenseStack
from fedpareto.training.holdings import Floats
from fedpareto.training.planning import Plan

from .array_wave import ArrayWave
from .requests import Requests

HUGE = 1e30
"""With a loss above this, each client's own update must be there to be checked."""


@dataclass(frozen=True, kw_only=True)
class Pooled:
    """Each of the `means` is over many clients' gradients, on the objective that its key names.

    `weights` has the total weight of each one's clients, and `losses` a row for each client.
    """

    losses: Floats
    means: Tensor
    keys: Index
    weights: Floats


def can_pool(requests: Requests) -> bool:
    request, population = requests.common, requests.population
    return (
        request.by_objective
        and request.lr == 0
        and request.steps == 1
        and not request.personal
        and population.runtime.runs_dense(population.measuring)
        and not population.corrupt[requests.clients].any()
    )


def pool(wave: ArrayWave, plan: Plan, weights: Floats) -> Pooled | None:
    """Take each objective's mean gradient in one go. If one is not finite, return None.

    `weights` says how much each client counts in each objective's mean.
    """
    population, request = wave.population, wave.request
    table = wave.table(plan)
    lane_weights = weights[plan.owners, plan.rows]
    lane_losses = np.zeros((len(plan.owners), len(population.objectives)))
    sketcher = population.site.sketcher(request) if request.returns == "sketches" else None

    def job(lanes: Index) -> tuple[Index, Floats, Tensor]:
        objectives, targets = np.unique(plan.rows[lanes], return_inverse=True)
        totals = np.bincount(targets, lane_weights[lanes]).astype(float)
        stack = DenseStack(population.runtime, table.stack(lanes))
        found = stack.gradients(targets, lane_weights[lanes] / totals[targets], len(objectives))
        lane_losses[lanes] = found.losses.cpu().numpy()
        means = found.parts[0].cpu()
        return objectives, totals, sketcher(means) if sketcher else means

    jobs = [partial(job, lanes) for lanes in table.groups(pooled=True)]
    objectives, totals, means = zip(*population.trainer.run_all(jobs), strict=True)
    pooled = Pooled(
        losses=wave.reported_losses(plan, lane_losses),
        means=torch.cat(means),
        keys=np.concatenate(objectives),
        weights=np.concatenate(totals),
    )
    is_sound = abs(pooled.losses).max() < HUGE and pooled.means.sum().isfinite()
    return pooled if is_sound else None
